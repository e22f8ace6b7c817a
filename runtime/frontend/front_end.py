"""The life of a set of ranks, from start to drain or failure. HTTP and `Engine` share it."""

import asyncio
import logging
import random
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from distributed.errors import StartupError
from launch.threads import in_thread
from model_executor.planning.host_budget import cached_pages
from model_executor.startup.phases import phase
from runtime.errors import RequestError
from runtime.flags.config import read_config, topology_of
from runtime.flags.disaggregation import require_nixl
from runtime.flags.speculation import draft_checkpoint
from runtime.frontend.control import Control
from runtime.frontend.dispatcher import Dispatcher
from runtime.frontend.launchers import choose_launcher
from runtime.frontend.limits import RequestLimits
from runtime.frontend.metrics import Metrics
from runtime.frontend.rank_link import RankLink
from runtime.frontend.routing import Router
from runtime.frontend.server_info import describe_server
from runtime.frontend.watchdog import TICK_SECONDS, Watchdog
from runtime.grammar.builders import GrammarBuilders
from runtime.messages import Output, RankOptions, Ready
from runtime.text.tokenizer import Tokenizer, load_tokenizer
from scheduler.footprint import longest_request

logger = logging.getLogger(__name__)
DRAINING = "the server is shutting down"
# How long a drain waits, after the last token, for clients that have stopped reading.
LAST_WRITE_SECONDS = 10.0


class FrontEnd:
    """Owns the ranks and the dispatcher. Call all of its methods on one event loop."""

    def __init__(self, flags: Namespace, caps_calls: bool = True) -> None:
        self.flags = flags
        # The caps on a call's size protect other clients, and an `Engine` has none.
        self.caps_calls = caps_calls
        self.model_name: str = flags.served_model_name or flags.model_path
        self.tokenizer: Tokenizer | None = None
        # Resolves to the cause if the ranks fail, or to None if they were asked to stop.
        self.ended: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self.grammar_builders = GrammarBuilders()
        self._unavailable: str | None = "the server is starting"
        self._draining = False
        self._calls = 0
        self._link: RankLink | None = None
        self._dispatcher: Dispatcher | None = None
        topology = topology_of(flags)
        self._watchdog = Watchdog(topology, flags.watchdog_timeout, flags.dist_timeout)
        self._launcher = choose_launcher(flags, topology, self._finish, self.drain)
        if flags.random_seed is None:  # Drawn here, so that `/server_info` can report it.
            flags.random_seed = random.getrandbits(32)

    @property
    def problem(self) -> str | None:
        """Why a probe should fail, if it should."""
        return self._unavailable or (DRAINING if self._draining else self._watchdog.suspicion())

    async def start(self) -> bool:
        """Start the ranks. Returns False if a drain came first. Call `close` in every case."""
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
            logger.info("Draining %d calls", self._calls)
            self._draining = True

    def stop(self) -> None:
        self._finish(None)

    def close(self) -> None:
        """Stop, and block until the ranks have gone."""
        self.stop()
        self.grammar_builders.close()
        self._launcher.wait()

    def require_ready(self) -> Dispatcher:
        if self._unavailable or self._dispatcher is None:
            raise RequestError(self._unavailable or "", status=503)
        return self._dispatcher

    def require_control(self) -> Control:
        self.require_ready()
        return self._control

    @contextmanager
    def accept_call(self) -> Iterator[None]:
        """Count a call as open from its arrival to its last byte, so that a drain waits for it."""
        self.require_ready()
        if self._draining:
            raise RequestError(DRAINING, status=503)
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1

    async def server_info(self) -> dict[str, Any]:
        link = self.require_ready().link
        info = describe_server(self.flags, self.config, link, self.ready, await link.get_status())
        info["weight_version"] = self.require_ready().weight_version
        if self.tokenizer is None:
            return info | {"tool_call_parser": None, "reasoning_parser": None}
        return info | self.tokenizer.template.resolved_flags

    async def _start(self) -> None:
        started, flags = time.monotonic(), self.flags
        with phase("Reading the configuration"):
            self.config = config = await in_thread(read_config, flags)
        if config.limits.disaggregation:
            require_nixl()
        target = flags.model_path, flags.revision
        options = RankOptions(
            model_paths=[target, draft_checkpoint(flags)][: len(config.models)],
            dummy_weights=flags.load_format == "dummy",
            log_level=flags.log_level,
            dist_timeout=flags.dist_timeout,
            time_collectives=flags.time_collectives,
        )
        self._link = link = RankLink(config, self._launcher, self._watchdog, self._finish)
        starting = asyncio.ensure_future(link.start(options))
        try:
            tokenizer = in_thread(load_tokenizer, flags, config)
            ready, self.tokenizer = await asyncio.gather(starting, tokenizer)
        finally:
            starting.cancel()
        self.ready, self.page_maps = ready[0], [one.page_map for one in ready]
        self.config = replace(config, limits=self.ready.limits)
        await link.get_status()  # Even the first scrape of /metrics then has figures.
        self._dispatcher = self._open(link, ready, time.monotonic() - started)
        self._dispatcher.weight_version = flags.weight_version
        self._control = Control(self._dispatcher)
        link.on_output = self._deliver
        self._unavailable = None
        logger.info("Start-up took %.2f s", time.monotonic() - started)

    def _open(self, link: RankLink, ready: list[Ready], start_up_seconds: float) -> Dispatcher:
        config, tokenizer, model = self.config, self.tokenizer, self.config.target.spec
        eos_token_ids = {*model.eos_token_ids, tokenizer.eos_token_id if tokenizer else None}
        page_counts = [leader.page_count for leader in ready[:: config.topology.attn_tp_size]]
        limits = RequestLimits(
            vocab_size=model.vocab_size,
            context_length=config.limits.context_length,
            pool_tokens=longest_request(config.limits, min(page_counts)),
            group_count=len(page_counts),
            max_queued=self.flags.max_queued_requests,
            eos_token_ids=frozenset(
                i for i in eos_token_ids if i is not None and 0 <= i < model.vocab_size
            ),
            has_tokenizer=tokenizer is not None,
            canvas=model.canvas,
            caps_calls=self.caps_calls,
        )
        router = Router(page_counts, config.limits, [cached_pages(config, n) for n in page_counts])
        metrics = Metrics(self.model_name, config, ready, start_up_seconds)
        return Dispatcher(link, router, limits, tokenizer, metrics, self.flags.random_seed)

    def _deliver(self, output: Output) -> None:
        dispatcher = self.require_ready()
        try:
            dispatcher.receive(output)
        except Exception:
            # The rest of that step's tokens are lost, and no answer may go on with a gap.
            logger.exception("Delivering a step's tokens failed")
            error = RequestError("the server failed to deliver a step's tokens", status=500)
            dispatcher.abort(None, abort_all=True, error=error)

    def _watch(self, quiet_seconds: float = 0) -> None:
        """At every tick, share this node's health with the others, and end a finished drain."""
        if self.ended.done():
            return
        self._launcher.share_health(self.problem)
        if self._draining and (dispatcher := self.require_ready()).gate.is_paused:
            # Paused requests would keep the drain waiting for ever.
            dispatcher.abort(None, abort_all=True, error=RequestError(DRAINING, status=503))
        is_quiet = self._draining and not self.require_ready().live
        if is_quiet and (not self._calls or quiet_seconds > LAST_WRITE_SECONDS):
            self._finish(None)
        quiet_seconds = quiet_seconds + TICK_SECONDS if is_quiet else 0
        asyncio.get_running_loop().call_later(TICK_SECONDS, self._watch, quiet_seconds)

    def _finish(self, failure: str | None) -> None:
        """Fail every live request, and end the ranks. Later calls do nothing."""
        if self.ended.done():
            return
        self.ended.set_result(failure)
        self._unavailable = failure or "the server has stopped"
        if self._dispatcher is not None:
            error = RequestError(self._unavailable, status=500 if failure else 503)
            self._dispatcher.abort(None, abort_all=True, error=error)
        if self._link is not None:
            self._link.close(failure)
