"""A higher priority starts first and is preempted last."""

import pytest
from fake_device import Loop, expected_output, steps_to_first_token

from scheduler.config import SchedulerConfig
from scheduler.requests import RequestSpec


def test_priorities_start_in_order_and_ties_keep_theirs():
    loop = Loop(SchedulerConfig(1, 64, 4, 64), 16)
    loop.add(*(RequestSpec(i, [i], 2, priority=p) for i, p in enumerate([0, 5, -1, 5, 9, 0])))
    loop.drain()
    assert [*loop.finished] == [4, 1, 3, 0, 5, 2]


@pytest.mark.parametrize(("indices", "pages", "victims"), [(4, 99, {1}), (8, 28, {1, 3})])
def test_a_high_priority_takes_an_index_or_pages_from_the_lowest(indices, pages, victims):
    loop = Loop(SchedulerConfig(indices, 256, 4, 256), pages)
    specs = [RequestSpec(i, [i] * 17, 7, priority=p) for i, p in enumerate([1, -1, 0, 0])]
    loop.add(*specs, *(RequestSpec(i, [i] * 60, 7, priority=-2) for i in range(10, 60)))
    loop.step()
    specs.append(RequestSpec(4, [4] * 50, 2, priority=3))
    assert steps_to_first_token(loop, specs[-1]) == 1
    loop.drain()
    assert {index for index, last in loop.finished.items() if last.preemptions} == victims
    assert all(loop.outputs[spec.id] == expected_output(spec) for spec in specs)


def test_a_high_priority_is_preempted_neither_for_growth_nor_for_fairness():
    loop = Loop(SchedulerConfig(4, 64, 4, 64), 24)
    loop.add(RequestSpec(0, [9], 30))
    loop.step()
    loop.add(*(RequestSpec(i, [i], 30, call_id=1, priority=1) for i in (1, 2, 3)))
    loop.step()
    loop.add(RequestSpec(4, [8], 2))
    loop.drain()
    assert [loop.finished[index].preemptions > 0 for index in range(4)] == [True] + [False] * 3


def test_a_high_priority_takes_the_whole_prefill_from_a_lower_one():
    loop = Loop(SchedulerConfig(4, 16, 4, 256), 99)
    loop.add(RequestSpec(0, [1] * 100, 1))
    loop.step()
    loop.add(RequestSpec(1, [2] * 3, 1))
    assert steps_to_first_token(loop, RequestSpec(2, [3] * 96, 1, priority=1)) == 96 // 16


def test_a_lower_priority_does_not_pass_one_that_waits_for_pages():
    loop = Loop(SchedulerConfig(4, 64, 4, 64), 16)
    loop.add(RequestSpec(0, [1] * 30, 8, priority=1))
    loop.step()
    loop.add(RequestSpec(1, [2] * 40, 1, priority=1), RequestSpec(2, [3], 1))
    loop.drain()
    assert [*loop.finished] == [0, 1, 2]
