"""The front end's side of the ranks: their processes, their sockets, and their failure."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from distributed.transport import Inbox, Outbox
from launch.local import LocalRanks, private_folder
from runtime.errors import RequestError
from runtime.messages import (
    Addresses,
    Failed,
    Fetched,
    Inquire,
    NewTokens,
    Ready,
    Setup,
    Status,
    ToFrontEnd,
    ToLeader,
)
from scheduler.requests import Progress

Result = TypeVar("Result")


class RankLink:
    """`on_failure` is called once, with the first cause, and the ranks are then of no more use."""

    def __init__(
        self,
        setup: Setup,
        on_progress: Callable[[list[Progress]], None],
        on_failure: Callable[[str], None],
    ) -> None:
        self._loop = loop = asyncio.get_running_loop()
        self._on_progress = on_progress
        self._on_failure = on_failure
        self._closed = False

        def on_exit(rank: int, cause: str) -> None:
            loop.call_soon_threadsafe(self._fail, f"rank {rank} {cause}")

        topology = setup.config.topology
        ranks = range(topology.tp_size)
        addresses = Addresses(private_folder())
        self._inbox = Inbox[ToFrontEnd](addresses.front_end, ToFrontEnd)
        self._everyone = Outbox[Setup | Fetched](*map(addresses.setup, ranks))
        self._leaders = [
            Outbox[ToLeader](addresses.work(leader)) for leader in ranks[:: topology.attn_tp_size]
        ]
        self._ready: list[asyncio.Future[Ready]] = [loop.create_future() for _ in ranks]
        self._inquiries: list[deque[asyncio.Future[Status]]] = [deque() for _ in self._leaders]
        self._processes = LocalRanks("runtime.rank:main", addresses.folder, len(ranks), on_exit)
        self._everyone.send(setup)
        loop.add_reader(self._inbox.fileno(), self._receive)
        self._receive()

    def announce(self, checkpoints: list[str | None]) -> None:
        if not self._closed:
            self._everyone.send(Fetched(checkpoints))

    async def ready(self) -> list[Ready]:
        """Waits for ever if the ranks fail, so the caller also watches for that."""
        return [await ready for ready in self._ready]

    def send(self, group: int, message: ToLeader) -> None:
        if not self._closed:
            self._leaders[group].send(message)

    async def inquire(self, flush_cache: bool = False) -> list[Status]:
        answers: list[asyncio.Future[Status]] = [self._loop.create_future() for _ in self._leaders]
        for group, answer in enumerate(answers):
            self._inquiries[group].append(answer)
            self.send(group, Inquire(flush_cache))
        return await asyncio.gather(*answers)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._loop.remove_reader(self._inbox.fileno())
        self._inbox.close()
        self._everyone.close()
        for leader in self._leaders:
            leader.close()
        self._processes.stop()
        for answer in (answer for queue in self._inquiries for answer in queue):
            if not answer.done():
                answer.set_exception(RequestError("the server has stopped", status=503))

    def _receive(self) -> None:
        for message in self._inbox.drain():
            if isinstance(message, NewTokens):
                self._on_progress(message.progress)
            elif isinstance(message, Status):
                _settle(self._inquiries[message.group].popleft(), message)
            elif isinstance(message, Failed):
                self._fail(message.cause)
                return
            else:
                _settle(self._ready[message.rank], message)

    def _fail(self, cause: str) -> None:
        if not self._closed:
            self._on_failure(cause)
            self.close()


def _settle(future: asyncio.Future[Result], result: Result) -> None:
    if not future.cancelled():
        future.set_result(result)
