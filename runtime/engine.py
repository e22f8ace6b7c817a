"""`Engine`: the server as a Python object, without HTTP."""

from collections.abc import AsyncGenerator, Generator
from os import PathLike
from typing import Any, Self

from distributed.errors import StartupError
from runtime.api import profiling
from runtime.api.python_calls import SUBMITTED, as_body, generate_body, run_generate
from runtime.engine_training import TrainingMethods
from runtime.flags.foreign import log_ignored
from runtime.flags.parser import flags_from_keywords
from runtime.frontend.front_end import FrontEnd
from runtime.frontend.loop_thread import LoopThread
from runtime.logs import configure_logging

Texts = str | list[str] | None
SamplingParams = dict[str, Any] | list[dict[str, Any]] | None
UNLIMITED_QUEUE = 2**31 - 1


class Engine(TrainingMethods):
    """Starts the ranks and serves requests from any thread. Use it as a context manager.

    Keywords are the server's flags: `tp_size=2` is `--tp-size 2`. A start that fails raises
    `StartupError`, and a request that fails raises `RequestError`.
    """

    def __init__(self, model_path: str | PathLike[str], **flags: Any) -> None:
        parsed = flags_from_keywords(
            {"model_path": model_path, **flags}, max_queued_requests=UNLIMITED_QUEUE
        )
        if parsed.node_rank:
            raise StartupError("an engine is node 0; start the others with runtime.launch_server")
        if parsed.disaggregation_mode != "null":
            raise StartupError("--disaggregation-mode needs a server; use runtime.launch_server")
        if parsed.log_requests or parsed.enable_trace:
            raise StartupError("--log-requests and --enable-trace record HTTP calls only")
        configure_logging(parsed.log_level, "engine")
        log_ignored(parsed)

        async def create() -> FrontEnd:
            return FrontEnd(parsed, caps_calls=False)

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
        text: Texts = None,
        sampling_params: SamplingParams = None,
        input_ids: Any = None,
        *,
        prompt: Texts = None,
        progress: bool = False,
        **fields: Any,
    ) -> Any:
        """Takes `/generate`'s fields and returns its answer, or with `stream=True` its chunks.

        `prompt` is another name for `text`, and `progress` draws a bar on stderr.
        """
        body = generate_body(text, sampling_params, input_ids, prompt, fields)
        outputs = run_generate(self._front_end, body, progress)
        first = self._loop.run(_next(outputs))
        if first is not SUBMITTED:
            return first
        chunks = self._chunks(outputs)
        next(chunks)
        return chunks

    async def async_generate(
        self,
        text: Texts = None,
        sampling_params: SamplingParams = None,
        input_ids: Any = None,
        *,
        prompt: Texts = None,
        progress: bool = False,
        **fields: Any,
    ) -> Any:
        """`generate` for any event loop. With `stream=True`, the result is an async generator."""
        body = generate_body(text, sampling_params, input_ids, prompt, fields)
        outputs = run_generate(self._front_end, body, progress)
        first = await self._loop.async_run(_next(outputs))
        if first is not SUBMITTED:
            return first
        chunks = self._async_chunks(outputs)
        await anext(chunks)
        return chunks

    def server_info(self) -> dict[str, Any]:
        """What `/server_info` returns."""
        return self._loop.run(self._front_end.server_info())

    get_server_info = server_info

    def start_profile(self, **fields: Any) -> None:
        """Start torch's profiler on every rank. It takes `output_dir` and `num_steps`."""
        self._loop.run(profiling.start_profile(self._front_end, as_body(fields)))

    def stop_profile(self) -> dict[str, Any]:
        """End the profile. The result's `traces` lists the ranks' files."""
        return self._loop.run(profiling.stop_profile(self._front_end))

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

    # These two hold the only reference to `outputs`. Closing or dropping one drops that, and the
    # engine's loop then closes it, which aborts the call.

    def _chunks(self, outputs: AsyncGenerator[Any, None]) -> Generator[Any, None, None]:
        yield SUBMITTED  # `close` frees the arguments only of a generator that has started.
        while (chunk := self._loop.run(_next(outputs))) is not None:
            yield chunk

    async def _async_chunks(self, outputs: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        yield SUBMITTED
        while (chunk := await self._loop.async_run(_next(outputs))) is not None:
            yield chunk


async def _next(outputs: AsyncGenerator[Any, None]) -> Any:
    return await anext(outputs, None)
