"""Who runs: how calls share the request indices, the pages and each step's prefill budget.

docs/scheduling.md explains these rules and the bounds that follow from them.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from distributed.topology import ceil_div
from scheduler.cache.manager import AdmissionPlan, CacheManager
from scheduler.config import SchedulerConfig
from scheduler.footprint import pages_held
from scheduler.live_request import Call, Request
from scheduler.roster import Roster, SortKey
from scheduler.step_builder import StepBuilder

# A call that was shrunk may not grow again for this many steps. Without the pause, a stream of
# short calls would preempt one of its requests each.
REGROWTH_DELAY = 64
# How many of the shortest waiting requests are considered for passing a larger one.
PASSING_CANDIDATES = 8


def sort_key(request: Request) -> SortKey:
    """The lowest waiting request is admitted first, and the highest running one preempted first."""
    return -request.call.priority, len(request.call.running), request.turn


@dataclass
class _Blocked:
    """The request that was first in line when the pool had no room for it."""

    request: Request
    cost: int = 0  # The pages that it needs.
    passers: dict[Request, int] = field(default_factory=dict)  # Each with the pages that it took.
    # Passers that leave it room even at their full length, each with the pages of that length.
    harmless: dict[Request, int] = field(default_factory=dict)

    def forget_stopped(self) -> None:
        for passers in (self.passers, self.harmless):
            for request in [request for request in passers if not request.is_running]:
                del passers[request]


class Policy:
    def __init__(self, config: SchedulerConfig, roster: Roster, cache: CacheManager) -> None:
        self._config = config
        self._roster = roster
        self._cache = cache
        self._steps = 0
        self._regrows_at: dict[Call, int] = {}  # The step at which `running_limit` is lifted.
        self._blocked: _Blocked | None = None

    def decide(self, step: StepBuilder, holds_prefill: bool) -> None:
        """Choose a step's decodes, admissions, preemptions and prefill chunks."""
        self._begin_step()
        running = self._roster.running.values()
        step.reserve_pages(lambda: max(filter(step.can_preempt, running), key=sort_key))
        if holds_prefill:
            return
        for request in self._prefills(step):
            tokens = request.tokens_to_prefill
            if tokens > step.budget:
                # This prompt cannot end in this step, so it lends half of the budget. Lending to a
                # prompt of more than half its length would make the two later on average.
                step.prefill(request, ceil_div(step.budget, 2))
                for passer in self._passers(step, max_tokens=tokens // 2, passed=request):
                    step.prefill(passer, step.budget)
            step.prefill(request, step.budget)
            if not step.budget:
                break

    def choose_reads(self) -> list[Request]:
        """The canvases to read in this step. Calls take turns, one canvas at a time."""
        ready, counts = [], Counter[Call]()
        for request in self._roster.running.values():
            if request.spec.canvas and not (request.tokens_to_prefill or request.unconfirmed):
                ready.append((-request.call.priority, counts[request.call], request.turn, request))
                counts[request.call] += 1
        return [request for *_, request in sorted(ready)[: self._config.max_canvases]]

    def has_index_to_give(self) -> bool:
        """Whether a request waits that could take a free index, or one of another call."""
        if not self._roster.waiting or self._roster.has_free_index:
            return bool(self._roster.waiting)
        request = self._roster.first_in_line()
        return bool(request and (self._outranks(request) or self._larger_call(request)))

    def _begin_step(self) -> None:
        self._steps += 1
        for call in [call for call, step in self._regrows_at.items() if step <= self._steps]:
            del self._regrows_at[call]
            self._roster.limit_running(call, None)
        if self._blocked and self._blocked.request.ended:
            self._blocked = None

    def _prefills(self, step: StepBuilder) -> Iterator[Request]:
        """The requests to prefill, in order. Each is admitted only when the caller asks for it."""
        for started in sorted(step.prefilling, key=lambda one: -one.call.priority):
            yield from self._newcomers(step, above=started.call.priority)
            if started in step.prefilling:  # A newcomer may have preempted it.
                yield started
        yield from self._newcomers(step, above=-math.inf)

    def _newcomers(self, step: StepBuilder, above: float) -> Iterator[Request]:
        """Waiting requests with a priority `above` the one given, admitted in turn."""
        while (request := self._roster.first_in_line()) and request.call.priority > above:
            if (admission := self._place(step, request)) is None:
                return
            if not self._admit(step, request, admission):
                if self._blocked is None or self._blocked.request is not request:
                    self._blocked = _Blocked(request)
                self._blocked.cost = admission.cost
                # A passer needs free pages, unless it can preempt a call that runs several.
                pages = (
                    admission.cost if self._roster.calls_running_several else self._spare_pages()
                )
                yield from self._passers(step, pages * self._config.page_size, passed=request)
                return
            if not request.is_parked:
                yield request

    def _passers(self, step: StepBuilder, max_tokens: int, passed: Request) -> Iterator[Request]:
        """Requests of other calls that have at most `max_tokens` to prefill, admitted in turn."""
        tried = {passed}
        while step.budget:
            candidates = self._roster.shortest_in_line(PASSING_CANDIDATES)
            candidates += [(request.tokens_to_prefill, request) for request in step.prefilling]
            ranked = [
                (len(request.call.running) - request.is_running, tokens, request.turn, request)
                for tokens, request in candidates
                if tokens <= max_tokens and request not in tried
                if request.call.priority >= passed.call.priority
            ]
            if not ranked:
                return
            *_, request = min(ranked)
            tried.add(request)
            is_admitted = request.is_running or self._admit_passer(step, request, max_tokens)
            if is_admitted and not request.is_parked:
                yield request

    def _admit_passer(self, step: StepBuilder, request: Request, max_tokens: int) -> bool:
        if any(other.call is request.call for other in step.prefilling):
            return False  # A call's own requests are prefilled in order.
        if (admission := self._place(step, request)) is None:
            return False
        if len(request.token_ids) - admission.cached_pages * self._config.page_size > max_tokens:
            return False  # Part of its prefix has been evicted since it joined the line.
        if any(self._cache.will_share(request, other) for other in step.prefilling):
            return False  # Starting now would compute their common prefix twice.
        blocked = self._blocked
        if blocked is None or sort_key(request) <= sort_key(blocked.request):
            return self._admit(step, request, admission)
        is_equal = request.call.priority == blocked.request.call.priority
        return is_equal and self._pass(step, request, admission, blocked)

    def _pass(
        self, step: StepBuilder, request: Request, admission: AdmissionPlan, blocked: _Blocked
    ) -> bool:
        """Admit a request ahead of the blocked one, unless that could put it off for ever."""
        blocked.forget_stopped()
        if len(blocked.passers) + len(blocked.harmless) < len(self._roster.running):
            passers, pages, most_pages = blocked.passers, admission.cost, blocked.cost
        else:
            # The blocked request now waits only for passers, so new ones must leave it room.
            longest = request.max_length + len(request.spec.canvas) + self._config.draft_steps
            pages = pages_held(self._config, self._config.pages_for(longest), prefills=True) + 1
            passers = blocked.harmless
            most_pages = self._cache.page_count - blocked.cost
        if sum(passers.values()) + pages > most_pages or not self._admit(step, request, admission):
            return False
        passers[request] = pages
        return True

    def _place(self, step: StepBuilder, request: Request) -> AdmissionPlan | None:
        """How a request would start, or None if it must wait however many pages are free."""
        if request.unconfirmed:  # It was preempted with a token in flight.
            return None
        if self._roster.has_free_index or self._call_to_shrink(step, request):
            return self._cache.place(request)
        takes_index = self._outranks(request) and not step.frees_an_index
        return self._cache.place(request) if takes_index else None

    def _spare_pages(self) -> int:
        """The pages that a newcomer may take. Each running request is left one to grow into."""
        return max(self._cache.available_pages - len(self._roster.running), 0)

    def _admit(self, step: StepBuilder, request: Request, admission: AdmissionPlan) -> bool:
        shortage = admission.cost - self._spare_pages()
        if shortage > 0 and self._may_use_growth_pages(request, admission.cost):
            shortage = admission.cost - self._cache.available_pages
        fits = self._roster.has_free_index and shortage <= 0
        if not (
            fits
            or self._displace_lower(step, request, admission, shortage)
            or self._displace(step, request, admission, shortage)
        ):
            return False
        step.admit(request, admission)
        if self._blocked and self._blocked.request is request:
            self._blocked = None
        return True

    def _may_use_growth_pages(self, request: Request, cost: int) -> bool:
        """A call's first request may take a quarter of the pages left for a larger call to grow."""
        call = None if request.call.running else self._larger_call(request)
        return call is not None and 4 * cost <= len(call.running)

    def _outranks(self, request: Request) -> bool:
        return self._roster.runs_any_below(request.call.priority)

    def _displace_lower(
        self, step: StepBuilder, request: Request, admission: AdmissionPlan, shortage: int
    ) -> bool:
        """Preempt lower priorities, if that gives `request` an index and `shortage` pages."""
        if not self._outranks(request):
            return False
        victims = []
        for other in sorted(self._roster.running.values(), key=sort_key, reverse=True):
            if other.call.priority < request.call.priority and step.can_preempt(other):
                victims.append(other)
                shortage -= self._cache.pages_freed(other, request, admission)
                if shortage <= 0:
                    for victim in victims:
                        step.preempt(victim)
                    return True
        return False

    def _displace(
        self, step: StepBuilder, request: Request, admission: AdmissionPlan, shortage: int
    ) -> bool:
        """Preempt one request of a larger call, to give `request` an index and `shortage` pages."""
        if (call := self._call_to_shrink(step, request)) is None:
            return False
        newest_first = reversed(call.running.values())
        victim = next((one for one in newest_first if step.can_preempt(one)), None)
        if victim is None:
            return False
        # Losing its index costs the victim little, as its pages stay cached. Pages that it loses
        # must be computed again, so only a small request whose call runs nothing may take any.
        if shortage > 0:
            freed = self._cache.pages_freed(victim, request, admission)
            if request.call.running or shortage > ceil_div(freed, 4):
                return False
        step.preempt(victim)
        self._roster.limit_running(call, len(call.running))
        self._regrows_at[call] = self._steps + REGROWTH_DELAY
        return True

    def _call_to_shrink(self, step: StepBuilder, request: Request) -> Call | None:
        # Waiting one step for an index is cheaper than a preemption.
        return None if step.frees_an_index else self._larger_call(request)

    def _larger_call(self, request: Request) -> Call | None:
        """The call of equal priority that runs the most, if that leads the request's call by two.

        With a lead of only one, the two calls would preempt each other in turn.
        """
        several, priority = self._roster.calls_running_several, request.call.priority
        equals = (one for one in several if one.priority == priority)
        call = max(equals, key=lambda one: len(one.running), default=None)
        return call if call and len(call.running) >= len(request.call.running) + 2 else None
