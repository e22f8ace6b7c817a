"""`Generation` collects one choice's output, and `Job` groups all the generations of a call."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Mapping
from typing import Literal, NamedTuple, Protocol

from runtime.errors import RequestError
from runtime.frontend.request import GenerationRequest
from runtime.frontend.routing import Route
from runtime.messages import Submit
from runtime.text.stream import TextStream
from scheduler.requests import Progress, TokenLogprobs

STAGES = ("queue", "prefill", "decode")


class Stage(NamedTuple):
    name: str
    start: float  # On the clock of `time.monotonic`.
    end: float


class Finish(NamedTuple):
    kind: Literal["stop", "length", "abort"]
    matched: int | str | None = None
    error: RequestError | None = None  # Why it was aborted, unless a client asked for that.

    @property
    def cuts_short(self) -> bool:
        """Whether the model had more to write, and did not end its turn itself."""
        return self.kind != "stop" or isinstance(self.matched, str)


class Generation:
    """One choice's output so far. Readers index into its lists, so a slow one needs no queue."""

    def __init__(
        self, job: "Job", id: int, route: Route, request: GenerationRequest, text: TextStream | None
    ) -> None:
        self.job = job
        self.id = id
        self.route = route
        self.request = request
        self.index = len(job.generations)
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.pieces: list[str] = []  # Text that no stop string can still take back.
        self.routed_experts = bytearray()  # int32 [tokens, layers, top_k]
        self.finish: Finish | None = None
        self.cached_tokens = 0
        self.host_tokens = 0  # Those of `cached_tokens` that came from the host tier.
        self.reasoning_tokens = 0
        self.preemptions = 0
        self.weight_version = ""  # Of the weights that gave its latest token.
        self.verifications = 0
        self.verified_tokens = 0
        self.admitted_at: float | None = None
        self.first_token_at: float | None = None
        self.last_token_at: float | None = None
        self.seconds = 0.0
        self._text = text
        # A prompt's choices are adjacent, and usage counts the prompt only for the first.
        self._is_first_choice = not job.generations or job.generations[-1].request is not request
        if self._is_first_choice:
            job.prompt_tokens += len(request.prompt_ids)
        job.generations.append(self)

    def add(self, progress: Progress) -> Finish | None:
        """Append a token. Returns the finish reason if the token ends the generation."""
        request, token_id = self.request, progress.token_id
        if self._is_first_choice:
            self.job.cached_tokens += progress.cached_tokens - self.cached_tokens
        self.cached_tokens, self.preemptions = progress.cached_tokens, progress.preemptions
        self.host_tokens = progress.host_tokens
        if progress.prompt_logprobs:
            self.prompt_logprobs = progress.prompt_logprobs
        if request.max_tokens == 0:
            return Finish("length")
        self.token_ids.append(token_id)
        self.routed_experts += progress.routed_experts
        self.job.completion_tokens += 1
        if progress.logprobs is not None:
            self.logprobs.append(progress.logprobs)
        if progress.place_in_round is not None:
            self.verifications += progress.place_in_round == 0
            self.verified_tokens += 1
        self.job.mark_changed(self)
        text = self._text
        if text is not None and (progress.finish != "stop" or request.keep_stop):
            self.pieces.append(text.add(token_id, len(self.token_ids) > request.min_tokens))
            self._count_reasoning(text)
            if text.matched is not None:
                return Finish("stop", text.matched)
        if progress.finish is None:
            return None
        return Finish(progress.finish, token_id if progress.finish == "stop" else None)

    def mark_token(self, now: float) -> None:
        self.first_token_at, self.last_token_at = self.first_token_at or now, now

    def stages(self) -> list[Stage]:
        """The stages that an ended generation reached."""
        starts = self.job.started, self.admitted_at, self.first_token_at
        times = [*filter(None, starts), self.job.started + self.seconds]
        return [Stage(*stage) for stage in zip(STAGES, times, times[1:], strict=False)]

    def end(self, finish: Finish) -> None:
        if self._text is not None:
            self.pieces.append(self._text.flush())
            self._count_reasoning(self._text)
        self.finish = finish
        self.seconds = time.monotonic() - self.job.started
        self.job.mark_ended(self)

    def _count_reasoning(self, text: TextStream) -> None:
        self.job.reasoning_tokens += text.reasoning_tokens - self.reasoning_tokens
        self.reasoning_tokens = text.reasoning_tokens


class Pairing(Protocol):
    """Ties a job to its other half, on a prefill or a decode server."""

    def start(self, job: "Job", by_group: Mapping[int, Submit]) -> None:
        """Send the job's requests to their groups, now or later."""

    def lend(self, generation: Generation, progress: Progress) -> None:
        """Keep a token that came with lent pages, and add it when those are released."""

    def pages_ready(self, generation: Generation, pages: list[int]) -> None:
        """Every rank of its group has sent `PagesReady`."""

    def ended(self, generation: Generation) -> None: ...


class Job:
    def __init__(self, pairing: Pairing | None = None) -> None:
        self.pairing = pairing
        self.generations: list[Generation] = []
        self.started = time.monotonic()
        # Running totals, so that reporting usage in every chunk does not visit every generation.
        self.ended = 0
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.reasoning_tokens = 0
        self._changed: OrderedDict[Generation, None] = OrderedDict()
        self._change = asyncio.Event()
        self._all_ended = asyncio.Event()
        self.error: RequestError | None = None

    def mark_changed(self, generation: Generation) -> None:
        self._changed[generation] = None
        self._change.set()

    def mark_ended(self, generation: Generation) -> None:
        self.mark_changed(generation)
        self.error = self.error or (generation.finish and generation.finish.error)
        self.ended += 1
        if self.ended == len(self.generations):
            self._all_ended.set()
        if self.pairing:
            self.pairing.ended(generation)

    def logprob_count(self) -> int:
        return sum(
            (len(one.logprobs) + len(one.prompt_logprobs)) * one.request.logprobs.width
            for one in self.generations
            if one.request.logprobs
        )

    async def begin(self) -> None:
        """Wait for the first token."""
        await self._change.wait()
        if self.error:
            raise self.error

    async def wait(self) -> None:
        await self._all_ended.wait()
        if self.error:
            raise self.error

    async def changes(self) -> AsyncIterator[Generation]:
        """Yield each generation when it grows or ends. Read it before the next `await`."""
        while self._changed or not self._all_ended.is_set():
            if self.error:
                raise self.error
            if self._changed:
                generation, _ = self._changed.popitem(last=False)
                yield generation
            else:
                self._change.clear()
                await self._change.wait()
