"""Carries out the policy's decisions for one step, and writes them down as a plan."""

from collections.abc import Callable, Sequence
from operator import attrgetter

from scheduler.cache.manager import AdmissionPlan, CacheManager
from scheduler.config import SchedulerConfig
from scheduler.live_request import Outputs, Request
from scheduler.roster import Roster
from scheduler.step_plan import PADDING_INDEX, Deferral, PrefillChunk, StepPlan


class StepBuilder:
    def __init__(self, config: SchedulerConfig, roster: Roster, cache: CacheManager) -> None:
        self._config = config
        self._roster = roster
        self._cache = cache
        self._plan = StepPlan()
        self._decoding: list[Request] = []
        self._admitted: set[Request] = set()
        # For each request with a chunk: where the chunk starts, and the snapshots that it takes.
        self._chunks: dict[Request, tuple[int, dict[int, int]]] = {}
        self.prefilling: list[Request] = []  # Admitted, with tokens that no chunk has covered.
        self.budget = 0  # How many more tokens the step may prefill.
        self.frees_an_index = False  # Some request's last token is in flight.
        self.preemptions = 0

    def reserve_pages(self, choose_victim: Callable[[], Request]) -> None:
        """Give running requests their pages for this step, preempting if the pool has none left."""
        rows_per_request = self._config.rows_per_request
        for request in list(self._roster.running.values()):
            if request.request_index == PADDING_INDEX or request.is_parked:
                continue  # It was preempted earlier in this loop, or its pages are being filled.
            known = len(request.token_ids)
            if request.prefilled < request.prefill_end:
                self.prefilling.append(request)
                # Only a sliding window can lack pages for the next chunk.
                reach = min(request.prefilled + self._config.chunk_size, request.prefill_end)
                if (length := reach + len(request.spec.canvas)) > request.reserved_tokens:
                    self._extend(request, length, choose_victim)
            elif request.spec.canvas:
                self.frees_an_index |= request.unconfirmed > 0
            elif known + request.unconfirmed >= request.max_length:
                self.frees_an_index = True
            else:
                self._decoding.append(request)
                longest = known + (request.unconfirmed + 1) * rows_per_request
                if longest - 1 > request.reserved_tokens:  # The last token gets no KV.
                    self._extend(request, min(longest, request.max_length) - 1, choose_victim)
        self.budget = self._config.prefill_budget(len(self._decoding))

    def can_preempt(self, request: Request) -> bool:
        return not (request in self._chunks or request in self._admitted or request.is_pinned)

    def admit(self, request: Request, admission: AdmissionPlan) -> None:
        """Start a waiting request. Unless it is parked, the caller must give it a chunk."""
        self._roster.start(request, admission.cached_pages * self._config.page_size)
        self._cache.admit(request, admission)
        self._plan.admissions.append(request.admission(admission.snapshot, self._config.mask_id))
        self._admitted.add(request)
        if not request.is_parked:
            self.prefilling.append(request)

    def prefill(self, request: Request, max_tokens: int) -> None:
        """Spend budget on a request's next tokens. A second call makes its chunk longer."""
        start = request.prefilled
        end = request.prefilled = min(start + max_tokens, request.prefill_end)
        self.budget -= end - start
        _, snapshots = self._chunks.setdefault(request, (start, {}))
        snapshots |= self._cache.publish(request, start, end)
        if end == request.prefill_end:
            self.prefilling.remove(request)

    def preempt(self, victim: Request) -> None:
        """Send a running request back to wait. `can_preempt` must hold for it."""
        for requests in (self._decoding, self.prefilling):
            if victim in requests:
                requests.remove(victim)
        # The victim's request index may be given to another request in this very step.
        self._plan.new_pages = [
            new for new in self._plan.new_pages if new.request_index != victim.request_index
        ]
        self._cache.release(victim)
        self._roster.requeue(victim)
        victim.preemptions += 1
        self.preemptions += 1

    def finish(self, reads: Sequence[Request], speculates: bool) -> tuple[StepPlan, Outputs]:
        """The plan, in which `reads` read their canvases, and who gets the tokens it samples."""
        plan, outputs = self._plan, Outputs()
        self._cache.end_step(plan)
        plan.speculates, rows_per_request = speculates, self._config.decode_rows(speculates)
        # Longest first, so that attention does not end with the device waiting on one request.
        for request in sorted(self._decoding, key=attrgetter("reserved_tokens"), reverse=True):
            plan.decode_indices.append(request.request_index)
            outputs.add(request, rows_per_request)
        for request, (start, snapshots) in self._chunks.items():
            plan.chunks.append(_chunk(request, start, snapshots, outputs))
        for request in reads:
            plan.canvas_indices.append(request.request_index)
            outputs.add(request, len(request.spec.canvas))
        for request, indices in outputs:
            request.unconfirmed += 1
            if request.spec.lends:
                plan.handovers[request.spec.id] = request.pages[: request.key.reusable_pages]
            if request.spec.logprobs is not None:
                wanted = indices[: request.spec.max_new_tokens]
                plan.logprobs |= dict.fromkeys(wanted, request.spec.logprobs)
            if request.experts_from is not None:
                read = request.expert_read(
                    request not in self._chunks, self._config.rows_per_request
                )
                plan.expert_reads.append(read)
                outputs.expert_starts[request] = read.start
            if request.is_deferred:
                grammar = None if request.spec.grammar is None else request.spec.id
                plan.deferrals.append(
                    Deferral(request.request_index, indices.start, len(indices), grammar)
                )
        return plan, outputs

    def _extend(self, request: Request, length: int, choose_victim: Callable[[], Request]) -> None:
        while request.is_running and not self._cache.extend(request, length, self._plan):
            self.preempt(choose_victim())


def _chunk(
    request: Request, start: int, snapshots: dict[int, int], outputs: Outputs
) -> PrefillChunk:
    """The request's chunk from `start` on. Whatever the chunk yields is added to `outputs`."""
    end = request.prefilled
    samples = end == request.prefill_end and not request.spec.canvas
    if samples:
        outputs.add(request, 1)
    if scoring := request.take_scoring(start, end):
        outputs.scored.append((request, len(scoring.next_ids)))
    token_ids = request.token_ids[start:end]
    looks_ahead = request.key.lookahead and end < request.prefill_end
    next_id = request.token_ids[end] if looks_ahead else None
    return PrefillChunk(
        request.request_index, start, token_ids, samples, snapshots, scoring, next_id
    )
