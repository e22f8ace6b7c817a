"""One-way typed channels over ZeroMQ. Messages are msgspec structs; nothing is pickled."""

from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import msgspec
import zmq

Message = TypeVar("Message")


def _open_socket(kind: int) -> zmq.SyncSocket:
    socket: zmq.SyncSocket = zmq.Context.instance().socket(kind)
    socket.set_hwm(0)  # No limit: a full queue would block its sender.
    socket.setsockopt(zmq.RECONNECT_IVL, 10)
    return socket


class Inbox(Generic[Message]):
    """The receiving end. Messages from one sender arrive in order."""

    def __init__(self, address: str, message_type: Any) -> None:
        self.socket = _open_socket(zmq.PULL)
        self.socket.bind(address)
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(message_type)

    def receive(self) -> Message:
        return self._decoder.decode(self.socket.recv())

    def has_message(self) -> bool:
        return bool(int(self.socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN.value)

    def drain(self) -> Iterator[Message]:
        """Every message that has arrived, without blocking."""
        while self.has_message():
            yield self.receive()

    def fileno(self) -> int:
        """For an event loop. It is edge-triggered, so each wake-up must `drain`."""
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close(linger=0)


class Outbox(Generic[Message]):
    """The sending end, to any number of inboxes. It never blocks, even before they exist."""

    def __init__(self, *addresses: str) -> None:
        self._encoder = msgspec.msgpack.Encoder()
        self._sockets: list[zmq.SyncSocket] = []
        for address in addresses:
            socket = _open_socket(zmq.PUSH)
            socket.connect(address)
            self._sockets.append(socket)

    def send(self, message: Message) -> None:
        if self._sockets:
            payload = self._encoder.encode(message)
            for socket in self._sockets:
                socket.send(payload)

    def close(self) -> None:
        for socket in self._sockets:
            socket.close(linger=0)


def wait_for_any(*inboxes: Inbox[Any]) -> None:
    zmq.select([inbox.socket for inbox in inboxes], [], [])
