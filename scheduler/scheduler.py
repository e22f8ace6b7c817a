"""Continuous batching for one attention group, planned a step ahead of the device.

`Policy` chooses who runs, `StepBuilder` writes the plan, `Roster` holds the requests,
and `CacheManager` holds the pages and snapshots.

`schedule` may run before the previous plan's `complete`. A request that turns out to have stopped
then has one step too many in flight, whose token is dropped. Its index and pages can be reused at
once, because the device runs steps in order.

With a draft, a step yields from one token to `rows_per_request`. The host then knows only an upper
bound on each length, and reserves pages for that.
"""

from collections import deque
from itertools import islice
from typing import Literal

import msgspec

from scheduler.cache.host_tier import HostTier
from scheduler.cache.manager import CacheManager
from scheduler.cache.remote_tier import RemoteTier
from scheduler.cache.tier import Tier
from scheduler.cache.windowed import WindowedCacheManager
from scheduler.config import HostLimits, SchedulerConfig
from scheduler.live_request import Outputs, Request
from scheduler.policy import Policy, sort_key
from scheduler.requests import Progress, RequestSpec, TokenLogprobs
from scheduler.roster import Roster
from scheduler.step_builder import StepBuilder
from scheduler.step_plan import NO_TOKEN, StepPlan, StepResult


class SchedulerLoad(msgspec.Struct, frozen=True):
    num_running_reqs: int
    num_waiting_reqs: int
    num_waiting_tokens: int
    max_total_num_tokens: int
    free_tokens: int
    evictable_tokens: int
    num_retractions: int
    num_retracted_reqs: int  # Those that were preempted, and wait to resume.
    num_requests_total: int
    prompt_tokens_total: int
    generation_tokens_total: int
    avg_spec_accept_length: float | None  # Mean tokens that one verification yields.
    host_total_tokens: int = 0
    host_used_tokens: int = 0
    host_loaded_tokens_total: int = 0


class Scheduler:
    def __init__(
        self, config: SchedulerConfig, page_count: int, host: HostLimits | None = None
    ) -> None:
        self._config = config
        self._page_count = page_count
        manager = WindowedCacheManager if config.table_windows else CacheManager
        self._tier = HostTier(config, host) if host else Tier()
        if config.disaggregation == "decode":
            self._tier = RemoteTier()
        self._cache = manager(config, page_count, self._tier)
        self._roster = Roster(config, sort_key, size=self._cache.uncached_tokens)
        self._policy = Policy(config, self._roster, self._cache)
        self._lending: dict[int, Request] = {}  # Those that have ended, but keep their pages.
        self._outputs: deque[Outputs] = deque()  # For each plan in flight.
        self._preemptions = self._rounds = self._verified_tokens = 0
        self._requests = self._prompt_tokens = self._generated_tokens = 0

    @property
    def has_requests(self) -> bool:
        return bool(self._roster.running or self._roster.waiting)

    @property
    def has_work(self) -> bool:
        return self.has_requests or self._tier.has_work

    @property
    def has_prefill(self) -> bool:
        """Whether some prompt is partly prefilled, or waits and could get a request index."""
        running = (one for one in self._roster.running.values() if not one.is_parked)
        return self._policy.has_index_to_give() or any(one.tokens_to_prefill for one in running)

    def add(self, spec: RequestSpec) -> None:
        self._roster.add(spec)
        self._requests += 1
        self._prompt_tokens += len(spec.prompt_ids)

    def abort(self, request_id: int) -> None:
        """End a request, unless it has ended already. One that pulls pages ends in `end_pull`."""
        request = self._roster.running.get(request_id) or self._roster.waiting.get(request_id)
        if request and not request.is_pulling:
            self._end(request)
        elif lender := self._lending.pop(request_id, None):
            self._cache.release(lender)

    def end_pull(self, request_id: int, goes_on: bool, is_filled: bool) -> None:
        """Note that no rank still writes a request's pages. It computes any that are not filled."""
        if (request := self._roster.running.get(request_id)) and request.is_pulling:
            request.is_pulling = False
            if not is_filled:
                request.prefilled = request.shared_pages * self._config.page_size
            if not goes_on:
                self._end(request)

    def last_admitted(self, count: int) -> list[int]:
        return list(islice(reversed(self._roster.running), count))

    def flush_cache(self) -> None:
        self._cache.flush()
        if self._roster.running or self._lending:  # Their pages stay cached, and they may add more.
            self._roster.begin_epoch()

    def retract_all(self) -> None:
        """Preempt every running request, and flush, so that each is computed anew."""
        step = StepBuilder(self._config, self._roster, self._cache)
        for request in reversed([*self._roster.running.values()]):
            if step.can_preempt(request):
                step.preempt(request)
        self._preemptions += step.preemptions
        self.flush_cache()

    def note_copied(self, batch: int) -> None:
        """Note that the host tier's copies have finished, up to this batch."""
        self._tier.note_copied(batch)

    def load(self) -> SchedulerLoad:
        page_size, waiting = self._config.page_size, self._roster.waiting
        return SchedulerLoad(
            num_running_reqs=len(self._roster.running),
            num_waiting_reqs=len(waiting),
            num_waiting_tokens=sum(len(request.token_ids) for request in waiting.values()),
            max_total_num_tokens=self._page_count * page_size,
            free_tokens=self._cache.free_pages * page_size,
            evictable_tokens=self._cache.evictable_pages * page_size,
            num_retractions=self._preemptions,
            num_retracted_reqs=sum(request.preemptions > 0 for request in waiting.values()),
            num_requests_total=self._requests,
            prompt_tokens_total=self._prompt_tokens,
            generation_tokens_total=self._generated_tokens,
            avg_spec_accept_length=self._verified_tokens / self._rounds if self._rounds else None,
            host_total_tokens=self._tier.pages * page_size,
            host_used_tokens=self._tier.used_pages * page_size,
            host_loaded_tokens_total=self._tier.loaded_pages * page_size,
        )

    def schedule(self, holds_prefill: bool = False, speculates: bool = True) -> StepPlan | None:
        """The next step, which the caller must run and `complete`, or None if nothing can run."""
        step = StepBuilder(self._config, self._roster, self._cache)
        self._policy.decide(step, holds_prefill)
        self._preemptions += step.preemptions
        reads = self._policy.choose_reads() if self._config.max_canvases else []
        plan, outputs = step.finish(reads, speculates)
        if not (outputs or plan.chunks or plan.copies or plan.handovers):
            return None
        self._outputs.append(outputs)
        return plan

    def complete(self, result: StepResult) -> list[Progress]:
        """Take the tokens of the oldest plan in flight."""
        progress, outputs, scores = [], self._outputs.popleft(), iter(result.prompt_logprobs)
        for request, count in outputs.scored:
            request.prompt_logprobs += islice(scores, count)
        experts = dict(zip(outputs.expert_starts, result.routed_experts, strict=True))
        for request, indices in outputs:
            request.unconfirmed -= 1
            verified = len(indices) > 1 and not request.spec.canvas
            for index in indices:
                token_id = result.token_ids[index]
                if request.ended or token_id == NO_TOKEN:
                    break
                place = index - indices.start if verified else None
                progress.append(
                    self._accept_token(request, token_id, result.logprobs.get(index), place)
                )
                if (first := request.experts_from) is not None:
                    start, end = outputs.expert_starts[request], len(request.token_ids) - 1
                    rows = experts[request][first - start : end - start]
                    progress[-1].routed_experts, request.experts_from = rows.tobytes(), end
        self._generated_tokens += len(progress)
        return progress

    def _accept_token(
        self, request: Request, token_id: int, logprobs: TokenLogprobs | None, place: int | None
    ) -> Progress:
        request.token_ids.append(token_id)
        finish: Literal["stop", "length"] | None = None
        if token_id in request.spec.stop_token_ids:
            finish = "stop"
        elif len(request.token_ids) == request.max_length:
            finish = "length"
        if finish and not request.spec.lends:
            self._end(request)
        if place is not None:
            self._rounds += place == 0
            self._verified_tokens += 1
        cached, preemptions = request.cached_tokens, request.preemptions
        progress = Progress(request.spec.id, token_id, logprobs, finish, cached, preemptions, place)
        progress.host_tokens = request.host_tokens
        if request.spec.lends:
            request.ended = progress.is_lending = True
            self._roster.remove(request)
            self._lending[request.spec.id] = request
        if request.prompt_logprobs:
            progress.prompt_logprobs, request.prompt_logprobs = request.prompt_logprobs, []
        return progress

    def _end(self, request: Request) -> None:
        request.ended = True
        if request.is_running:
            self._cache.release(request)
        self._roster.remove(request)
