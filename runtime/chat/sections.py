"""Splits a reply into its thinking and its answer."""

import re
from typing import Literal, NamedTuple

from runtime.chat.frames import Frames
from runtime.chat.reader import SPACES, Read, Scanner
from runtime.chat.reasoning import ReasoningFormat

Kind = Literal["thought", "answer", "call"]  # Only a framed reply has calls as parts of their own.
_NEWLINES = re.compile(r"\n*")


class Part(NamedTuple):
    """A stretch of the reply. The parts add up to all of it."""

    kind: Kind
    text: str
    is_markup: bool = False


class Opening(NamedTuple):
    """How much of the assistant's turn the prompt already holds."""

    reasoning: ReasoningFormat | None
    ending: str  # The marker of thinking with which the template's own text ends, if any.
    prefill: str  # The text after that, which the reply continues.

    @classmethod
    def of(cls, reasoning: ReasoningFormat | None, prompt: str, continued: str = "") -> "Opening":
        """`continued` is the text of the assistant's message that the reply extends."""
        before, prefill = prompt, continued
        # The template may have trimmed the message.
        if (text := continued.strip()) and prompt.rstrip().endswith(text):
            before = prompt.rstrip().removesuffix(text)
            prefill = prompt[len(before) :]
        if reasoning is None or prefill.lstrip().startswith(reasoning.start):
            return cls(reasoning, "", prefill)
        if reasoning.opened_by(before):
            return cls(reasoning, reasoning.start, prefill)
        if reasoning.frames:
            return cls(reasoning, "", prefill and reasoning.frames.answer + prefill)
        return cls(reasoning, reasoning.end if reasoning.closed_by(before) else "", prefill)

    @property
    def opened(self) -> bool:
        return self.reasoning is not None and self.ending == self.reasoning.start

    def split_prefill(self) -> tuple[str, str]:
        """All of the prefill that comes before the answer's text, and that text."""
        parts = Sections(self.reasoning, self.opened).feed(self.prefill, last=True)
        answer = "".join(p.text for p in parts if p.kind != "thought" and not p.is_markup)
        return self.prefill.removesuffix(answer), answer


class Sections(Scanner[Part]):
    def __init__(self, reasoning: ReasoningFormat | None, opened: bool = False) -> None:
        """`opened` says that the prompt has begun the thinking."""
        super().__init__()
        self._reasoning = reasoning
        self._opened = opened

    def _scan(self) -> Read[None]:
        if self._reasoning and self._reasoning.frames:
            yield from self._read_frames(self._reasoning.frames)
        elif self._reasoning:
            yield from self._read_block(self._reasoning)
        yield from self._reader.until((), lambda text: self._add("answer", text))

    def _read_block(self, reasoning: ReasoningFormat) -> Read[None]:
        reader = self._reader
        spaces = yield from reader.span(SPACES)
        # The model may repeat the start marker even if the prompt has opened the block.
        if (yield from reader.skip(reasoning.start)):
            self._mark("thought", spaces + reasoning.start)
            self._mark("thought", (yield from reader.span(_NEWLINES)))
        elif self._opened:
            indent = spaces.lstrip("\n")
            self._mark("thought", spaces.removesuffix(indent))
            self._add("thought", indent)
        else:
            self._add("answer", spaces)
            return
        yield from reader.until((reasoning.end,), lambda text: self._add("thought", text))
        if (yield from reader.skip(reasoning.end)):
            self._mark("thought", reasoning.end)
            self._mark("answer", (yield from reader.span(_NEWLINES)))

    def _read_frames(self, frames: Frames) -> Read[None]:
        if self._opened:
            yield from self._read_body(frames, "thought")
        while (yield from self._reader.peek()):
            yield from self._read_frame(frames)

    def _read_frame(self, frames: Frames) -> Read[None]:
        reader = self._reader
        if (yield from reader.skip(frames.start)):
            self._mark("answer", frames.start)
        reader.start_record()
        is_header = yield from frames.read_header(reader)
        header = reader.since(0)
        if is_header and frames.call_sign in header:
            yield from reader.span(SPACES)
            yield from reader.literal((frames.end,))  # Its strings may hold the markers.
            yield from reader.until((frames.end, frames.start))
            self._add("call", reader.end_record())
            yield from self._read_body(frames, "answer")
            return
        reader.end_record()
        kind: Kind = "thought" if is_header and header.endswith(frames.thought) else "answer"
        self._add(kind, header, is_markup=is_header)
        yield from self._read_body(frames, kind)

    def _read_body(self, frames: Frames, kind: Kind) -> Read[None]:
        yield from self._reader.until(
            (frames.end, frames.start), lambda text: self._add(kind, text)
        )
        if (yield from self._reader.skip(frames.end)):
            self._mark(kind, frames.end)

    def _mark(self, kind: Kind, text: str) -> None:
        self._add(kind, text, is_markup=True)

    def _add(self, kind: Kind, text: str, is_markup: bool = False) -> None:
        if text:
            self._found.append(Part(kind, text, is_markup))
