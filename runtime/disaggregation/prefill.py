"""The prefill server's side: compute each prompt, and hold its pages until they have been sent."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from distributed.errors import StartupError
from runtime.disaggregation.half import Half
from runtime.disaggregation.protocol import (
    HEARTBEAT_SECONDS,
    LONGEST_MESSAGE,
    AnyMessage,
    Fetch,
    Greeting,
    Meeting,
    Offer,
    Release,
    Written,
    facts_of,
)
from runtime.errors import RequestError
from runtime.frontend.front_end import FrontEnd
from runtime.frontend.generation import Generation, Job
from runtime.frontend.request import GenerationRequest
from runtime.logs import http_server_logger
from runtime.messages import Abort, Submit
from scheduler.requests import Progress, Source

# The writes in flight, each with its room. They may outlive their calls.
Writes = dict[asyncio.Future[str | None], int]


class PrefillHalf(Half):
    """A prompt's first choice stays live until its pages are released, and only then has its token.

    So a drain, a flush and an abort all treat held pages as they treat any running request.
    """

    own, peer = "prefill", "decode"

    def __init__(self, front_end: FrontEnd, room: int, writes: Writes) -> None:
        super().__init__(front_end)
        self._room, self._writes = room, writes
        self.has_call = self.has_peer = self.call_has_ended = False
        self._held: dict[int, Generation] = {}  # By prompt, until it is released.
        self._prompts: dict[Generation, int] = {}
        self._tokens: dict[Generation, Progress] = {}
        self._pages: dict[Generation, list[int]] = {}  # Once every rank has computed them.

    def own_part(self, requests: Sequence[GenerationRequest]) -> list[GenerationRequest]:
        return [
            replace(one, max_tokens=int(one.max_tokens != 0), min_tokens=min(one.min_tokens, 1))
            for one in requests
        ]

    async def before_stream(self, job: Job) -> None:
        await job.wait()

    def start(self, job: Job, by_group: Mapping[int, Submit]) -> None:
        self.job, first_ids = job, set()
        for message in by_group.values():
            for index, (spec, choices) in enumerate(message.requests):
                message.requests[index] = msgspec.structs.replace(spec, lends=True), choices
                first_ids.add(spec.id)
        self._held = dict(enumerate(one for one in job.generations if one.id in first_ids))
        self._prompts = {generation: prompt for prompt, generation in self._held.items()}
        self.send(Greeting(facts_of(self.front_end, [one.request for one in self._prompts])))
        self.front_end.require_ready().gate.submit(job, by_group)

    def lend(self, generation: Generation, progress: Progress) -> None:
        self._tokens[generation] = progress
        self._offer(generation)

    def pages_ready(self, generation: Generation, pages: list[int]) -> None:
        self._pages[generation] = pages
        self._offer(generation)

    def handle(self, message: AnyMessage) -> None:
        if any(generation.finish for generation in self._held.values()):
            self.give_up()  # An abort has freed some pages.
        elif isinstance(message, Fetch):
            self._write_pages(message)
        elif isinstance(message, Release):
            progress = self._tokens.pop(self._held[message.prompt])
            generation, dispatcher = self._held.pop(message.prompt), self.front_end.require_ready()
            if not self._held:
                self.settle()
            dispatcher.link.send(generation.route.group, Abort([generation.id]))
            dispatcher.add_token(generation, progress, time.monotonic())

    def _offer(self, generation: Generation) -> None:
        if generation in self._pages and (progress := self._tokens.get(generation)):
            counts = len(self._pages[generation]), progress.cached_tokens, progress.host_tokens
            self.send(Offer(self._prompts[generation], Source(*counts)))

    def _write_pages(self, fetch: Fetch) -> None:
        generation = self._held[fetch.prompt]
        pages = self._pages[generation][-len(fetch.pages) :]
        transfers = self.front_end.require_ready().transfers
        write = transfers.push(generation.route.group, pages, fetch.page_maps, fetch.pages)
        self._writes[write] = self._room
        write.add_done_callback(partial(self._end_write, generation))

    def _end_write(self, generation: Generation, write: asyncio.Future[str | None]) -> None:
        del self._writes[write]
        if error := write.result():
            self.fail(
                RequestError(f"writing the decode server's pages failed: {error}", status=502)
            )
        elif generation.finish:  # An abort freed its pages, perhaps in mid-write.
            self.give_up()
        else:
            self.send(Written(self._prompts[generation]))


class PrefillSide:
    """Keeps a room for each call from when either half arrives until both have."""

    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end = front_end
        self._rooms: dict[int, PrefillHalf] = {}
        self._writes: Writes = {}
        self._timers: dict[int, asyncio.TimerHandle] = {}

    async def run(self, _: web.Application) -> AsyncIterator[None]:
        """Listen on the bootstrap port."""
        flags, app = self._front_end.flags, web.Application()
        app.add_routes([web.get(r"/rooms/{room:\d{1,20}}", self._meet)])
        app.add_routes([web.delete(r"/rooms/{room:\d{1,20}}", self._stop_writes)])
        runner = web.AppRunner(
            app, logger=http_server_logger(), access_log=None, shutdown_timeout=1
        )
        await runner.setup()
        port = flags.disaggregation_bootstrap_port
        try:
            await web.TCPSite(runner, flags.host, port, backlog=4096).start()
        except (OSError, UnicodeError) as error:
            raise StartupError(
                f"cannot listen on {flags.host}:{port}, the bootstrap port: {error}"
            ) from error
        flags.disaggregation_bootstrap_port = runner.addresses[0][1]
        yield
        await runner.cleanup()

    @contextmanager
    def half(self, fields: dict[str, Any], is_native: bool) -> Iterator[Half]:
        room = Meeting.take_from(fields).room
        if (half := self._enter(room)).has_call:
            raise RequestError("this room is in use", "bootstrap_room")
        half.has_call = True
        try:
            with half.serving():
                yield half
        finally:
            half.call_has_ended = True
            if half.has_peer:
                self._close(room, half)

    async def _meet(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(heartbeat=HEARTBEAT_SECONDS, max_msg_size=LONGEST_MESSAGE)
        await socket.prepare(request)
        room = int(request.match_info["room"])
        if (half := self._enter(room)).has_peer:
            half = PrefillHalf(self._front_end, room, self._writes)
            half.fail(RequestError("this room is in use", "bootstrap_room"))
        half.has_peer = True
        if half.call_has_ended:
            self._close(room, half)
        await half.talk(socket)
        return socket

    async def _stop_writes(self, request: web.Request) -> web.Response:
        """Answers once no rank writes for a room, and none ever will."""
        room = int(request.match_info["room"])
        if half := self._rooms.get(room):
            half.fail(RequestError("the decode server has given the call up", status=502))
        if writes := [write for write, own in self._writes.items() if own == room]:
            await asyncio.wait(writes)
        return web.Response()

    def _enter(self, room: int) -> PrefillHalf:
        if room not in self._rooms:
            self._rooms[room] = PrefillHalf(self._front_end, room, self._writes)
            seconds = self._front_end.flags.disaggregation_timeout
            self._timers[room] = asyncio.get_running_loop().call_later(seconds, self._expire, room)
        return self._rooms[room]

    def _expire(self, room: int) -> None:
        half, seconds = self._rooms[room], self._front_end.flags.disaggregation_timeout
        if not (half.has_call and half.has_peer):
            missing = "decode" if half.has_call else "prefill"
            problem = f"the call's {missing} half did not come within {seconds:g} s"
            half.fail(RequestError(problem, status=504))
            self._close(room, half)

    def _close(self, room: int, half: PrefillHalf) -> None:
        if self._rooms.get(room) is half:
            del self._rooms[room]
            self._timers.pop(room).cancel()
