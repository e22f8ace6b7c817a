"""Takes checked requests to the ranks, and brings their tokens back."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from runtime.errors import RequestError
from runtime.frontend.call_record import note_job
from runtime.frontend.gate import Gate
from runtime.frontend.generation import Finish, Generation, Job, Pairing
from runtime.frontend.limits import RequestLimits
from runtime.frontend.metrics import Metrics
from runtime.frontend.queue_limit import QueueLimit, prompts_of
from runtime.frontend.rank_link import RankLink
from runtime.frontend.request import GenerationRequest
from runtime.frontend.routing import Router
from runtime.frontend.transfer_reports import TransferReports
from runtime.messages import (
    Abort,
    Admitted,
    GrammarFailed,
    Output,
    PagesReady,
    Pushed,
    Submit,
    Vocabulary,
)
from runtime.text.stream import TextStream
from runtime.text.tokenizer import Tokenizer
from scheduler.requests import Progress


class Dispatcher:
    def __init__(
        self,
        link: RankLink,
        router: Router,
        limits: RequestLimits,
        tokenizer: Tokenizer | None,
        metrics: Metrics,
        seed: int,
    ) -> None:
        self.link = link
        self.metrics = metrics
        self.live: dict[int, Generation] = {}
        self.gate = Gate(link)
        self.weight_version = ""
        self.weight_updates = 0  # How many have begun. An update need not change the version.
        self._router = router
        self._limits = limits
        self._queue_limit = QueueLimit(router, limits.max_queued)
        self._tokenizer = tokenizer
        self._seeds = random.Random(seed)
        self._idle = asyncio.Event()
        self._next_id = 0
        self._know_vocabulary: set[int] = set()
        self.transfers = TransferReports(link, self.live)

    @property
    def max_prompt_tokens(self) -> int:
        """The longest prompt that leaves room for one new token."""
        return min(self._limits.context_length, self._limits.pool_tokens) - 1

    @contextmanager
    def submit(
        self, requests: Sequence[GenerationRequest], pairing: Pairing | None = None
    ) -> Iterator[Job]:
        """Start all of `requests`, or refuse them all. Leaving the block aborts any that run."""
        if self.gate.refusal:
            raise RequestError(self.gate.refusal, status=503)
        specs = self._limits.check_all(requests, self._next_id, self._seeds)
        routes = self._router.assign(prompts_of(requests))
        try:
            self._queue_limit.check(requests, routes)
        except RequestError:
            self._router.cancel(routes)
            raise
        self._router.accept(routes)
        self._next_id += sum(request.choices for request in requests)
        job, by_group = Job(pairing), defaultdict[int, Submit](lambda: Submit([]))
        note_job(job)
        for request, spec, route in zip(requests, specs, routes, strict=True):
            by_group[route.group].requests.append((spec, request.choices))
            if request.grammar is not None and spec.grammar is not None:
                by_group[route.group].grammars[spec.grammar] = request.grammar.text
            for request_id in range(spec.id, spec.id + request.choices):
                text = TextStream.of(request, self._tokenizer) if self._tokenizer else None
                self.live[request_id] = Generation(job, request_id, route, request, text)
                self.live[request_id].weight_version = self.weight_version
                self._queue_limit.add(self.live[request_id])
        for group, message in by_group.items():
            if message.grammars and self._tokenizer and group not in self._know_vocabulary:
                self._know_vocabulary.add(group)
                eos_token_ids = sorted(self._limits.eos_token_ids)
                self.link.send(
                    group, Vocabulary(self._tokenizer.as_json, self._tokenizer.size, eos_token_ids)
                )
        (pairing.start if pairing else self.gate.submit)(job, by_group)
        try:
            yield job
        finally:
            self.gate.withdraw(job)
            self.end_early(job.generations, Finish("abort"))

    def abort(self, rid: str | None, abort_all: bool, error: RequestError | None = None) -> None:
        if not (rid or abort_all):
            raise RequestError("give a request's id, or set abort_all", "rid")
        chosen = [live for live in self.live.values() if abort_all or live.request.rid == rid]
        self.end_early(chosen, Finish("abort", error=error))

    def abort_started(self) -> None:
        """Abort every request but those that wait at the gate."""
        self.end_early(self._started(), Finish("abort"))

    async def finish_started(self) -> None:
        for job in {generation.job for generation in self._started()}:
            with suppress(RequestError):
                await job.wait()

    def _started(self) -> list[Generation]:
        return [one for one in self.live.values() if not self.gate.holds(one.job)]

    async def flush_cache(self, timeout: float = 0) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self.live and not self.gate.is_paused:
                    self._idle.clear()
                    await self._idle.wait()
        if self.live and not self.gate.is_paused:
            raise RequestError(f"the cache was not flushed: {len(self.live)} requests are live")
        await self.forget_prefixes()

    async def forget_prefixes(self) -> None:
        """No request that starts later reuses a page or a snapshot from before this call."""
        self._router.forget()
        await self.link.get_status(flush_cache=True)

    def receive(self, message: Output) -> None:
        if isinstance(message, GrammarFailed):
            if (failed := self.live.get(message.request_id)) and failed.request.grammar:
                problem = f"the grammar gave up: {message.cause.partition(chr(10))[0]:.500}"
                error = RequestError(problem, failed.request.grammar.field)
                self.end_early(failed.job.generations, Finish("abort", error=error))
            return
        if isinstance(message, PagesReady | Pushed):
            self.transfers.add(message)
            return
        now = time.monotonic()
        if isinstance(message, Admitted):
            for admitted in filter(None, map(self.live.get, message.request_ids)):
                if admitted.admitted_at is None:  # It is admitted again after a preemption.
                    admitted.admitted_at = now
                    self.metrics.count_admission(admitted, now)
            return
        self.metrics.count_step(message.group, len(message.progress), now)
        for progress in message.progress:
            if (generation := self.live.get(progress.request_id)) is None:
                continue
            if progress.is_lending and generation.job.pairing:
                generation.job.pairing.lend(generation, progress)
            else:
                self.add_token(generation, progress, now)

    def add_token(self, generation: Generation, progress: Progress, now: float) -> None:
        finish = generation.add(progress)
        generation.weight_version = self.weight_version
        self.metrics.count_token(generation, now)
        generation.mark_token(now)
        if finish and progress.finish:
            self._end(generation, finish)
        elif finish:  # A stop string matched. The scheduler sees no text, so it must be told.
            self.end_early([generation], finish)

    def end_early(self, generations: Iterable[Generation], finish: Finish) -> None:
        by_group = defaultdict(list)
        for generation in generations:
            if generation.finish is None:
                by_group[generation.route.group].append(generation.id)
                self._end(generation, finish)
        for group, ids in by_group.items():
            self.link.send(group, Abort(ids))

    def _end(self, generation: Generation, finish: Finish) -> None:
        generation.end(finish)
        del self.live[generation.id]
        self._queue_limit.remove(generation)
        self._router.release(generation.route)
        self.metrics.count_end(generation, aborted=finish.kind == "abort")
        if not self.live:
            self._idle.set()
