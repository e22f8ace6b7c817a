"""One-way typed channels between processes. Messages are msgspec structs; nothing is pickled.

Each sender's messages arrive once and in order. Over TCP that holds across cut connections, and a
link that stays down is reported as an `Outage`.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import msgspec
import zmq

from distributed.ipc_link import IpcReceiver, IpcSender
from distributed.network import Contact, Network
from distributed.tcp_link import TICK_SECONDS, Outage, TcpReceiver, TcpSender, longest_outage

Message = TypeVar("Message")
# A listening inbox gives the event loop a turn after handling messages for this long.
TURN_SECONDS = 0.002
# A watched peer is lost if it cannot be reached again this soon after a cut.
RECONNECT_SECONDS = 2.0


def _is_ipc(address: str) -> bool:
    return address.startswith("ipc://")


def _reraise(error: Exception) -> None:
    raise error


class Inbox(Generic[Message]):
    """The receiving end, for any number of senders."""

    def __init__(self, network: Network, message_type: Any, port: int = 0) -> None:
        address = network.new_address(port)
        self._receiver = (
            IpcReceiver(address) if _is_ipc(address) else TcpReceiver(address, network.secret)
        )
        self.socket = self._receiver.socket
        self.address = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(message_type)
        self._stop_listening: Callable[[], object] = lambda: None

    def receive(self) -> Message:
        return self._decoder.decode(self._receiver.receive())

    def has_message(self) -> bool:
        return self._receiver.has_message()

    def drain(self) -> Iterator[Message]:
        """Every message that has arrived, without blocking."""
        while self.has_message():
            yield self.receive()

    def listen(
        self, handle: Callable[[Message], None], on_error: Callable[[Exception], None] = _reraise
    ) -> None:
        """Hand each message to `handle` on the running event loop, until `close`.

        A message that cannot be decoded or handled is lost, and `on_error` is told why.
        """
        loop = asyncio.get_running_loop()
        descriptor = self.socket.fileno()
        next_turn: asyncio.Handle | None = None

        def take_turn() -> None:
            nonlocal next_turn
            # The descriptor signals only new arrivals, so a backlog needs a turn booked for it.
            # Booking it first also keeps the inbox going if `on_error` raises.
            next_turn = loop.call_soon(take_turn)
            deadline = time.monotonic() + TURN_SECONDS
            while self.has_message():
                try:
                    handle(self.receive())
                except Exception as error:
                    on_error(error)
                if time.monotonic() > deadline:
                    return
            next_turn.cancel()
            next_turn = None

        def on_readable() -> None:
            if next_turn is None:
                take_turn()

        loop.add_reader(descriptor, on_readable)
        next_turn = loop.call_soon(take_turn)
        self._stop_listening = lambda: loop.remove_reader(descriptor)

    def close(self) -> None:
        if not self.socket.closed:
            self._stop_listening()
            self._receiver.close()


class Outbox(Generic[Message]):
    """The sending end, to any number of inboxes. It never blocks, even before they exist."""

    def __init__(self, secret: str | None, *addresses: str) -> None:
        self._encoder = msgspec.msgpack.Encoder()
        self._senders = [
            IpcSender(address) if _is_ipc(address) else TcpSender(address, secret)
            for address in addresses
        ]

    @property
    def outage(self) -> Outage | None:
        return longest_outage([one for one in self._senders if isinstance(one, TcpSender)])

    def send(self, message: Message) -> None:
        if self._senders:
            payload = self._encoder.encode(message)
            for sender in self._senders:
                sender.send(payload)

    def close(self) -> None:
        for sender in self._senders:
            sender.close()


class WatchedOutbox(Generic[Message]):
    """An outbox to one TCP inbox. It tells the running loop if that peer refuses it or is lost."""

    def __init__(
        self, contact: Contact, on_refused: Callable[[], None], on_lost: Callable[[], None]
    ) -> None:
        self._sender = TcpSender(contact.address, contact.secret)
        self._on_refused = on_refused
        self._on_lost = on_lost
        self._watch()

    @property
    def accepted(self) -> bool:
        return self._sender.was_accepted

    def send(self, message: Message) -> None:
        self._sender.send(msgspec.msgpack.encode(message))

    def close(self, deadline: float = 0) -> None:
        """Wait until all that was sent is acknowledged, or `time.monotonic()` passes `deadline`."""
        self._next_check.cancel()
        while self._sender.has_unacked and not self._is_gone() and time.monotonic() < deadline:
            time.sleep(TICK_SECONDS / 4)
        self._sender.close()

    def _is_gone(self) -> bool:
        outage = self._sender.outage
        return bool(outage and outage.fault) or self._sender.seconds_since_cut > RECONNECT_SECONDS

    def _watch(self) -> None:
        if not self._is_gone():
            self._next_check = asyncio.get_running_loop().call_later(TICK_SECONDS, self._watch)
        elif self.accepted:
            self._on_lost()
        else:
            self._on_refused()


def wait_a_while(seconds: float, *inboxes: Inbox[Any]) -> None:
    """As `wait_for_any`, but for at most `seconds`."""
    if not any(inbox.has_message() for inbox in inboxes):
        zmq.select([inbox.socket for inbox in inboxes], [], [], seconds)


def wait_for_any(*inboxes: Inbox[Any]) -> None:
    """Block until one of `inboxes` has a message."""
    while not any(inbox.has_message() for inbox in inboxes):
        zmq.select([inbox.socket for inbox in inboxes], [], [])
