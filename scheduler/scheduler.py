"""Continuous batching for one attention group, planned a step ahead of the device.

`schedule` may run before the previous plan's `complete`. A request that turns out to have stopped
then has one step too many in flight, whose token is dropped. Its row and pages can be reused at
once, because the device runs steps in order.

With a draft, a step yields from one token to `rows_per_request`. The host then knows only an upper
bound on each length, and reserves pages for that.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from scheduler.config import SchedulerConfig
from scheduler.radix_cache import RadixCache
from scheduler.requests import Progress, RequestSpec, TokenLogprobs
from scheduler.snapshots import Snapshots
from scheduler.step_plan import (
    NO_SNAPSHOT,
    NO_TOKEN,
    PADDING_ROW,
    Admission,
    NewPage,
    PrefillChunk,
    StepPlan,
    StepResult,
)


class SchedulerLoad(msgspec.Struct, frozen=True):
    num_running_reqs: int
    num_waiting_reqs: int
    max_total_num_tokens: int
    free_tokens: int
    evictable_tokens: int
    num_retractions: int
    num_requests_total: int
    prompt_tokens_total: int
    generation_tokens_total: int
    avg_spec_accept_length: float | None  # Tokens a verification.


@dataclass(slots=True, eq=False)
class _Request:
    spec: RequestSpec
    token_ids: list[int]  # The prompt, then the confirmed output.
    max_length: int
    row: int = PADDING_ROW
    pages: list[int] = field(default_factory=list)
    shared_pages: int = 0  # How many of its first pages are in the radix tree.
    prefilled: int = 0  # Tokens that were cached, or that some plan's chunk has covered.
    prefill_end: int = 0
    snapshot_pages: tuple[int, ...] = ()  # After how many pages its state is worth keeping.
    unconfirmed: int = 0  # Steps whose tokens `complete` has yet to see.
    cached_tokens: int = 0
    preemptions: int = 0
    ended: bool = False


class _Samples(list[tuple[_Request, range]]):
    def add(self, request: _Request, count: int) -> None:
        start = self[-1][1].stop if self else 0
        self.append((request, range(start, start + count)))


class Scheduler:
    def __init__(self, config: SchedulerConfig, page_count: int) -> None:
        self._config = config
        self._page_count = page_count
        self._cache = RadixCache(page_count, config.page_size, config.radix_cache)
        self._snapshots = Snapshots(config)
        self._free_rows = list(range(config.max_running_requests, PADDING_ROW, -1))
        self._waiting: OrderedDict[int, _Request] = OrderedDict()
        self._running: dict[int, _Request] = {}  # Oldest admission first.
        # For each plan in flight: its requests, and where their tokens lie among the sampled ones.
        self._sampling: deque[_Samples] = deque()
        self._preemptions = self._rounds = self._verified_tokens = 0
        self._requests = self._prompt_tokens = self._generated_tokens = 0

    @property
    def has_requests(self) -> bool:
        return bool(self._running or self._waiting)

    def add(self, spec: RequestSpec) -> None:
        max_length = len(spec.prompt_ids) + spec.max_new_tokens
        self._waiting[spec.id] = _Request(spec, spec.prompt_ids, max_length)
        self._requests += 1
        self._prompt_tokens += len(spec.prompt_ids)

    def abort(self, request_id: int) -> None:
        """End a request, unless it has ended already."""
        if request := self._running.get(request_id) or self._waiting.get(request_id):
            self._end(request)

    def flush_cache(self) -> None:
        self._cache.flush()
        self._snapshots.flush()

    def load(self) -> SchedulerLoad:
        page_size = self._config.page_size
        return SchedulerLoad(
            num_running_reqs=len(self._running),
            num_waiting_reqs=len(self._waiting),
            max_total_num_tokens=self._page_count * page_size,
            free_tokens=self._cache.free_pages * page_size,
            evictable_tokens=self._cache.evictable_pages * page_size,
            num_retractions=self._preemptions,
            num_requests_total=self._requests,
            prompt_tokens_total=self._prompt_tokens,
            generation_tokens_total=self._generated_tokens,
            avg_spec_accept_length=self._verified_tokens / self._rounds if self._rounds else None,
        )

    def schedule(self) -> StepPlan | None:
        """The next step, which the caller must run and `complete`, or None if nothing can run."""
        plan = StepPlan()
        sampling = _Samples()
        prefilling = self._plan_decodes(plan, sampling)
        budget = self._config.prefill_budget(len(plan.decode_rows))
        while budget and (request := prefilling.pop(0) if prefilling else self._admit(plan)):
            budget -= self._plan_chunk(request, budget, plan, sampling)
        self._snapshots.end_step()
        if self._config.max_canvases:
            self._plan_reads(plan, sampling)
        if not (sampling or plan.chunks):
            return None
        for request, indices in sampling:
            request.unconfirmed += 1
            if request.spec.logprobs is not None:
                wanted = indices[: request.spec.max_new_tokens]
                plan.logprobs |= dict.fromkeys(wanted, request.spec.logprobs)
        self._sampling.append(sampling)
        return plan

    def complete(self, result: StepResult) -> list[Progress]:
        """Take the tokens of the oldest plan in flight."""
        progress = []
        for request, indices in self._sampling.popleft():
            request.unconfirmed -= 1
            verified = len(indices) > 1 and not request.spec.canvas
            for index in indices:
                token_id = result.token_ids[index]
                if request.ended or token_id == NO_TOKEN:
                    break
                place = index - indices.start if verified else None
                progress.append(self._confirm(request, token_id, result.logprobs.get(index), place))
        self._generated_tokens += len(progress)
        return progress

    def _confirm(
        self, request: _Request, token_id: int, logprobs: TokenLogprobs | None, place: int | None
    ) -> Progress:
        request.token_ids.append(token_id)
        finish: Literal["stop", "length"] | None = None
        if token_id in request.spec.stop_token_ids:
            finish = "stop"
        elif len(request.token_ids) == request.max_length:
            finish = "length"
        if finish:
            self._end(request)
        if place is not None:
            self._rounds += place == 0
            self._verified_tokens += 1
        cached, preemptions = request.cached_tokens, request.preemptions
        return Progress(request.spec.id, token_id, logprobs, finish, cached, preemptions, place)

    def _plan_decodes(self, plan: StepPlan, sampling: _Samples) -> list[_Request]:
        """Give each decoding request a step. Returns the requests that are still prefilling."""
        prefilling = []
        page_size, width = self._config.page_size, self._config.rows_per_request
        for request in list(self._running.values()):
            if request.row == PADDING_ROW:
                break  # Preempted just now, like everything after it.
            if request.prefilled < request.prefill_end:
                prefilling.append(request)
                continue
            known = len(request.token_ids)
            if request.spec.canvas or known + request.unconfirmed >= request.max_length:
                continue
            # A request's very last token is never read, so it needs no slot.
            slots = min(known + (request.unconfirmed + 1) * width, request.max_length) - 1
            while slots > len(request.pages) * page_size:
                if not self._make_room_for(request, plan):
                    return prefilling
                request.pages += self._cache.allocate(1)
                plan.new_pages.append(
                    NewPage(request.row, len(request.pages) - 1, request.pages[-1])
                )
            plan.decode_rows.append(request.row)
            sampling.add(request, width)
        return prefilling

    def _plan_reads(self, plan: StepPlan, sampling: _Samples) -> None:
        """Read the oldest canvases whose prompts are in the cache by the end of this step."""
        for request in self._running.values():
            is_due = request.prefilled == request.prefill_end and not request.unconfirmed
            if request.spec.canvas and is_due and len(plan.canvas_rows) < self._config.max_canvases:
                plan.canvas_rows.append(request.row)
                sampling.add(request, len(request.spec.canvas))

    def _make_room_for(self, request: _Request, plan: StepPlan) -> bool:
        """Preempt the newest requests until a page is available. False if `request` had to go."""
        while not self._cache.available_pages:
            victim = next(reversed(self._running.values()))
            # Its row may be given to another request in this very step.
            plan.new_pages = [new for new in plan.new_pages if new.row != victim.row]
            self._release(victim)
            victim.preemptions += 1
            self._preemptions += 1
            self._waiting[victim.spec.id] = victim
            self._waiting.move_to_end(victim.spec.id, last=False)
            if victim is request:
                return False
        return True

    def _admit(self, plan: StepPlan) -> _Request | None:
        """Start the request at the head of the queue, if all of its tokens so far fit."""
        request = next(iter(self._waiting.values()), None)
        if request is None or request.unconfirmed or not self._free_rows:
            return None
        if (start := self._resumable_path(request)) is None:
            return None
        path, snapshot = start
        missing = self._config.pages_for(len(request.token_ids) + len(request.spec.canvas)) - len(
            path
        )
        # A spare page for each running request keeps a newcomer from being preempted at once.
        spare = self._cache.available_pages - self._cache.count_evictable(path) - missing
        if spare < len(self._running):
            return None
        self._cache.hold(path)
        request.pages = path + self._cache.allocate(missing)
        request.shared_pages = len(path)
        request.prefilled = len(path) * self._config.page_size
        request.prefill_end = len(request.token_ids)
        request.row = self._free_rows.pop()
        if not request.preemptions:
            request.token_ids = list(request.token_ids)  # Until now, other choices shared it.
            request.cached_tokens = request.prefilled
        self._running[request.spec.id] = self._waiting.pop(request.spec.id)
        plan.admissions.append(self._admission(request, snapshot))
        return request

    def _admission(self, request: _Request, snapshot: int) -> Admission:
        spec, length = request.spec, len(request.token_ids)
        max_length = request.max_length
        banned_ids = spec.stop_token_ids if spec.min_new_tokens else ()
        banned_until = len(spec.prompt_ids) + spec.min_new_tokens
        if spec.canvas:
            # The canvas starts where a last token would be, and none of it may draw the mask.
            length, max_length = length + 1, length + len(spec.canvas) + 1
            banned_ids, banned_until = (self._config.mask_id,), max_length
        return Admission(
            request.row,
            list(request.pages),
            length,
            max_length,
            spec.sampling,
            banned_ids,
            banned_until,
            snapshot,
            spec.canvas,
        )

    def _resumable_path(self, request: _Request) -> tuple[list[int], int] | None:
        """The cached pages that a request can start from, and the snapshot that goes with them."""
        path = self._cache.match(request.token_ids)
        if not self._config.snapshots:
            return path, NO_SNAPSHOT
        # Others are likeliest to resume where this one forks from the tree, or where it ends.
        fork = len(path) if self._cache.goes_on_from(path) else 0
        request.snapshot_pages = (fork, (len(request.token_ids) - 1) // self._config.page_size)
        found = self._snapshots.find(request.token_ids, len(path))
        return found and (path[: found[0]], found[1])

    def _plan_chunk(
        self, request: _Request, budget: int, plan: StepPlan, sampling: _Samples
    ) -> int:
        start = request.prefilled
        end = request.prefilled = min(start + budget, request.prefill_end)
        samples = end == request.prefill_end and not request.spec.canvas
        chunk = PrefillChunk(request.row, start, request.token_ids[start:end], samples)
        for pages in set(request.snapshot_pages):
            if start < (length := pages * self._config.page_size) <= end:
                chunk.snapshots[length] = self._snapshots.reserve(request.token_ids, pages)
        plan.chunks.append(chunk)
        if samples:
            sampling.add(request, 1)
        # Each layer stores the whole step's KV before it attends, so a request that is admitted
        # later in this very step can already share these pages.
        request.shared_pages = self._cache.publish(
            request.token_ids, end, request.pages, request.shared_pages
        )
        return end - start

    def _end(self, request: _Request) -> None:
        request.ended = True
        if self._waiting.pop(request.spec.id, None) is None:
            self._release(request)

    def _release(self, request: _Request) -> None:
        confirmed = request.prefilled
        # A canvas's KV saw later tokens, so only a read's prompt is kept.
        if confirmed == request.prefill_end and not request.spec.canvas:
            # No model has read the last token, and a draft may not have read the one before.
            confirmed = max(
                confirmed, len(request.token_ids) - (2 if self._config.draft_steps else 1)
            )
        self._cache.release(request.token_ids, confirmed, request.pages, request.shared_pages)
        self._free_rows.append(request.row)
        request.row, request.pages = PADDING_ROW, []
        del self._running[request.spec.id]
