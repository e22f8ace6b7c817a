"""The server without HTTP."""

import asyncio
import threading
from argparse import Namespace
from collections.abc import AsyncIterator, Coroutine, Iterator
from os import PathLike
from typing import Any, Self, TypeVar

import msgspec
import uvloop

from runtime.api.fields import parse_json
from runtime.api.generate import GenerateCall, prepare_generate
from runtime.errors import RequestError
from runtime.flags import flags_from_keywords
from runtime.front_end import FrontEnd
from runtime.logs import configure_logging

Result = TypeVar("Result")


class Engine:
    """Starts the ranks and serves requests from any thread. Use it as a context manager.

    Keywords are the server's flags: `tp_size=2` is `--tp-size 2`. A start that fails raises
    `StartupError`, and a request that fails raises `RequestError`.
    """

    def __init__(self, model_path: str | PathLike[str], **flags: Any) -> None:
        parsed = flags_from_keywords({"model_path": model_path, **flags})
        configure_logging(parsed.log_level, "engine")
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="engine", daemon=True)
        self._thread.start()
        self._lock = threading.Lock()
        self._stopped = False
        self._front_end = self._run(_create_front_end(parsed))
        try:
            self._run(self._front_end.start())
        except BaseException:
            self.shutdown()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def generate(
        self,
        text: str | list[str] | None = None,
        sampling_params: dict[str, Any] | list[dict[str, Any]] | None = None,
        **fields: Any,
    ) -> Any:
        """Takes `/generate`'s fields and returns its answer, or with `stream=True` its chunks."""
        try:
            # Through JSON, so that both ways in have the very same checks.
            raw = msgspec.json.encode({"text": text, "sampling_params": sampling_params, **fields})
        except (TypeError, ValueError) as error:
            raise RequestError(f"the request cannot be written as JSON: {error}") from error
        body = parse_json(raw)
        if body.get("stream") is True:
            return self._iterate(self._run(prepare_generate(self._front_end, body)))
        return self._run(self._answer(body))

    def server_info(self) -> dict[str, Any]:
        """What `/server_info` returns."""
        return self._run(self._front_end.server_info())

    def flush_cache(self, timeout: float = 0) -> None:
        """Empty the prefix cache, waiting up to `timeout` seconds for live requests to end."""
        self._run(self._front_end.flush_cache(timeout))

    def abort_request(self, rid: str | None = None, abort_all: bool = False) -> None:
        async def abort() -> None:
            self._front_end.abort(rid, abort_all)

        self._run(abort())

    def shutdown(self) -> None:
        """End the ranks. Calls still in progress raise `RequestError`."""
        with self._lock:
            if self._stopped:
                return
            self._stopped = True
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _close(self) -> None:
        self._front_end.close()
        if calls := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(calls)
        await self._loop.shutdown_asyncgens()

    async def _answer(self, body: dict[str, Any]) -> Any:
        call = await prepare_generate(self._front_end, body)
        with self._front_end.submit(call.requests) as job:
            await job.wait()
            return call.response(job)

    def _iterate(self, call: GenerateCall) -> Iterator[dict[str, Any]]:
        """Dropping the iterator drops `chunks`, which the loop then closes, aborting the job."""

        async def stream() -> AsyncIterator[dict[str, Any] | None]:
            with self._front_end.submit(call.requests) as job:
                yield None
                async for chunk in call.chunks(job):
                    yield chunk

        chunks = stream()

        async def advance() -> dict[str, Any] | None:
            return await anext(chunks, None)

        self._run(advance())  # A refusal is raised here, not at the first chunk.
        return iter(lambda: self._run(advance()), None)

    def _run(self, work: Coroutine[Any, Any, Result]) -> Result:
        with self._lock:
            if self._stopped:
                work.close()
                raise RequestError("the engine has been shut down", status=503)
            outcome = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return outcome.result()
        finally:
            outcome.cancel()  # After Ctrl-C, this aborts the call's requests.


async def _create_front_end(flags: Namespace) -> FrontEnd:
    return FrontEnd(flags)
