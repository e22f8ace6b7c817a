"""What sliding windows give back, and which prefixes stay usable. test_fuzz.py has the rest."""

from fake_device import Loop, steps_to_first_token

from scheduler.config import SchedulerConfig
from scheduler.footprint import requests_fitting
from scheduler.requests import RequestSpec

# Three tables with a window of 8 and one with none. In the tests, 100 tokens take 25 pages.
LIMITS = SchedulerConfig(16, 16, 4, 256, table_windows=(8, 8, 8, None))


def test_as_many_requests_run_at_once_as_the_planner_says():
    loop, count = Loop(LIMITS, 60), requests_fitting(LIMITS, 60, 100)
    assert count == 5  # With old pages kept, it would be 2.
    loop.add(*(RequestSpec(index, [index + 1] * 50, 50) for index in range(count)))
    loop.step_until(lambda: loop.scheduler.load().num_running_reqs == count)
    assert not loop.finished
    loop.drain()
    assert loop.scheduler.load().num_retractions == 0


def test_a_conversation_that_outgrows_the_pool_resumes_at_every_turn():
    loop, chat = Loop(LIMITS, 20), [1] * 30
    for turn in range(5):
        assert loop.serve(RequestSpec(turn, list(chat), 11)).cached_tokens >= (
            len(chat) - 24 if turn else 0
        )
        chat += loop.outputs[turn] + [2] * 19
    assert len(chat) > 2 * 20 * 4


def test_a_fork_behind_the_window_hits_while_the_pool_has_room():
    loop = Loop(LIMITS, 200)
    loop.serve(RequestSpec(0, [1] * 100, 1))
    assert loop.serve(RequestSpec(1, [1] * 42 + [2] * 9, 1)).cached_tokens == 40


def test_in_a_full_pool_a_shared_prefix_is_computed_again_once_and_then_kept():
    loop = Loop(LIMITS, 30)
    specs = [RequestSpec(index, [1] * 40 + [index + 2] * 120, 1) for index in range(4)]
    assert [loop.serve(spec).cached_tokens for spec in specs] == [0, 0, 40, 40]


def crowded_with_long_requests():
    """Requests near the context length use up the radix tree's pages along with the pool's."""
    loop = Loop(LIMITS, 60)
    loop.add(*(RequestSpec(index, [index + 1] * 200, 50) for index in range(4)))
    loop.step_until(lambda: 2 in loop.outputs)
    return loop


def test_a_high_priority_preempts_long_requests():
    loop, urgent = crowded_with_long_requests(), RequestSpec(9, [9] * 200, 1, priority=1)
    steps_to_first_token(loop, urgent)
    assert [*loop.finished] == [9]
    assert loop.scheduler.load().num_retractions == 1


def test_a_short_request_passes_a_long_one_that_waits_for_pages():
    assert steps_to_first_token(crowded_with_long_requests(), RequestSpec(9, [9] * 3, 1)) == 1
