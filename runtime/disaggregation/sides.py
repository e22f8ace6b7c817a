"""What a generating route submits its call through, on each kind of server."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from aiohttp import web

from runtime.disaggregation.decode import DecodeSide
from runtime.disaggregation.prefill import PrefillSide
from runtime.frontend.front_end import FrontEnd
from runtime.frontend.generation import Job
from runtime.frontend.request import GenerationRequest


class BothSides:
    """An ordinary server, which runs the whole of each call."""

    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end = front_end

    async def run(self, _: web.Application) -> AsyncIterator[None]:
        yield

    @contextmanager
    def half(self, fields: dict[str, Any], is_native: bool) -> Iterator["BothSides"]:
        yield self

    def submit(self, requests: Sequence[GenerationRequest]) -> AbstractContextManager[Job]:
        return self._front_end.require_ready().submit(requests)

    async def before_stream(self, job: Job) -> None:
        pass


Side = BothSides | PrefillSide | DecodeSide


def side_of(front_end: FrontEnd) -> Side:
    kinds: dict[str, type[Side]] = {"null": BothSides, "prefill": PrefillSide, "decode": DecodeSide}
    return kinds[front_end.flags.disaggregation_mode](front_end)
