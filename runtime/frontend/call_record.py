"""What happened to one HTTP call, and the thread that hands it to the log and to the tracer."""

import logging
import queue
import threading
import time
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

from runtime.errors import RequestError
from runtime.frontend.generation import Job

logger = logging.getLogger(__name__)
MAX_BACKLOG = 4096  # A record holds its call's tokens, so a blocked sink must not collect them all.
CLOSE_SECONDS = 5.0


@dataclass
class CallRecord:
    id: str
    method: str
    route: str  # The route's pattern, and never the path that the client wrote.
    trace_context: Mapping[str, str]  # The `traceparent` and `tracestate` headers.
    status: int = 0
    job: Job | None = None
    refusal: RequestError | None = None
    unix_time: float = field(default_factory=time.time)
    started: float = field(default_factory=time.monotonic)
    ended: float = 0.0

    @property
    def error(self) -> RequestError | None:
        """A stream may fail after its status of 200."""
        return self.refusal or (self.job.error if self.job else None)


# Each call is served by a task of its own, so the code that it runs finds its record here.
CURRENT_CALL: ContextVar[CallRecord | None] = ContextVar("call", default=None)


def note_job(job: Job) -> None:
    if record := CURRENT_CALL.get():
        record.job = job


def note_refusal(error: RequestError) -> None:
    if record := CURRENT_CALL.get():
        # A copy has no traceback, which would keep the request's body in memory.
        record.refusal = RequestError(error.problem, error.param, error.status)


class Sink(Protocol):
    def write(self, record: CallRecord) -> None: ...

    def close(self) -> None: ...


class Recorder:
    """Writes records off the event loop, so that a slow disk or a long prompt stalls no stream."""

    def __init__(self, sinks: Sequence[Sink]) -> None:
        self._sinks = sinks
        self._backlog: queue.SimpleQueue[CallRecord | None] = queue.SimpleQueue()
        self._dropped = 0
        self._thread = threading.Thread(target=self._run, name="recorder", daemon=True)
        self._thread.start()

    def add(self, record: CallRecord) -> None:
        if self._backlog.qsize() < MAX_BACKLOG:
            self._backlog.put(record)
            return
        self._dropped += 1
        if self._dropped.bit_count() == 1:  # Warn at each power of two.
            logger.warning("Request logs or traces fell behind, and %d were dropped", self._dropped)

    def close(self) -> None:
        """Wait for the backlog to be written, but not for ever."""
        self._backlog.put(None)
        self._thread.join(CLOSE_SECONDS)

    def _run(self) -> None:
        for record in iter(self._backlog.get, None):
            for sink in self._sinks:
                try:
                    sink.write(record)
                except Exception:
                    logger.exception("A request's log line or trace could not be written")
        for sink in self._sinks:
            sink.close()
