"""`Engine`: the server as a Python object, without HTTP."""

import json
from collections.abc import AsyncGenerator, Generator
from os import PathLike
from typing import Any, Self

import msgspec

from distributed.errors import StartupError
from runtime.api.body import parse_json
from runtime.api.generate import answer_generate, prepare_generate
from runtime.errors import RequestError
from runtime.flags.foreign import log_ignored
from runtime.flags.parser import flags_from_keywords
from runtime.frontend.front_end import FrontEnd
from runtime.frontend.loop_thread import LoopThread
from runtime.logs import configure_logging


class Engine:
    """Starts the ranks and serves requests from any thread. Use it as a context manager.

    Keywords are the server's flags: `tp_size=2` is `--tp-size 2`. A start that fails raises
    `StartupError`, and a request that fails raises `RequestError`.
    """

    def __init__(self, model_path: str | PathLike[str], **flags: Any) -> None:
        parsed = flags_from_keywords({"model_path": model_path, **flags})
        if parsed.node_rank:
            raise StartupError("an engine is node 0; start the others with runtime.launch_server")
        configure_logging(parsed.log_level, "engine")
        log_ignored(parsed)

        async def create() -> FrontEnd:
            return FrontEnd(parsed)

        self._loop = LoopThread()
        self._front_end = self._loop.run(create())
        self._loop.at_stop(self._front_end.close)
        try:
            self._loop.run(self._front_end.start())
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
            json.dumps(sampling_params, allow_nan=False)  # msgspec would write NaN as null.
            # The fields go through JSON, so that they get exactly the checks that HTTP applies.
            raw = msgspec.json.encode({"text": text, "sampling_params": sampling_params, **fields})
        except (TypeError, ValueError) as error:
            raise RequestError(f"the request cannot be written as JSON: {error}") from error
        body = parse_json(raw)
        if body.get("stream") is not True:
            return self._loop.run(_answer(self._front_end, body))
        chunks = self._iterate(body)
        next(chunks)  # Submit the request now, so that a refusal is raised by this call.
        return chunks

    def server_info(self) -> dict[str, Any]:
        """What `/server_info` returns."""
        return self._loop.run(self._front_end.server_info())

    def flush_cache(self, timeout: float = 0) -> None:
        """Empty the prefix cache, waiting up to `timeout` seconds for live requests to end."""
        self._loop.run(self._front_end.require_ready().flush_cache(timeout))

    def abort_request(self, rid: str | None = None, abort_all: bool = False) -> None:
        async def abort() -> None:
            self._front_end.require_ready().abort(rid, abort_all)

        self._loop.run(abort())

    def shutdown(self) -> None:
        """End the ranks. Calls still in progress raise `RequestError`."""
        self._loop.stop()

    def _iterate(self, body: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
        """Yield `{}` once submitted, then the chunks. Closing or dropping this aborts the job."""
        front_end = self._front_end

        async def stream() -> AsyncGenerator[dict[str, Any], None]:
            with front_end.accept_call():
                call = await prepare_generate(front_end, body)
                with front_end.require_ready().submit(call.requests) as job:
                    yield {}
                    async for chunk in call.chunks(job):
                        yield chunk

        chunks = stream()

        async def advance() -> dict[str, Any] | None:
            return await anext(chunks, None)

        while (chunk := self._loop.run(advance())) is not None:
            yield chunk


async def _answer(front_end: FrontEnd, body: dict[str, Any]) -> Any:
    with front_end.accept_call():
        return await answer_generate(front_end, body)
