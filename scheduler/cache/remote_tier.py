"""On a decode server, the pages that a prefill server holds for a request act as a second tier."""

from collections.abc import Iterable

from scheduler.cache.tier import Part, Tier
from scheduler.live_request import Request
from scheduler.step_plan import Pool, StepPlan


class RemoteTier(Tier):
    """A request pulls the pages that this server lacks, but only when it is first admitted."""

    def __init__(self) -> None:
        self._pulls: dict[int, list[int]] = {}

    def holds(self, pool: Pool, request: Request, pages: int, window: int | None = None) -> bool:
        source = request.spec.source
        return source is not None and not request.preemptions and pages <= source.page_count

    def delays(self, request: Request, pages: int) -> bool:
        """A prompt's other choices wait for its first pull, and then find its pages cached."""
        running, source = request.call.running.values(), request.spec.source
        return any(other.is_pulling and other.spec.source is source for other in running)

    def load(self, request: Request, parts: Iterable[Part]) -> None:
        """A pull of no pages is planned too, because its end lets the prefill server free them."""
        if (source := request.spec.source) is None or request.preemptions:
            return
        pages = self._pulls[request.spec.id] = [part.places[0] for part in parts]
        request.is_pulling = bool(pages)
        request.cached_tokens, request.host_tokens = source.cached_tokens, source.host_tokens

    def end_step(self, plan: StepPlan) -> None:
        plan.handovers, self._pulls = self._pulls, {}
