"""Finds the tool calls in a text."""

import math
from typing import NamedTuple

from runtime.chat.calls.format import Schemas, ToolFormat
from runtime.chat.calls.json_calls import LISTED
from runtime.chat.reader import SPACES, Read, Scanner


class Piece(NamedTuple):
    """A stretch of the text. The pieces add up to all of it."""

    text: str
    call: tuple[str, str] | None = None  # The tool's name and arguments, if this is a call.
    is_markup: bool = False  # Whether it is the tags and white space that follow a call.


class CallScanner(Scanner[Piece]):
    def __init__(
        self,
        tool_format: ToolFormat,
        schemas: Schemas,
        *,
        most: float = math.inf,
        forced: bool = False,
        on_any_line: bool = False,
    ) -> None:
        """Calls beyond the first `most` are left as text.

        With `forced`, the calls may be a bare JSON list instead. With `on_any_line`, what opens a
        call at the text's start does so at any line's start.
        """
        super().__init__()
        self._most = most
        self._format = tool_format
        self._schemas = schemas
        self._forced = forced
        self._on_any_line = on_any_line

    def _scan(self) -> Read[None]:
        reader = self._reader
        self._text((yield from reader.span(SPACES)))
        if self._forced and (yield from reader.sees("[{")):
            self._format = LISTED
        form = self._format
        bare_openers = [
            text.replace("$name", name)
            for text in form.bare_openers
            for name in (self._schemas if "$name" in text else [""])
        ]
        openers = (*form.openers, *("\n" + text for text in bare_openers if self._on_any_line))
        opens = yield from reader.sees(*bare_openers)
        while opens or (yield from reader.until(openers, self._text)):
            if (yield from reader.skip("\n")):
                self._text("\n")
            reader.start_record()
            call = yield from form.read(reader, self._schemas)
            text = reader.end_record()
            if not (call and call[0] in self._schemas and self._most > 0):
                self._text(text)
                opens = False
                continue
            self._found.append(Piece(text, call))
            self._most -= 1
            reader.start_record()
            for trailer in form.trailers:
                yield from reader.skip_spaced(trailer)
            yield from reader.span(SPACES)
            self._found.append(Piece(reader.end_record(), is_markup=True))
            opens = yield from reader.sees(*bare_openers, *form.followers)

    def _text(self, text: str) -> None:
        if text:
            self._found.append(Piece(text))
