"""The pages that a prefill server keeps for a decode server, after their request has ended."""

from scheduler.config import SchedulerConfig
from scheduler.requests import RequestSpec
from scheduler.scheduler import Scheduler
from scheduler.step_plan import StepResult


def test_pages_that_are_lent_during_a_flush_are_not_reused():
    scheduler = Scheduler(SchedulerConfig(4, 64, 4, 256), 32)

    def cached_tokens(request_id):
        scheduler.add(RequestSpec(request_id, [1] * 41, 1, lends=True))
        scheduler.schedule()
        (progress,) = scheduler.complete(StepResult([0], {}))
        return progress.cached_tokens

    assert [cached_tokens(0), cached_tokens(1)] == [0, 40]
    scheduler.flush_cache()
    scheduler.abort(0)
    assert cached_tokens(2) == 0
