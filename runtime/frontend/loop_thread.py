"""An event loop that other threads can call."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import uvloop

from runtime.errors import RequestError

Result = TypeVar("Result")


class LoopThread:
    """An event loop in a thread of its own. It ends on `stop`, or when this object is dropped."""

    def __init__(self) -> None:
        self._loop = loop = uvloop.new_event_loop()
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._clean_ups: list[Callable[[], None]] = []
        self._request_stop = weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)
        self._request_stop.atexit = False
        self._thread = threading.Thread(target=_run_loop, args=(loop, self._clean_ups), daemon=True)
        self._thread.start()

    def at_stop(self, clean_up: Callable[[], None]) -> None:
        """Run `clean_up` on the loop when it stops. It must make all of the loop's tasks end."""
        self._clean_ups.append(clean_up)

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        outcome = self._submit(work)
        try:
            return outcome.result()
        finally:
            outcome.cancel()  # If Ctrl-C interrupted the wait, cancel the coroutine too.

    async def async_run(self, work: Coroutine[Any, Any, Result]) -> Result:
        """`run` for a caller on another event loop. Cancelling this cancels `work`."""
        return await asyncio.wrap_future(self._submit(work))

    def _submit(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        if os.getpid() != self._pid:
            work.close()
            raise RequestError("an engine cannot be used from a forked process", status=503)
        with self._lock:
            if not self._request_stop.alive:
                work.close()
                raise RequestError("the engine has been shut down", status=503)
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def stop(self) -> None:
        with self._lock:
            self._request_stop()
        self._thread.join()


def _run_loop(loop: asyncio.AbstractEventLoop, clean_ups: list[Callable[[], None]]) -> None:
    async def finish() -> None:
        for clean_up in clean_ups:
            clean_up()
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(tasks)
        await loop.shutdown_asyncgens()

    loop.run_forever()
    loop.run_until_complete(finish())
    loop.close()
