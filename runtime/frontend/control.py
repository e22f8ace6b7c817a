"""Pauses generation and changes the ranks, one operation at a time. docs/rl.md has the rules."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, Literal, ParamSpec

from msgspec.structs import replace

from model_executor.updates.commands import Command, Release, Settle, Update
from runtime.errors import RequestError
from runtime.frontend.dispatcher import Dispatcher

PauseMode = Literal["abort", "retract", "in_place"]
Arguments = ParamSpec("Arguments")
Operation = Callable[Concatenate["Control", Arguments], Coroutine[Any, Any, None]]


def _operation(method: Operation[Arguments]) -> Operation[Arguments]:
    """It runs alone and behind a closed gate, and to its end even if its caller leaves."""

    @wraps(method)
    async def run(self: "Control", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        async def alone() -> None:
            async with self._lock:
                self._gate.close()
                try:
                    await method(self, *args, **kwargs)
                finally:
                    await self._conclude()

        await asyncio.shield(alone())

    return run


class Control:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._link, self._gate = dispatcher.link, dispatcher.gate
        self._lock = asyncio.Lock()
        self._is_paused = False
        self._in_series = False  # Between `begin_series` and `end_series`.
        self._with_draft = True
        self._is_unsettled = False  # Some update has run since the last `Settle`.
        self._problem: str | None = None  # Why the ranks cannot generate, if they cannot.

    @_operation
    async def pause(self, mode: PauseMode) -> None:
        if mode == "abort":
            self._dispatcher.abort_started()
        await self._link.hold(retracts=mode == "retract")
        self._is_paused = True

    @_operation
    async def go_on(self) -> None:
        await self._settle(Settle("vanished" if self._in_series else "unknown"))
        self._is_paused = self._in_series = False

    @_operation
    async def begin_series(self, with_draft: bool) -> None:
        await self._finish_requests()
        await self._link.hold()
        self._in_series, self._with_draft = True, with_draft

    @_operation
    async def end_series(self) -> None:
        await self._settle(Settle("finished"))
        self._in_series = False

    @_operation
    async def update(
        self, command: Update, version: str | None, flushes: bool, aborts: bool
    ) -> None:
        if aborts:
            self._dispatcher.abort_started()
        await self._finish_requests()
        self._is_unsettled = True
        self._dispatcher.weight_updates += 1
        await self._change(replace(command, with_draft=self._with_draft or not self._in_series))
        if version is not None:
            self._dispatcher.weight_version = version
        if flushes:
            await self._dispatcher.forget_prefixes()

    @_operation
    async def set_version(self, version: str, aborts: bool) -> None:
        if aborts:
            self._dispatcher.abort_started()
        self._dispatcher.weight_version = version

    @_operation
    async def release(self, command: Release) -> None:
        statuses = await self._link.hold()
        running = sum(status.load.num_running_reqs for status in statuses)
        if count := running if self._gate.is_paused else len(self._dispatcher.live):
            raise RequestError(
                f"{count} requests are live; wait for them, or pause with the mode abort or retract"
            )
        await self._dispatcher.forget_prefixes()
        await self._change(command)

    @_operation
    async def change(self, command: Command) -> None:
        """For a command that running requests survive."""
        await self._change(command)

    async def _finish_requests(self) -> None:
        if not self._gate.is_paused:
            await self._dispatcher.finish_started()

    async def _change(self, command: Command) -> None:
        await self._link.hold()
        answers = await self._link.change(command)
        self._problem = next((one.problem for one in answers if one.problem), None)
        if failed := next((one for one in answers if one.error), None):
            raise RequestError(f"rank {failed.rank}: " * bool(failed.rank) + str(failed.error))

    async def _settle(self, command: Settle) -> None:
        if self._is_unsettled:
            self._is_unsettled = False
            await self._change(command)

    async def _conclude(self) -> None:
        """End an operation. Unless the server is paused, requests then go on or are refused."""
        gate = self._gate
        gate.is_paused = self._is_paused or self._in_series
        if gate.is_paused:
            gate.refusal = None
            return
        await self._settle(Settle("finished"))  # An update outside a pause stands alone.
        gate.refusal = self._problem and f"the server cannot generate: {self._problem}"
        if gate.refusal:
            error = RequestError(gate.refusal, status=503)
            self._dispatcher.abort(None, abort_all=True, error=error)
        # A leader may read these one at a time, so it must have every abort before it goes on.
        gate.open()
        self._link.go_on()
