"""Which pages and snapshots a request may reuse, and which are evicted."""

import pytest
from fake_device import Loop, expected_scores

from scheduler.cache.prefix_key import salt_of
from scheduler.config import SchedulerConfig
from scheduler.requests import LogprobQuery, RequestSpec


def test_requests_that_arrive_together_prefill_their_common_prefix_once():
    loop = Loop(SchedulerConfig(4, 512, 4, 256), 64)
    for index in range(3):
        loop.add(RequestSpec(index, list(range(1, 42)), 1))
    loop.drain()
    assert [loop.finished[index].cached_tokens for index in range(3)] == [0, 40, 40]


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("state", [{}, {"snapshots": 8}, {"table_windows": (8, None)}], ids=str)
def test_only_equal_salts_share_a_prefix(state, together):
    loop = Loop(SchedulerConfig(8, 512, 4, 256, **state), 99)
    for index, salt in enumerate(["a", "b", None] * 2):
        loop.add(RequestSpec(index, [1] * 21, 1, salt=salt_of(salt)))
        if not together:
            loop.drain()
    loop.drain()
    assert [loop.finished[index].cached_tokens for index in range(6)] == [0] * 3 + [20] * 3
    taken = loop.device.snapshots.keys() & loop.device.config.snapshot_slots
    assert len(taken) == (3 if "snapshots" in state else 0)


def test_the_least_recently_used_prefix_is_evicted_first():
    loop = Loop(SchedulerConfig(1, 64, 4, 64), 6)
    for index, token in enumerate([1, 2, 1, 3, 1, 2]):
        loop.add(RequestSpec(index, [token] * 9, 1))
        loop.drain()
    assert [loop.finished[index].cached_tokens for index in range(6)] == [0, 0, 8, 0, 8, 4]


def test_with_slot_state_a_burst_waits_a_step_for_its_snapshot():
    loop = Loop(SchedulerConfig(8, 512, 4, 256, snapshots=8), 99)
    prompts = [[1] * 21] * 3 + [[2] * 12 + [token] * 5 for token in (3, 4, 5, 6)]
    for index, prompt in enumerate(prompts):
        loop.add(RequestSpec(index, prompt, 1))
    loop.drain()
    assert [loop.finished[index].cached_tokens for index in range(7)] == [0, 20, 20, 0, 0, 12, 12]


def test_with_slot_state_a_conversation_takes_one_snapshot_a_turn():
    loop, chats = (
        Loop(SchedulerConfig(4, 512, 4, 256, snapshots=8), 400),
        [[i] * 9 for i in range(4)],
    )
    for turn in range(4):
        for index, chat in enumerate(chats):
            loop.add(RequestSpec(number := 4 * turn + index, list(chat), 10))
            loop.drain()
            assert loop.finished[number].cached_tokens == (16 * turn - 8 if turn else 0)
            chat += loop.outputs[number] + [7] * 6


@pytest.mark.parametrize("length", range(9, 14))
def test_the_next_turn_finds_a_snapshot_though_the_template_drops_the_prompts_tail(length):
    loop = Loop(SchedulerConfig(1, 64, 4, 64, snapshots=2, template_tail=4), 64)
    loop.serve(RequestSpec(0, [1] * length + [2] * 4, 1))
    assert loop.serve(RequestSpec(1, [1] * length + [3] * 9, 1)).cached_tokens == length // 4 * 4


def test_the_least_recently_used_snapshot_is_evicted_first():
    loop = Loop(SchedulerConfig(1, 64, 4, 64, snapshots=2), 64)
    specs = [RequestSpec(index, [token] * 9, 1) for index, token in enumerate([1, 2, 1, 3, 1, 2])]
    assert [loop.serve(spec).cached_tokens for spec in specs] == [0, 0, 8, 0, 8, 0]


@pytest.mark.parametrize("snapshots", [0, 2])
def test_nothing_from_before_a_flush_is_reused(snapshots):
    loop = Loop(SchedulerConfig(1, 64, 4, 64, snapshots=snapshots), 16)
    loop.serve(RequestSpec(0, [1] * 9, 2))
    loop.device.update_weights()
    loop.scheduler.flush_cache()
    assert loop.scheduler.load().free_tokens == 64
    # A stale snapshot would be restored only once its pages are cached again.
    assert [loop.serve(RequestSpec(index, [1] * 9, 2)).cached_tokens for index in (1, 2)] == [0, 8]


@pytest.mark.parametrize(("draft_steps", "unread"), [(0, 1), (1, 2)])
@pytest.mark.parametrize("length", range(2, 8))
def test_an_answer_is_cached_only_as_far_as_every_model_has_read_it(draft_steps, unread, length):
    # With overlap, the step too many that is in flight would let the draft catch up.
    config = SchedulerConfig(1, 64, 1, 64, draft_steps=draft_steps, unread_tail=draft_steps)
    loop = Loop(config, 64, overlap=False)
    loop.serve(RequestSpec(0, [1, 2, 3], length))
    chat = [1, 2, 3, *loop.outputs[0]]
    assert loop.serve(RequestSpec(1, [*chat, 4], 4)).cached_tokens == len(chat) - unread


@pytest.mark.parametrize(("shared", "cached"), [(7, 4), (8, 4), (9, 8)])
def test_with_a_lookahead_a_page_is_reused_only_if_the_token_after_it_matches(shared, cached):
    loop, prompt = Loop(SchedulerConfig(1, 4, 4, 64, draft_steps=2, lookahead=1), 16), [1] * 12
    loop.serve(RequestSpec(0, prompt, 1))
    assert loop.serve(RequestSpec(1, [*prompt[:shared], 2, 2, 2], 3)).cached_tokens == cached


def test_a_read_caches_its_prompt_but_not_its_canvas():
    loop = Loop(SchedulerConfig(1, 64, 2, 64, canvas_length=8, max_canvases=1), 32)
    prompt, canvas = [1] * 4, (0,) * 8
    loop.serve(RequestSpec(0, prompt, 8, canvas=canvas))
    assert loop.serve(RequestSpec(1, prompt + loop.outputs[0], 8, canvas=canvas)).cached_tokens == 4


@pytest.mark.parametrize(("prompt_start", "cached"), [(1, 0), (8, 4), (9, 8)])
def test_a_scored_prompt_recomputes_the_cached_tokens_that_its_scores_need(prompt_start, cached):
    loop, prompt = Loop(SchedulerConfig(1, 5, 4, 64), 16), list(range(1, 18))
    loop.serve(RequestSpec(0, prompt, 1))
    scored = RequestSpec(1, prompt, 1, logprobs=LogprobQuery(prompt_start=prompt_start))
    assert loop.serve(scored).cached_tokens == cached
    assert loop.scores[1] == expected_scores(scored)


@pytest.mark.parametrize("state", [{}, {"snapshots": 8}, {"table_windows": (8, None)}], ids=str)
def test_a_flush_also_hides_the_prefixes_of_running_requests(state):
    loop = Loop(SchedulerConfig(2, 512, 4, 256, **state), 99)
    loop.add(RequestSpec(0, [1] * 21, 9))
    loop.step()
    loop.add(RequestSpec(1, [1] * 21, 1))
    loop.scheduler.flush_cache()
    loop.drain()
    assert loop.finished[1].cached_tokens == 0
    assert loop.serve(RequestSpec(2, [1] * 21 + loop.outputs[0], 1)).cached_tokens == 20
