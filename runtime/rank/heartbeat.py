"""A rank's heartbeat. It has a thread of its own, so it can say where a stuck rank is."""

import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

from distributed.network import Contact
from distributed.tcp_link import longest_outage
from distributed.transport import Outbox
from launch.packages import SERVER_PACKAGES
from runtime.messages import Heartbeat

BEAT_SECONDS = 0.5


class HeartbeatThread:
    """Reports the progress of the thread that creates it to the front end, twice a second."""

    def __init__(self, rank: int, front_end: Contact) -> None:
        self.step = 0
        self._busy_since: float | None = None
        arguments = (rank, front_end, threading.get_ident())
        threading.Thread(target=self._beat, args=arguments, daemon=True).start()

    def mark_idle(self) -> None:
        self._busy_since = None

    def mark_busy(self) -> None:
        self._busy_since = time.monotonic()

    @contextmanager
    def _marked(self, busy_since: float | None) -> Iterator[None]:
        was_idle, self._busy_since = self._busy_since is None, busy_since
        try:
            yield
        finally:
            self._busy_since = None if was_idle else time.monotonic()

    def busy(self, extra_seconds: float = 0) -> AbstractContextManager[None]:
        """Put a block under the watchdog, and then return to the state before it."""
        return self._marked(time.monotonic() + extra_seconds)

    def idle(self) -> AbstractContextManager[None]:
        """Take a block from under the watchdog, which still notices if the process freezes."""
        return self._marked(None)

    def begin_step(self) -> None:
        self.step += 1
        self.mark_busy()

    def _beat(self, rank: int, front_end: Contact, watched: int) -> None:
        outbox = Outbox[Heartbeat](front_end.secret, front_end.address)
        while True:
            since = self._busy_since
            busy = 0.0 if since is None else max(time.monotonic() - since, 0.0)
            where = ""
            if busy > BEAT_SECONDS:
                where = own_innermost(traceback.walk_stack(sys._current_frames()[watched]))
            waits = is_among_peers(where)
            outbox.send(Heartbeat(rank, self.step, busy, where, waits, longest_outage()))
            time.sleep(BEAT_SECONDS)


def own_innermost(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first of `frames` that is in this project's code, as `module.function`."""
    for frame, _ in frames:
        if (module := frame.f_globals.get("__name__", "")).partition(".")[0] in SERVER_PACKAGES:
            return f"{module}.{frame.f_code.co_qualname}"
    return ""


def is_among_peers(where: str) -> bool:
    """Whether `where` is code that waits for other ranks, so a fault there is probably a peer's."""
    return where.startswith("distributed.")
