import sys
from collections import Counter

import pytest

from runtime.frontend.prefix_blocks import BLOCK_TOKENS
from runtime.frontend.routing import Prompt, Router
from scheduler.config import SchedulerConfig


def router(groups, pages=100, running=256):
    return Router([pages] * groups, SchedulerConfig(running, 64, 4, 1024))


def send(chooser, prompt, **fields):
    routes = chooser.assign([Prompt(prompt, **fields)])
    chooser.accept(routes)
    return routes[0]


def one_at_a_time(chooser, prompts):
    groups = []
    for prompt in prompts:
        chooser.release(route := send(chooser, prompt))
        groups.append(route.group)
    return groups


def test_prompts_that_share_only_a_header_spread_evenly():
    chooser, prompts = router(4), [[0] * 4 + [index] * 40 for index in range(1, 41)]
    assert Counter(send(chooser, prompt).group for prompt in prompts[:8]) == dict.fromkeys(
        range(4), 2
    )
    assert Counter(one_at_a_time(router(4), prompts)) == dict.fromkeys(range(4), 10)


def test_a_prefix_attracts_only_requests_with_its_salt():
    chooser = router(3)
    routes = [send(chooser, [1] * 64, salt=salt) for salt in [(1,), (2,), ()] * 2]
    assert [route.missing_tokens for route in routes] == [64] * 3 + [0] * 3


def test_a_shared_prefix_attracts_requests_until_its_group_is_much_busier_or_full():
    prompts = [[1] * 80 + [index] for index in range(100)]

    def groups(running, count):
        chooser = router(2, running=running)
        send(chooser, [2], pinned_group=1)  # So that neither group is idle.
        return [send(chooser, prompt).group for prompt in prompts[:count]]

    assert groups(running=256, count=6) == [0, 0, 0, 0, 0, 1]
    assert Counter(groups(running=256, count=99)) == {0: 50, 1: 49}
    assert groups(running=2, count=3) == [0, 0, 1]


@pytest.mark.parametrize(("shared", "own"), [(500, 100), (10_000, 100), (10_000, 1)])
def test_an_idle_group_takes_work_from_one_that_holds_the_system_prompt(shared, own):
    chooser, live, groups = router(2, pages=10_000), [], []
    for index in range(30):  # Three clients, each of which sends again when its answer ends.
        if len(live) == 3:
            chooser.release(live.pop(0))
        live.append(send(chooser, [0] * shared + [index + 1] * own))
        groups.append(live[-1].group)
    assert min(groups.count(0), groups.count(1)) >= 10
    assert {route.missing_tokens for route in live} == {shared % BLOCK_TOKENS + own}


@pytest.mark.parametrize(("history", "group"), [(1024, 1), (1024 + BLOCK_TOKENS, 0)])
def test_an_idle_group_takes_a_conversation_only_if_its_history_is_short(history, group):
    chooser = router(2, pages=1000)
    assert one_at_a_time(chooser, [[1] * history]) == [0]
    send(chooser, [2], pinned_group=0)
    assert send(chooser, [1] * history + [3]).group == group


def test_the_prompts_of_one_call_follow_each_others_prefixes():
    prompts = [Prompt([stem] * 80 + [index]) for index, stem in enumerate([1, 2, 2, 1])]
    assert [route.group for route in router(2).assign(prompts)] == [0, 1, 1, 0]


def test_a_refused_call_leaves_no_trace():
    chooser = router(2)
    chooser.cancel(chooser.assign([Prompt([1] * 80, choices=9)]))
    route = send(chooser, [1] * 80)
    assert (route.group, route.missing_tokens) == (0, 80)


def test_light_traffic_keeps_using_every_cache_after_they_have_filled():
    chooser = router(2, pages=12)
    one_at_a_time(chooser, ([index] * 8 for index in range(100)))
    prompts = [[index] * 8 for index in range(100, 112)]
    first = one_at_a_time(chooser, prompts)
    assert Counter(first) == {0: 6, 1: 6}
    assert one_at_a_time(chooser, prompts[::-1]) == first[::-1]


@pytest.mark.parametrize("page_size", [1, 16, 48])
def test_routing_makes_few_calls_for_a_long_prompt_whatever_the_page_size(page_size):
    chooser = Router([10**6] * 2, SchedulerConfig(256, 64, page_size, 16_384))
    prompt, events = list(range(12_800)), Counter()
    sys.setprofile(lambda frame, event, argument: events.update([event]))
    try:
        first = send(chooser, prompt)
    finally:
        sys.setprofile(None)
    assert events["call"] + events["c_call"] < len(prompt) / 10
    chooser.release(first)
    again = send(chooser, [*prompt, 1])
    assert again.group == first.group
    assert again.missing_tokens <= BLOCK_TOKENS + page_size
