"""--max-queued-requests, on a real dispatcher whose ranks never answer."""

import asyncio
from contextlib import ExitStack
from unittest.mock import Mock

import pytest

from runtime.api.generate import prepare_generate
from runtime.errors import RequestError
from runtime.frontend.dispatcher import Dispatcher
from runtime.frontend.limits import RequestLimits
from runtime.frontend.routing import Router
from runtime.messages import NewTokens
from scheduler.config import SchedulerConfig
from scheduler.requests import Progress

POOL = 16_384


class Calls(ExitStack):
    """Groups of 64 requests and 16,384 tokens, and a limit of 4. Calls live until it closes."""

    def __init__(self, groups):
        super().__init__()
        router = Router([POOL // 16] * groups, SchedulerConfig(64, 8192, 16, POOL))
        limits = RequestLimits(1000, POOL, POOL, groups, 4, frozenset(), False, None)
        self.dispatcher = Dispatcher(Mock(), router, limits, None, Mock(), seed=0)

    def status(self, *prompts, **fields):
        front_end = Mock(flags=Mock(schedule_low_priority_values_first=False))
        call = asyncio.run(prepare_generate(front_end, {"input_ids": list(prompts), **fields}))
        try:
            self.enter_context(self.dispatcher.submit(call.requests))
        except RequestError as error:
            assert "--max-queued-requests is 4" in str(error)
            return error.status
        return 200


def prompts(count, length):
    return [[index] * length for index in range(count)]


def test_prompts_that_wait_for_pages_count():
    with Calls(groups=1) as calls:
        assert [calls.status(one) for one in prompts(60, 9000)] == [200] * 5 + [503] * 55
        assert calls.status([1, 2, 3]) == 200  # It has room, so it adds nothing to the queue.
        calls.close()
        assert calls.status(*prompts(5, 9000)) == 200


@pytest.mark.parametrize("is_busy", [False, True])
@pytest.mark.parametrize(("count", "length"), [(60, 9000), (69, 5)])
def test_a_call_that_no_retry_can_help_gets_a_400(count, length, is_busy):
    with Calls(groups=1) as calls:
        if is_busy:
            assert calls.status([1]) == 200
        assert calls.status(*prompts(count, length)) == 400


def test_a_call_that_fits_an_idle_server_gets_a_503_from_a_busy_one():
    with Calls(groups=1) as calls:
        assert [calls.status(*prompts(68, 5)) for _ in range(2)] == [200, 503]


def test_a_higher_priority_overtakes_a_full_queue_up_to_twice_its_limit():
    with Calls(groups=1) as calls:
        assert calls.status(*prompts(68, 5)) == 200
        assert [calls.status([1], priority=priority) for priority in (-1, 0)] == [503, 503]
        assert [calls.status([1], priority=1) for _ in range(5)] == [200] * 4 + [503]


def test_choices_share_their_prompts_pages():
    with Calls(groups=1) as calls:
        assert calls.status([1] * 9000, sampling_params={"n": 68}) == 200


def test_an_idle_replica_does_not_hide_the_others_queue():
    with Calls(groups=2) as calls:
        assert [calls.status([1], routed_dp_rank=0) for _ in range(100)] == [200] * 68 + [503] * 32
        assert [calls.status([1]) for _ in range(65)] == [200] * 64 + [503]


def test_an_answer_that_has_filled_the_pool_leaves_no_room():
    with Calls(groups=1) as calls:
        assert calls.status([1]) == 200
        token = Progress(0, 1, None, None, 0, 0, None)
        calls.dispatcher.receive(NewTokens([token] * 16_000, 0))
        assert [calls.status(one) for one in prompts(5, 1000)] == [200] * 4 + [503]
