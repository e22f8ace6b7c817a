"""Takes checked requests to the ranks and brings their tokens back. HTTP and `Engine` share it."""

import asyncio
import logging
import random
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from distributed.errors import StartupError
from launch.threads import in_thread
from model_executor.checkpoint import TOKENIZER_FILES, fetch
from model_executor.phases import phase
from runtime.cluster import choose_launcher
from runtime.config import read_config, topology_of
from runtime.errors import RequestError
from runtime.generation import Finish, Generation, Job
from runtime.limits import RequestLimits
from runtime.messages import Abort, RankOptions, Submit
from runtime.rank_link import RankLink
from runtime.request import GenerationRequest
from runtime.routing import Router
from runtime.server_info import describe_server
from runtime.text.stream import TextStream
from runtime.text.tokenizer import Tokenizer
from runtime.watchdog import TICK_SECONDS, Watchdog
from scheduler.requests import Progress

logger = logging.getLogger(__name__)
DRAINING = "the server is shutting down"
# How long a drain waits, after the last token, for clients that have stopped reading.
LAST_WRITE_SECONDS = 10.0


class FrontEnd:
    """It lives on one event loop, and all of its methods are called there."""

    def __init__(self, flags: Namespace) -> None:
        self.model_name: str = flags.served_model_name or flags.model_path
        self.tokenizer: Tokenizer | None = None
        # Settled with the cause if the ranks fail, and with None when a drain has finished.
        self.ended: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._flags = flags
        self._unavailable: str | None = "the server is starting"
        self._draining = False
        self._calls = 0
        self._link: RankLink | None = None
        self._live: dict[int, Generation] = {}
        self._idle = asyncio.Event()
        self._next_id = 0
        topology = topology_of(flags)
        self._watchdog = Watchdog(topology.rank_count, flags.watchdog_timeout)
        self._launcher = choose_launcher(flags, topology, self._finish, self.drain)
        if flags.random_seed is None:  # Drawn here, so that `/server_info` can report it.
            flags.random_seed = random.getrandbits(32)
        self._seeds = random.Random(flags.random_seed)

    @property
    def problem(self) -> str | None:
        """Why a probe should fail, if it should."""
        return self._unavailable or (DRAINING if self._draining else self._watchdog.suspicion())

    async def start(self) -> bool:
        """Whether it is ready to serve: not if it was drained first. Call `close` either way."""
        starting: asyncio.Future[Any] = asyncio.ensure_future(self._start())
        try:
            await asyncio.wait([starting, self.ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            starting.cancel()
        if self.ended.done():
            if cause := self.ended.result():
                raise StartupError(cause)
            return False
        if error := starting.exception():
            self._finish(str(error))
            raise error
        self._watch()
        return True

    def drain(self) -> None:
        """Refuse new calls, and end once those that were accepted have been answered."""
        if self._unavailable:
            self._finish(None)
        elif not self._draining:
            logger.info("Draining %d requests", len(self._live))
            self._draining = True

    def close(self) -> None:
        self._finish(None)

    def require_ready(self) -> RankLink:
        if self._unavailable or self._link is None:
            raise RequestError(self._unavailable or "", status=503)
        return self._link

    @contextmanager
    def accept_call(self) -> Iterator[None]:
        """Held from a call's arrival to its last byte, so that a drain waits for all of it."""
        self.require_ready()
        if self._draining:
            raise RequestError(DRAINING, status=503)
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1

    @contextmanager
    def submit(self, requests: Sequence[GenerationRequest]) -> Iterator[Job]:
        """Start all of `requests`, or refuse them all. Leaving aborts any that still run."""
        link = self.require_ready()
        specs = []
        for request in requests:
            specs.append(self._limits.check(request, self._next_id, self._seeds.getrandbits(64)))
            self._next_id += request.choices
        job, by_group = Job(), defaultdict(list)
        for request, spec in zip(requests, specs, strict=True):
            route = self._router.assign(request.prompt_ids, request.choices, request.group)
            by_group[route.group].append((spec, request.choices))
            for request_id in range(spec.id, spec.id + request.choices):
                text = self._text_stream(request)
                self._live[request_id] = Generation(job, request_id, route, request, text)
        for group, submitted in by_group.items():
            link.send(group, Submit(submitted))
        try:
            yield job
        finally:
            self._abort(job.generations, Finish("abort"))

    def abort(self, rid: str | None, abort_all: bool) -> None:
        if not (rid or abort_all):
            raise RequestError("give a request's id, or set abort_all", "rid")
        chosen = [live for live in self._live.values() if abort_all or live.request.rid == rid]
        self._abort(chosen, Finish("abort"))

    async def flush_cache(self, timeout: float = 0) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._live:
                    self._idle.clear()
                    await self._idle.wait()
        if self._live:
            raise RequestError(f"the cache was not flushed: {len(self._live)} requests are live")
        link = self.require_ready()
        self._router.forget()
        await link.inquire(flush_cache=True)

    async def server_info(self) -> dict[str, Any]:
        link = self.require_ready()
        return describe_server(self._flags, self.config, link, self._ready, await link.inquire())

    async def _start(self) -> None:
        started, flags = time.monotonic(), self._flags
        with phase("Reading the configuration"):
            self.config = config = await in_thread(read_config, flags)
        options = RankOptions(
            model_paths=[flags.model_path, flags.speculative_draft_model_path][
                : len(config.models)
            ],
            dummy_weights=flags.load_format == "dummy",
            log_level=flags.log_level,
            dist_timeout=flags.dist_timeout,
            time_collectives=flags.time_collectives,
        )
        self._link = RankLink(config, self._launcher, self._watchdog, self._on_progress)
        starting = asyncio.ensure_future(self._link.start(options))
        try:
            ready, _ = await asyncio.gather(starting, self._load_tokenizer())
        finally:
            starting.cancel()
        eos_token_ids = set(config.target.spec.eos_token_ids)
        if self.tokenizer is not None and self.tokenizer.eos_token_id is not None:
            eos_token_ids.add(self.tokenizer.eos_token_id)
        self._ready, limits = ready[0], config.limits
        page_counts = [leader.page_count for leader in ready[:: config.topology.attn_tp_size]]
        self._router = Router(page_counts, limits)
        self._limits = RequestLimits(
            vocab_size=config.target.spec.vocab_size,
            context_length=limits.context_length,
            pool_tokens=min(page_counts) * limits.page_size,
            group_count=len(page_counts),
            eos_token_ids=frozenset(
                i for i in eos_token_ids if 0 <= i < config.target.spec.vocab_size
            ),
            has_tokenizer=self.tokenizer is not None,
            canvas=config.target.spec.canvas,
        )
        self._unavailable = None
        logger.info("Start-up took %.2f s", time.monotonic() - started)

    async def _load_tokenizer(self) -> None:
        flags, context_length = self._flags, self.config.limits.context_length
        if flags.skip_tokenizer_init:
            return
        with phase("Loading the tokenizer"):
            files = TOKENIZER_FILES + ["*.py"] * flags.trust_remote_code
            folder = await in_thread(fetch, flags.tokenizer_path or flags.model_path, files)
            self.tokenizer = await in_thread(
                Tokenizer, folder, flags.trust_remote_code, context_length
            )

    def _text_stream(self, request: GenerationRequest) -> TextStream | None:
        if self.tokenizer is None:
            return None
        return TextStream(
            self.tokenizer, request.stop, request.keep_stop, request.skip_special_tokens
        )

    def _on_progress(self, tokens: list[Progress]) -> None:
        for progress in tokens:
            generation = self._live.get(progress.request_id)
            if generation is not None and (finish := generation.add(progress)):
                if progress.finish:
                    self._end(generation, finish)
                else:  # A stop string, which the scheduler knows nothing of.
                    self._abort([generation], finish)

    def _watch(self, quiet_seconds: float = 0) -> None:
        """Keeps other nodes' probes current, and ends a drain."""
        if self.ended.done():
            return
        self._launcher.share_health(self.problem)
        if self._draining and (not self._calls or quiet_seconds > LAST_WRITE_SECONDS):
            self._finish(None)
        quiet_seconds = quiet_seconds + TICK_SECONDS if self._draining and not self._live else 0
        asyncio.get_running_loop().call_later(TICK_SECONDS, self._watch, quiet_seconds)

    def _finish(self, failure: str | None) -> None:
        """Fail what is left, and end the ranks. Only the first call counts."""
        if self.ended.done():
            return
        self.ended.set_result(failure)
        self._unavailable = failure or "the server has stopped"
        error = RequestError(self._unavailable, status=500 if failure else 503)
        self._abort(list(self._live.values()), Finish("abort", error=error))
        if self._link is not None:
            self._link.close(failure)

    def _abort(self, generations: Iterable[Generation], finish: Finish) -> None:
        by_group = defaultdict(list)
        for generation in generations:
            if generation.finish is None:
                by_group[generation.route.group].append(generation.id)
                self._end(generation, finish)
        if self._link is not None:
            for group, ids in by_group.items():
                self._link.send(group, Abort(ids))

    def _end(self, generation: Generation, finish: Finish) -> None:
        generation.end(finish)
        del self._live[generation.id]
        self._router.release(generation.route)
        if not self._live:
            self._idle.set()
