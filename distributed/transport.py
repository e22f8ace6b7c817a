"""One-way typed channels over ZeroMQ. Messages are msgspec structs; nothing is pickled.

With a secret, a channel is encrypted by CurveZMQ under a key pair that is derived from it. That
protocol opens with a message sealed to the listener's public key, and never sends that key. So a
peer without the secret fails the handshake, and none of its bytes reach a decoder.
"""

import asyncio
import hashlib
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Generic, TypeVar

import msgspec
import zmq
from zmq.utils import z85
from zmq.utils.monitor import parse_monitor_message

from distributed.network import Contact, Network

Message = TypeVar("Message")
# A watched peer is lost after this much silence. ZeroMQ's own thread answers, not Python.
PING_MS, LOST_AFTER_MS = 1000, 6000


@cache
def _key_pair(secret: str) -> tuple[bytes, bytes]:
    private = z85.encode(hashlib.sha256(secret.encode()).digest())
    return zmq.curve_public(private), private


def _open_socket(
    kind: int, secret: str | None, context: zmq.SyncContext | None = None
) -> zmq.SyncSocket:
    socket: zmq.SyncSocket = (context or zmq.Context.instance()).socket(kind)
    socket.set_hwm(0)  # No limit: a full queue would block its sender.
    if secret is not None:
        public, socket.curve_secretkey = _key_pair(secret)
        if kind == zmq.PULL:
            socket.curve_server = True
        else:
            socket.curve_publickey = socket.curve_serverkey = public
    return socket


def _has_message(socket: zmq.SyncSocket) -> bool:
    return not socket.closed and bool(int(socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN.value)


def _listen(socket: zmq.SyncSocket, take_one: Callable[[], None]) -> Callable[[], object]:
    """Call `take_one` on the running loop for each message. Returns what stops that."""

    def drain() -> None:  # The descriptor is edge-triggered.
        while _has_message(socket):
            take_one()

    loop, descriptor = asyncio.get_running_loop(), socket.fileno()
    loop.add_reader(descriptor, drain)
    loop.call_soon(drain)
    return lambda: loop.remove_reader(descriptor)


class Inbox(Generic[Message]):
    """The receiving end. Messages from one sender arrive in order."""

    def __init__(self, network: Network, message_type: Any, port: int = 0) -> None:
        self.socket = _open_socket(zmq.PULL, network.secret)
        self.socket.ipv6 = ":" in network.host
        self.socket.bind(network.new_address(port))
        self.address = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(message_type)
        self._stop_listening: Callable[[], object] = lambda: None

    def receive(self) -> Message:
        return self._decoder.decode(self.socket.recv())

    def has_message(self) -> bool:
        return _has_message(self.socket)

    def drain(self) -> Iterator[Message]:
        """Every message that has arrived, without blocking."""
        while self.has_message():
            yield self.receive()

    def listen(self, handle: Callable[[Message], None]) -> None:
        """Hand each message to `handle` on the running event loop, until `close`."""
        self._stop_listening = _listen(self.socket, lambda: handle(self.receive()))

    def close(self) -> None:
        self._stop_listening()
        self.socket.close(linger=0)


class Outbox(Generic[Message]):
    """The sending end, to any number of inboxes. It never blocks, even before they exist."""

    def __init__(self, secret: str | None, *addresses: str) -> None:
        self._encoder = msgspec.msgpack.Encoder()
        self._sockets = [_open_socket(zmq.PUSH, secret) for _ in addresses]
        for socket, address in zip(self._sockets, addresses, strict=True):
            socket.ipv6 = "[" in address
            socket.connect(address)

    def send(self, message: Message) -> None:
        if self._sockets:
            payload = self._encoder.encode(message)
            for socket in self._sockets:
                socket.send(payload)

    def close(self) -> None:
        for socket in self._sockets:
            socket.close(linger=0)


class WatchedOutbox(Generic[Message]):
    """An outbox to one inbox, which tells the running loop when that peer refuses it or is lost."""

    def __init__(
        self, contact: Contact, on_refused: Callable[[], None], on_lost: Callable[[], None]
    ) -> None:
        self._context = zmq.Context()  # Its own, since only a context can wait for delivery.
        self._socket = socket = _open_socket(zmq.PUSH, contact.secret, self._context)
        socket.ipv6 = "[" in contact.address
        socket.heartbeat_ivl, socket.heartbeat_timeout = PING_MS, LOST_AFTER_MS
        self._events = socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        )
        self.accepted = self._lost = False

        def take_event() -> None:
            event = parse_monitor_message(self._events.recv_multipart())["event"]
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self.accepted = True
            else:
                self._lost = True
                (on_lost if self.accepted else on_refused)()

        self._stop_listening = _listen(self._events, take_event)
        socket.connect(contact.address)

    def send(self, message: Message) -> None:
        """Dropped if the peer has refused this outbox, which then has no queue."""
        if not self._socket.closed and self._socket.poll(0, zmq.POLLOUT):
            self._socket.send(msgspec.msgpack.encode(message))

    def close(self) -> None:
        """It waits a moment for what was sent to be delivered, as this process may exit next."""
        if not self._socket.closed:
            self._stop_listening()
            self._socket.disable_monitor()
            self._events.close(linger=0)
            self._socket.close(linger=0 if self._lost else PING_MS)
            self._context.term()


def wait_for_any(*inboxes: Inbox[Any]) -> None:
    zmq.select([inbox.socket for inbox in inboxes], [], [])
