"""When the host tier copies, and who waits for it. test_fuzz.py checks that its copies are safe."""

import pytest
from fake_device import Loop
from msgspec.structs import replace

from scheduler.config import HostLimits, SchedulerConfig
from scheduler.requests import RequestSpec

LIMITS = SchedulerConfig(4, 16, 4, 256)
POOL = 12
PROMPT = [1] * 41


def hits(loop, prompt, **fields):
    """The tokens that a request finds on the device, and on the host."""
    last = loop.serve(RequestSpec(len(loop.outputs), list(prompt), 1, **fields))
    return last.cached_tokens - last.host_tokens, last.host_tokens


def push_out(loop, token=2):
    hits(loop, [token] * (4 * POOL - 1))


@pytest.mark.parametrize("policy", ["write_through", "write_back"])
@pytest.mark.parametrize("changes", [{}, {"snapshots": 1}, {"table_windows": (8, None)}])
def test_an_evicted_prefix_comes_back_and_is_then_on_the_device(policy, changes):
    loop = Loop(replace(LIMITS, **changes), POOL, host=HostLimits(4 * POOL, 4, policy))
    hits(loop, PROMPT)
    push_out(loop, 2), push_out(loop, 3)
    assert hits(loop, PROMPT) == (0, 40)
    assert hits(loop, PROMPT)[0] >= 36  # A snapshot is loaded into its request's slot alone.


@pytest.mark.parametrize(
    ("policy", "stored"),
    [("write_through", [40, 40]), ("write_through_selective", [0, 40]), ("write_back", [0, 0])],
)
def test_the_policy_says_when_a_page_is_stored(policy, stored):
    loop = Loop(LIMITS, POOL, host=HostLimits(4 * POOL, 0, policy))
    for expected in stored:
        hits(loop, PROMPT)
        assert loop.scheduler.load().host_used_tokens == expected


def test_a_full_host_tier_keeps_the_start_of_its_oldest_prefix():
    loop = Loop(LIMITS, POOL, host=HostLimits(11 + 6, 0))
    hits(loop, PROMPT)
    push_out(loop)
    assert hits(loop, PROMPT) == (0, 24)


def test_salts_and_flushes_reach_the_host_tier():
    loop = Loop(LIMITS, POOL, host=HostLimits(8 * POOL, 0))
    hits(loop, PROMPT, salt=(1,))
    push_out(loop)
    assert hits(loop, PROMPT, salt=(2,)) == (0, 0)
    assert hits(loop, PROMPT, salt=(1,)) == (0, 40)
    loop.scheduler.flush_cache()
    loop.device.update_weights()
    assert hits(loop, PROMPT, salt=(1,)) == (0, 0)


def test_other_requests_decode_during_a_load_and_no_step_waits_for_it():
    loop = Loop(LIMITS, 2 * POOL, host=HostLimits(8 * POOL, 0))
    hits(loop, PROMPT)
    push_out(loop, 2), push_out(loop, 3), push_out(loop, 5)
    loop.add(RequestSpec(7, [4], 30))
    loop.step()
    loop.copy_steps = 5
    loop.add(RequestSpec(8, PROMPT, 1), RequestSpec(9, PROMPT, 1))
    plans = [loop.step() for _ in range(7)]
    load = plans[0].copies
    assert [len(one.device) for one in load.loads] == [10]
    assert all(one.decode_indices and one.awaited_batch < load.number for one in plans[:6])
    assert not any(one.chunks for one in plans[:6])
    assert len(plans[6].chunks) == 2 and plans[6].awaited_batch == load.number
    loop.drain()
    assert loop.scheduler.load().host_loaded_tokens_total == 40
