"""Enforces --max-queued-requests, on requests that wait for a request index or for KV pages."""

from collections.abc import Iterable, Sequence
from itertools import chain

from runtime.errors import RequestError
from runtime.frontend.generation import Generation
from runtime.frontend.request import GenerationRequest
from runtime.frontend.routing import Prompt, Route, Router
from scheduler.backlog import Demand, with_room

# Calls that overtake a full queue drop no request, so it may grow to this many times its limit.
OVERFLOW = 2


class QueueLimit:
    """Counts from the front end's own records, because a rank's report would miss a burst."""

    def __init__(self, router: Router, max_queued: int) -> None:
        self._page_counts = router.page_counts
        self._limits = router.limits
        self._max_queued = max_queued
        self._live: list[dict[Generation, None]] = [{} for _ in router.page_counts]  # By group.

    def add(self, generation: Generation) -> None:
        self._live[generation.route.group][generation] = None

    def remove(self, generation: Generation) -> None:
        del self._live[generation.route.group][generation]

    def check(self, requests: Sequence[GenerationRequest], routes: Sequence[Route]) -> None:
        """Refuse a call that would overfill the queue: with a 503 if a retry can help, or a 400."""
        limit, live = self._max_queued, sum(map(len, self._live))
        if live + sum(request.choices for request in requests) <= limit:
            return
        earlier, own = self._count_waiting(requests, routes, self._live)
        if not own or earlier + own <= limit:
            return
        if earlier + own <= OVERFLOW * limit and self._fits_before_lower(requests, routes):
            return
        if live and own > limit:
            idle_routes = Router(self._page_counts, self._limits).assign(prompts_of(requests))
            _, own_when_idle = self._count_waiting(requests, idle_routes, [{} for _ in self._live])
        else:
            own_when_idle = own
        if own_when_idle > limit:
            raise RequestError(
                f"the call is too large: {own_when_idle} of its requests would wait even on an "
                f"idle server, and --max-queued-requests is {limit}"
            )
        raise RequestError(
            f"the queue is full: {earlier + own} requests would wait, and --max-queued-requests "
            f"is {limit}",
            status=503,
        )

    def _fits_before_lower(
        self, requests: Sequence[GenerationRequest], routes: Sequence[Route]
    ) -> bool:
        """Whether the call would be accepted if no request of a lower priority were live."""
        priority = requests[0].priority
        ahead = [
            {one: None for one in live if one.request.priority >= priority} for live in self._live
        ]
        earlier, own = self._count_waiting(requests, routes, ahead)
        return not own or earlier + own <= self._max_queued

    def _count_waiting(
        self,
        requests: Sequence[GenerationRequest],
        routes: Sequence[Route],
        live: Sequence[dict[Generation, None]],
    ) -> tuple[int, int]:
        """How many of the live requests would wait, and how many of the call's own."""
        new: list[list[Demand]] = [[] for _ in live]
        for request, route in zip(requests, routes, strict=True):
            new[route.group] += [Demand(route.key, _starting_length(request))] * request.choices
        earlier = own = 0
        for generations, demands, pages in zip(live, new, self._page_counts, strict=True):
            fitting = with_room(chain(map(_demand, generations), demands), self._limits, pages)
            earlier_fitting = sum(index < len(generations) for index in fitting)
            earlier += len(generations) - earlier_fitting
            own += len(demands) - (len(fitting) - earlier_fitting)
        return earlier, own


def prompts_of(requests: Iterable[GenerationRequest]) -> list[Prompt]:
    return [Prompt(one.prompt_ids, one.choices, one.group, one.salt) for one in requests]


def _starting_length(request: GenerationRequest) -> int:
    return len(request.prompt_ids) + (len(request.read.canvas) if request.read else 0)


def _demand(generation: Generation) -> Demand:
    length = _starting_length(generation.request) + len(generation.token_ids)
    return Demand(generation.route.key, length, has_started=bool(generation.token_ids))
