"""The main loop of an attention group's first rank: receive, schedule, agree, run, report."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from distributed.agreement import Agreement
from distributed.transport import Outbox, wait_a_while, wait_for_any
from model_executor.executor import Executor
from model_executor.planning.host_budget import host_limits
from model_executor.sampling.deferred import Masks
from model_executor.sampling.readback import PendingResult
from runtime.grammar.matchers import Matchers
from runtime.messages import (
    Abort,
    Admitted,
    Change,
    Compiled,
    EndPull,
    GetStatus,
    GoOn,
    GrammarFailed,
    Hello,
    Hold,
    NewTokens,
    Profile,
    Push,
    RunStep,
    Status,
    StepMasks,
    Submit,
    ToLeader,
    Vocabulary,
)
from runtime.rank.changes import Changes
from runtime.rank.follower import RankChannels
from runtime.rank.profiling import Profiler
from runtime.rank.speculation import AdaptiveSpeculation, Speculation
from scheduler.prefill_delay import PrefillDelay
from scheduler.scheduler import Scheduler
from scheduler.step_plan import StepPlan

logger = logging.getLogger(__name__)
STALL_SECONDS = 0.005


class Leader:
    def __init__(
        self,
        channels: RankChannels,
        peers: Sequence[Hello],
        executor: Executor,
        page_count: int,
        changes: Changes,
    ) -> None:
        rank, network, self._inbox, agreement, self._front_end, self._heartbeat, _ = channels
        self._transfers = channels.transfers
        topology = executor.config.topology
        self._group = rank // topology.attn_tp_size
        self._executor = executor
        host = host_limits(executor.config, page_count)
        self._scheduler = Scheduler(executor.config.limits, page_count, host)
        self._profiler = Profiler(rank)
        self._changes = changes
        self._is_held = False
        self._in_flight: PendingResult | None = None
        followers = (peers[member].inbox for member in topology.members(self._group)[1:])
        self._followers = Outbox[RunStep | StepMasks | Change | Push](network.secret, *followers)
        # Groups whose forward needs no other group's rows each agree only with themselves.
        leaders = topology.fellow_leaders(rank) if executor.config.groups_agree else [rank]
        addresses = [peers[leader].agreement for leader in leaders]
        self._agreement = Agreement(agreement, addresses, network.secret)
        self._delay = PrefillDelay(executor.config.limits.max_prefill_delay)
        self._speculation = Speculation()
        if executor.config.limits.adaptive:
            self._speculation = AdaptiveSpeculation(on_gpu=executor.config.device == "cuda")
        self._has_peers = len(leaders) > 1
        self._matchers = Matchers(
            executor.config.target.spec.vocab_size, network, self._inbox.address
        )

    def step(self) -> None:
        """Run one step. It blocks only when idle, for other leaders, or for the previous tokens."""
        scheduler, agreement = self._scheduler, self._agreement
        has_work = scheduler.has_work and not self._is_held
        if not (self._in_flight or has_work or agreement.peer_is_waiting()):
            self._heartbeat.mark_idle()
            wait_for_any(self._inbox, agreement.inbox)
            self._heartbeat.mark_busy()
        elif self._transfers and not (self._in_flight or agreement.peer_is_waiting()):
            # Nothing could run last time, so its requests wait for the other server.
            self._heartbeat.mark_busy()
            wait_a_while(STALL_SECONDS, self._inbox, agreement.inbox)
        for message in self._inbox.drain():
            self._handle(message)
        if host_pool := self._executor.host_pool:
            scheduler.note_copied(host_pool.finished_batch())
        plan = None
        if not self._is_held:
            plan = scheduler.schedule(self._delay.holds, self._speculation.is_on)
        if plan and plan.admissions:
            self._front_end.send(Admitted(scheduler.last_admitted(len(plan.admissions))))
        # A group that holds its prefill takes the step even if idle, since only steps end the hold.
        is_due = plan or agreement.peer_is_waiting() or (self._delay.holds and self._has_prefill)
        # This step is on the device before the previous step's tokens are read.
        launched = self._launch(plan) if is_due else None
        self._report()
        self._in_flight = launched

    @property
    def _has_prefill(self) -> bool:
        return not self._is_held and self._scheduler.has_prefill

    def _launch(self, plan: StepPlan | None) -> PendingResult | None:
        self._heartbeat.mark_busy()
        work = plan or StepPlan(speculates=self._speculation.is_on)
        prefill_waits = self._has_peers and self._has_prefill
        report = self._speculation.take_report()
        counts = replace(work.counts, prefill_waits=prefill_waits, report=report)
        all_counts = self._agreement.exchange(counts)
        self._delay.observe(all_counts)
        logger.debug("Step %d: %s", self._agreement.steps, all_counts)
        # Count the step only now, so that a follower with a lower count is known to be behind.
        self._heartbeat.begin_step()
        self._followers.send(RunStep(work, all_counts))
        masks = partial(self._masks, work)
        with self._speculation.stepping(all_counts):
            result = self._executor.run(work, all_counts, plan is not None, masks)
        if self._transfers:
            self._transfers.follow(work)
        self._profiler.count_step()
        return result

    def _report(self) -> None:
        in_flight, self._in_flight = self._in_flight, None
        if in_flight and (progress := self._scheduler.complete(in_flight.wait())):
            self._front_end.send(NewTokens(progress, self._group))
            self._matchers.consume(progress)
            self._speculation.count(progress)

    def _masks(self, plan: StepPlan, proposals: PendingResult | None) -> Masks:
        """Compute grammar masks from the previous step's tokens, while this step's forward runs."""
        self._report()
        masks = self._matchers.masks(
            plan.deferrals, proposals.wait().token_ids if proposals else ()
        )
        self._followers.send(StepMasks(len(masks), masks.tobytes()))
        self._refuse_failed_grammars()
        return masks

    def _refuse_failed_grammars(self) -> None:
        for request_id, cause in self._matchers.take_failures():
            self._scheduler.abort(request_id)
            self._front_end.send(GrammarFailed(request_id, cause))

    def _handle(self, message: ToLeader | Profile | Compiled) -> None:
        match message:
            case Submit():
                self._submit(message)
            case Abort():
                for request_id in message.request_ids:
                    self._scheduler.abort(request_id)
                    self._matchers.forget(request_id)
            case Push() if self._transfers:
                self._followers.send(message)
                self._transfers.push(message)
            case EndPull():
                self._scheduler.end_pull(message.request_id, message.goes_on, message.is_filled)
            case GetStatus():
                if message.flush_cache:
                    self._scheduler.flush_cache()
                self._send_status()
            case Hold():
                self._is_held = True
                self._report()
                if message.retracts:
                    self._scheduler.retract_all()
                self._send_status()
            case GoOn():
                self._is_held = False
            case Change():
                self._followers.send(message)
                self._front_end.send(self._changes.handle(message))
            case Vocabulary():
                self._matchers.learn(message)
            case Compiled():
                for spec in self._matchers.take_compiled():
                    self._scheduler.add(spec)
                self._refuse_failed_grammars()
            case Profile():
                self._front_end.send(self._profiler.handle(message))

    def _send_status(self) -> None:
        load = self._scheduler.load()
        load = replace(load, num_waiting_reqs=load.num_waiting_reqs + self._matchers.waiting)
        counters, switch = self._executor.counters(), self._speculation.status()
        self._front_end.send(Status(self._group, load, counters, switch))

    def _submit(self, message: Submit) -> None:
        by_grammar = defaultdict(list)
        for spec, choices in message.requests:
            for choice in range(choices):
                if spec.grammar is None:
                    self._scheduler.add(spec.choice(choice))
                else:
                    by_grammar[spec.grammar].append(spec.choice(choice))
        self._matchers.compile([(message.grammars[i], specs) for i, specs in by_grammar.items()])
