"""The front end's side of the ranks: their start, their sockets, and their failure."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec.structs import replace

from distributed.errors import StartupError
from distributed.network import Contact
from distributed.transport import Inbox, Outbox
from launch.launcher import Launcher, Seat
from launch.terms import describe_difference
from model_executor.config import ExecutorConfig
from runtime.errors import RequestError
from runtime.messages import (
    Failed,
    Fetched,
    Heartbeat,
    Hello,
    Inquire,
    NewTokens,
    RankOptions,
    Ready,
    Setup,
    Status,
    ToFrontEnd,
    ToLeader,
    ToRank,
)
from runtime.watchdog import TICK_SECONDS, Watchdog
from scheduler.requests import Progress

Report = TypeVar("Report", Hello, Fetched, Ready)


class RankLink:
    """A failure goes to the launcher's `on_failure`, whose owner must then call `close`."""

    def __init__(
        self,
        config: ExecutorConfig,
        launcher: Launcher,
        watchdog: Watchdog,
        on_progress: Callable[[list[Progress]], None],
    ) -> None:
        self.seats: list[Seat] = []
        self.peers: list[Hello] = []
        self._config = config
        self._launcher = launcher
        self._watchdog = watchdog
        self._on_progress = on_progress
        self._closed = False
        self._inbox: Inbox[ToFrontEnd] | None = None
        self._outboxes: list[Outbox[ToRank]] = []
        self._reports: dict[type, asyncio.Queue[Any]] = {
            kind: asyncio.Queue() for kind in (Hello, Fetched, Ready)
        }
        groups = range(config.topology.group_count)
        self._inquiries: list[deque[asyncio.Future[Status]]] = [deque() for _ in groups]

    async def start(self, options: RankOptions) -> list[Ready]:
        """Waits for ever if the ranks fail, so the caller also watches for that."""
        network, self.seats = await self._launcher.place()
        nodes = [seat.node for seat in self.seats]
        self._inbox = Inbox(network, ToFrontEnd)
        self._inbox.listen(self._handle)
        self._launcher.start("runtime.rank:main", Contact(self._inbox.address, network.secret))
        self._tick()

        self.peers = await self._collect(Hello, len(nodes))
        self._outboxes = [Outbox(network.secret, peer.inbox) for peer in self.peers]
        config = replace(self._config, gpu_ids=tuple(seat.gpu_id for seat in self.seats))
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

    async def inquire(self, flush_cache: bool = False) -> list[Status]:
        answers = [asyncio.Future[Status]() for _ in self._inquiries]
        for group, answer in enumerate(answers):
            self._inquiries[group].append(answer)
            self.send(group, Inquire(flush_cache))
        return await asyncio.gather(*answers)

    def close(self, cause: str | None) -> None:
        if self._closed:
            return
        self._closed = True
        for end in (self._inbox, *self._outboxes):
            if end is not None:
                end.close()
        self._launcher.stop(cause)
        for answer in (answer for queue in self._inquiries for answer in queue):
            if not answer.done():
                answer.set_exception(RequestError("the server has stopped", status=503))

    async def _collect(self, kind: type[Report], count: int) -> list[Report]:
        reports: list[Report] = [await self._reports[kind].get() for _ in range(count)]
        return sorted(reports, key=lambda report: report.rank)

    def _tick(self) -> None:
        if not self._closed:
            asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)
            self._watchdog.tick()
            if verdict := self._watchdog.verdict():
                self._launcher.on_failure(verdict)

    def _handle(self, message: ToFrontEnd) -> None:
        if isinstance(message, NewTokens):
            self._on_progress(message.progress)
        elif isinstance(message, Heartbeat):
            self._watchdog.hear(message)
        elif isinstance(message, Status):
            if not (answer := self._inquiries[message.group].popleft()).cancelled():
                answer.set_result(message)
        elif isinstance(message, Failed):
            self._launcher.on_failure(message.cause)
        else:
            self._reports[type(message)].put_nowait(message)
