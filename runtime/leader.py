"""The main loop of an attention group's first rank: receive, schedule, agree, run, report."""

import logging

from distributed.agreement import Agreement
from distributed.transport import Inbox, Outbox, wait_for_any
from model_executor.executor import Executor
from model_executor.readback import PendingResult
from runtime.messages import (
    Abort,
    Addresses,
    NewTokens,
    RunStep,
    Status,
    Submit,
    ToFrontEnd,
    ToLeader,
)
from scheduler.scheduler import Scheduler
from scheduler.step_plan import StepPlan

logger = logging.getLogger(__name__)


class Leader:
    def __init__(
        self,
        rank: int,
        addresses: Addresses,
        front_end: Outbox[ToFrontEnd],
        executor: Executor,
        page_count: int,
    ) -> None:
        topology = executor.config.topology
        self._group = group = topology.placement(rank).group
        self._front_end = front_end
        self._executor = executor
        self._scheduler = Scheduler(executor.config.limits, page_count)
        self._in_flight: PendingResult | None = None
        self._inbox = Inbox[ToLeader](addresses.work(rank), ToLeader)
        self._followers = Outbox[RunStep](*map(addresses.work, topology.members(group)[1:]))
        # Groups whose forward needs no other group's rows each agree only with themselves.
        peers = range(topology.dp_size) if executor.config.groups_agree else range(group, group + 1)
        self._agreement = Agreement(peers.index(group), [addresses.agreement(p) for p in peers])

    def step(self) -> None:
        """One turn of the loop. It blocks only when idle, for its peers, or for the last tokens."""
        scheduler, agreement = self._scheduler, self._agreement
        if not (self._in_flight or scheduler.has_requests or agreement.peer_is_waiting()):
            wait_for_any(self._inbox, agreement.inbox)
        for message in self._inbox.drain():
            self._handle(message)
        plan = scheduler.schedule()
        # This step is on the device before the previous step's tokens are read.
        launched = self._launch(plan) if plan or agreement.peer_is_waiting() else None
        if self._in_flight and (progress := scheduler.complete(self._in_flight.wait())):
            self._front_end.send(NewTokens(progress))
        self._in_flight = launched

    def _launch(self, plan: StepPlan | None) -> PendingResult | None:
        work = plan or StepPlan()
        needs = self._agreement.exchange(work.need)
        logger.debug("Step %d: %s", self._agreement.steps, needs)
        self._followers.send(RunStep(work, needs))
        return self._executor.run(work, needs, read=plan is not None)

    def _handle(self, message: ToLeader) -> None:
        if isinstance(message, Submit):
            for spec, choices in message.requests:
                for choice in range(choices):
                    self._scheduler.add(spec.choice(choice))
        elif isinstance(message, Abort):
            for request_id in message.request_ids:
                self._scheduler.abort(request_id)
        else:
            if message.flush_cache:
                self._scheduler.flush_cache()
            load = self._scheduler.load()
            self._front_end.send(Status(self._group, load, self._executor.counters()))
