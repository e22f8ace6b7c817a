"""A rank's main loop. A group's first rank receives, schedules, agrees, runs and reports."""

import logging
from collections.abc import Sequence
from typing import Any, NoReturn

from distributed.agreement import Agreement, StepRecord
from distributed.network import Network
from distributed.transport import Inbox, Outbox, wait_for_any
from model_executor.executor import Executor
from model_executor.readback import PendingResult
from runtime.messages import Abort, Hello, NewTokens, RunStep, Status, Submit, ToFrontEnd, ToLeader
from runtime.pulse import Pulse
from scheduler.scheduler import Scheduler
from scheduler.step_plan import StepPlan

logger = logging.getLogger(__name__)


def follow(inbox: Inbox[RunStep], executor: Executor, pulse: Pulse) -> NoReturn:
    while True:
        pulse.rest()
        step = inbox.receive()
        pulse.begin_step()
        executor.run(step.plan, step.needs, read=False)


class Leader:
    def __init__(
        self,
        rank: int,
        peers: Sequence[Hello],
        network: Network,
        inbox: Inbox[Any],
        agreement: Inbox[StepRecord],
        front_end: Outbox[ToFrontEnd],
        executor: Executor,
        page_count: int,
        pulse: Pulse,
    ) -> None:
        topology = executor.config.topology
        self._group = rank // topology.attn_tp_size
        self._inbox = inbox
        self._front_end = front_end
        self._executor = executor
        self._pulse = pulse
        self._scheduler = Scheduler(executor.config.limits, page_count)
        self._in_flight: PendingResult | None = None
        followers = (peers[member].inbox for member in topology.members(self._group)[1:])
        self._followers = Outbox[RunStep](network.secret, *followers)
        # Groups whose forward needs no other group's rows each agree only with themselves.
        leaders = topology.fellow_leaders(rank) if executor.config.groups_agree else [rank]
        self._agreement = Agreement(
            agreement, [peers[r].agreement for r in leaders], network.secret
        )

    def step(self) -> None:
        """One turn of the loop. It blocks only when idle, for its peers, or for the last tokens."""
        scheduler, agreement = self._scheduler, self._agreement
        if not (self._in_flight or scheduler.has_requests or agreement.peer_is_waiting()):
            self._pulse.rest()
            wait_for_any(self._inbox, agreement.inbox)
            self._pulse.wake()
        for message in self._inbox.drain():
            self._handle(message)
        plan = scheduler.schedule()
        # This step is on the device before the previous step's tokens are read.
        launched = self._launch(plan) if plan or agreement.peer_is_waiting() else None
        if self._in_flight and (progress := scheduler.complete(self._in_flight.wait())):
            self._front_end.send(NewTokens(progress))
        self._in_flight = launched

    def _launch(self, plan: StepPlan | None) -> PendingResult | None:
        self._pulse.begin_step()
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
