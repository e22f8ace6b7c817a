"""What the launchers of several nodes tell each other."""

import asyncio
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from launch.launcher import Seat

# For a node's own account of its end, which travels apart from the news that it is gone.
LAST_WORD_SECONDS = 0.5


@dataclass(frozen=True)
class Cluster:
    """As one node sees it. `host` and `port` are where node 0 waits for the others."""

    host: str
    port: int
    secret: str = field(repr=False)
    timeout: float
    seats: list[Seat]
    terms: Mapping[str, str]

    def ranks_on(self, node: int) -> list[int]:
        return [rank for rank, seat in enumerate(self.seats) if seat.node == node]

    async def resolve_host(self) -> str:
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        return str(min(found)[4][0])  # The same on every node, and IPv4 if there is one.


class Message(msgspec.Struct, tag=True):
    pass


class Join(Message):
    """This and `End` keep their fields, so that nodes of different versions can say so."""

    node: int
    address: str
    terms: dict[str, str]


class Start(Message):
    entry_point: str
    address: str
    secret: str


class Health(Message):
    problem: str | None


class Drain(Message):
    """A node was asked to stop, so node 0 should finish its requests first."""


class End(Message):
    """Either way. With no cause, the end was asked for."""

    cause: str | None


ToHead = Join | Drain | End
ToWorker = Start | Health | End
