"""A chat reply as a list of blocks: reasoning, text and calls.

The Responses and Messages APIs both answer in this form. An unstreamed answer is built by the same
steps as a stream, so the two cannot differ.
"""

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterator
from itertools import groupby
from typing import Any

from runtime.api.chat import ChatCall
from runtime.chat.deltas import Call, Content, Delta, Reasoning
from runtime.chat.parser import ReplyParser
from runtime.errors import RequestError
from runtime.frontend.generation import Finish, Generation, Job

Event = dict[str, Any]
TextKind = type[Reasoning | Content]
# Agents and proxies give up on a silent stream, and a long call is held until it is whole.
KEEP_ALIVE_SECONDS = 10.0


class BlockCall:
    """A chat call of one choice. Subclasses write their API's events and its whole answer."""

    def __init__(self, chat: ChatCall, model_name: str) -> None:
        self.requests, self.stream = chat.requests, chat.stream
        self.header = {"id": chat.requests[0].rid, "model": model_name}
        self.id_stem = uuid.uuid4().hex[:24]
        self.blocks: list[dict[str, Any]] = []  # The blocks that have ended, in the API's form.
        self.parser = chat.new_parser() if chat.new_parser else ReplyParser(None, None)
        self._pieces_read = 0
        self._is_event_due = False
        self._kind: TextKind | None = None  # The kind of the open block.
        self._texts: list[str] = []

    def response(self, job: Job) -> dict[str, Any]:
        [generation] = job.generations
        for _ in self._advance(generation):
            pass
        assert generation.finish is not None
        return self.answer(job, generation.finish)

    async def chunks(self, job: Job) -> AsyncIterator[Event]:
        ticking = asyncio.ensure_future(self._tick(job))
        try:
            async for event in self.opening(job):
                yield event
            async for generation in job.changes():
                # The events are listed first, because the generation grows during each write.
                events = [*self._advance(generation)]
                if not events and self._is_event_due:
                    events = [self.keep_alive()]
                self._is_event_due = False
                for event in events:
                    yield event
        except RequestError as error:
            yield self.failure(job, error)
        finally:
            ticking.cancel()

    def answer(self, job: Job, finish: Finish) -> dict[str, Any]:
        raise NotImplementedError

    def opening(self, job: Job) -> AsyncIterator[Event]:
        raise NotImplementedError

    def start_text(self, kind: TextKind) -> Iterator[Event]:
        raise NotImplementedError

    def add_text(self, kind: TextKind, text: str) -> Iterator[Event]:
        raise NotImplementedError

    def end_text(self, kind: TextKind, text: str, is_cut: bool) -> Iterator[Event]:
        """End the open block, whose whole text is `text`, and add it to `blocks`."""
        raise NotImplementedError

    def add_call(self, call: Call) -> Iterator[Event]:
        """Start and end a call's block, and add it to `blocks`."""
        raise NotImplementedError

    def closing(self, job: Job, finish: Finish) -> Iterator[Event]:
        raise NotImplementedError

    def failure(self, job: Job, error: RequestError) -> Event:
        raise NotImplementedError

    def keep_alive(self) -> Event:
        """An event that says nothing new. A comment would not do, as Codex times only events."""
        raise NotImplementedError

    async def _tick(self, job: Job) -> None:
        """Wake the stream at intervals, even while its request waits in the queue."""
        [generation] = job.generations
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if generation.finish:
                return
            self._is_event_due = True
            job.mark_changed(generation)

    def _advance(self, generation: Generation) -> Iterator[Event]:
        """The events for the output that has not been read yet."""
        finish = generation.finish
        if finish and finish.kind == "abort":  # Neither API has a stop reason that says this.
            raise RequestError("the request was aborted")
        for _, run in groupby(self._parse(generation), type):
            yield from self._write([*run])
        if finish:
            yield from self._end_block(is_cut=finish.kind == "length")
            yield from self.closing(generation.job, finish)

    def _parse(self, generation: Generation) -> list[Delta]:
        deltas = self.parser.feed("".join(generation.pieces[self._pieces_read :]))
        self._pieces_read = len(generation.pieces)
        finish = generation.finish
        return deltas + (self.parser.finish(finish.cuts_short) if finish else [])

    def _write(self, run: list[Delta]) -> Iterator[Event]:
        """`run` holds adjacent deltas of one kind."""
        first = run[0]
        if isinstance(first, Call):
            yield from self._end_block()
            for call in run:
                assert isinstance(call, Call)
                yield from self.add_call(call)
        elif text := "".join(delta.text for delta in run if not isinstance(delta, Call)):
            if (kind := type(first)) is not self._kind:
                yield from self._end_block()
                self._kind = kind
                yield from self.start_text(kind)
            self._texts.append(text)
            yield from self.add_text(kind, text)

    def _end_block(self, is_cut: bool = False) -> Iterator[Event]:
        if self._kind is not None:
            yield from self.end_text(self._kind, "".join(self._texts), is_cut)
            self._kind, self._texts = None, []
