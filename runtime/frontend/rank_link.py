"""The front end's side of the ranks: their start, their sockets, and their failure."""

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, TypeVar

import zmq
from msgspec.structs import replace

from distributed.errors import StartupError
from distributed.network import Contact
from distributed.transport import Inbox, Outbox
from launch.fingerprint import describe_difference
from launch.launcher import Launcher, RankLocation
from model_executor.planning.config import ExecutorConfig
from model_executor.updates.commands import Command
from runtime.errors import RequestError
from runtime.frontend.watchdog import TICK_SECONDS, Watchdog
from runtime.messages import (
    Change,
    Changed,
    Failed,
    Fetched,
    GetStatus,
    GoOn,
    Heartbeat,
    Hello,
    Hold,
    Output,
    Profile,
    Profiled,
    RankOptions,
    Ready,
    Setup,
    Status,
    ToFrontEnd,
    ToLeader,
    ToRank,
)

logger = logging.getLogger(__name__)
Report = TypeVar("Report", Hello, Fetched, Ready)
Answer = TypeVar("Answer", Status, Profiled, Changed)
SCRAPE_SECONDS = 0.25


class RankLink:
    """Starts the ranks and talks to them. After `on_failure`, the owner must call `close`."""

    def __init__(
        self,
        config: ExecutorConfig,
        launcher: Launcher,
        watchdog: Watchdog,
        on_failure: Callable[[str], None],
    ) -> None:
        self.on_output: Callable[[Output], None] = lambda _: None
        self.locations: list[RankLocation] = []
        self.peers: list[Hello] = []
        self.group_size = config.topology.attn_tp_size
        self._config = config
        self._launcher = launcher
        self._watchdog = watchdog
        self._on_failure = on_failure
        self._closed = False
        self._inbox: Inbox[ToFrontEnd] | None = None
        self._outboxes: list[Outbox[ToRank]] = []
        self._reports: dict[type, asyncio.Queue[Any]] = {
            kind: asyncio.Queue() for kind in (Hello, Fetched, Ready)
        }
        # Futures that await an answer, by rank and answer type. A rank answers in order.
        self._answers: defaultdict[tuple[int, type], deque[asyncio.Future[Any]]] = defaultdict(
            deque
        )
        self._statuses: dict[int, Status] = {}
        self._refreshing: asyncio.Future[Any] | None = None

    async def start(self, options: RankOptions) -> list[Ready]:
        """Start the ranks. This never returns if one fails, so also watch for `on_failure`."""
        network, self.locations = await self._launcher.place()
        nodes = [location.node for location in self.locations]
        try:
            self._inbox = Inbox(network, ToFrontEnd)
        except zmq.ZMQError as error:
            advice = "; set TMPDIR to a folder that can hold sockets" if network.folder else ""
            raise StartupError(f"cannot listen for the ranks: {error}{advice}") from error
        self._inbox.listen(self._handle, self._on_lost_message)
        self._launcher.start("runtime.rank.main:main", Contact(self._inbox.address, network.secret))
        self._tick()

        self.peers = await self._collect(Hello, len(nodes))
        self._watchdog.meet(self.peers, self._inbox.address)
        self._connect(network.secret)
        config = replace(
            self._config,
            gpu_ids=tuple(location.gpu_id for location in self.locations),
            node_ids=tuple(nodes),
        )
        fetchers = sorted({nodes.index(node) for node in nodes})
        for outbox in self._outboxes:
            outbox.send(Setup(config, options, self.peers, fetchers))

        fetched = {nodes[own.rank]: own for own in await self._collect(Fetched, len(fetchers))}
        for node, own in fetched.items():
            names = "node 0", f"node {node}"
            if difference := describe_difference(fetched[0].digests, own.digests, *names):
                raise StartupError(f"the nodes have different models: {difference}")
        for node, outbox in zip(nodes, self._outboxes, strict=True):
            outbox.send(fetched[node])

        ready = await self._collect(Ready, len(nodes))
        self._watchdog.starting = False
        return ready

    def send(self, group: int, message: ToLeader) -> None:
        if not self._closed:
            self._outboxes[self._config.topology.members(group)[0]].send(message)

    async def get_status(self, flush_cache: bool = False) -> list[Status]:
        """Ask every leader for its status, which it gives between two steps."""
        return await self._ask(self._leaders, GetStatus(flush_cache), Status)

    async def hold(self, retracts: bool = False) -> list[Status]:
        """Return once no rank runs a step. None starts until `go_on`."""
        return await self._ask(self._leaders, Hold(retracts), Status)

    def go_on(self) -> None:
        for group in range(len(self._leaders)):
            self.send(group, GoOn())

    async def change(self, command: Command) -> list[Changed]:
        """Have every rank run `command`. The leaders must be held."""
        return await self._ask(self._leaders, Change(command), Changed, range(len(self.locations)))

    async def recent_statuses(self) -> list[Status]:
        """Statuses for a metrics scrape. For a leader in a long step, its last one is used."""
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.gather(self.get_status(), return_exceptions=True)
        await asyncio.wait([self._refreshing], timeout=SCRAPE_SECONDS)
        return [self._statuses[group] for group in sorted(self._statuses)]

    async def profile(self, message: Profile) -> list[Profiled]:
        return await self._ask(range(len(self.locations)), message, Profiled)

    def close(self, cause: str | None) -> None:
        if self._closed:
            return
        self._closed = True
        for end in (self._inbox, *self._outboxes):
            if end is not None:
                end.close()
        self._launcher.stop(cause)
        for answer in (answer for queue in self._answers.values() for answer in queue):
            if not answer.done():
                answer.set_exception(RequestError("the server has stopped", status=503))

    @property
    def _leaders(self) -> range:
        return range(0, len(self.locations), self._config.topology.attn_tp_size)

    def _connect(self, secret: str | None) -> None:
        try:
            for peer in self.peers:
                self._outboxes.append(Outbox(secret, peer.inbox))
        except zmq.ZMQError as error:
            raise StartupError(
                f"cannot open sockets to {len(self.peers)} ranks: {error}; raise `ulimit -n`"
            ) from error

    async def _ask(
        self, ranks: range, question: ToRank, kind: type[Answer], answering: range | None = None
    ) -> list[Answer]:
        if self._closed:
            raise RequestError("the server has stopped", status=503)
        answers = {rank: asyncio.Future[Answer]() for rank in answering or ranks}
        for rank, answer in answers.items():
            self._answers[rank, kind].append(answer)
        for rank in ranks:
            self._outboxes[rank].send(question)
        return await asyncio.gather(*answers.values())

    def _answer(self, rank: int, message: Status | Profiled | Changed) -> None:
        if not (answer := self._answers[rank, type(message)].popleft()).cancelled():
            answer.set_result(message)

    async def _collect(self, kind: type[Report], count: int) -> list[Report]:
        reports: list[Report] = [await self._reports[kind].get() for _ in range(count)]
        return sorted(reports, key=lambda report: report.rank)

    def _tick(self) -> None:
        if not self._closed:
            asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)
            self._watchdog.tick([outbox.outage for outbox in self._outboxes])
            if verdict := self._watchdog.verdict():
                self._on_failure(verdict)

    def _on_lost_message(self, error: Exception) -> None:
        """A request or a caller may be waiting for that message, and must not wait for ever."""
        logger.error("A message from a rank was lost", exc_info=error)
        self._on_failure(f"a message from a rank was lost to {type(error).__name__}: {error}")

    def _handle(self, message: ToFrontEnd) -> None:
        if isinstance(message, Output):
            self.on_output(message)
        elif isinstance(message, Heartbeat):
            self._watchdog.hear(message)
        elif isinstance(message, Status):
            self._statuses[message.group] = message
            self._answer(self._config.topology.members(message.group)[0], message)
        elif isinstance(message, Profiled | Changed):
            self._answer(message.rank, message)
        elif isinstance(message, Failed):
            self._on_failure(message.cause)
        else:
            self._reports[type(message)].put_nowait(message)
