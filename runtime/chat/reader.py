"""Reading text that is still arriving.

Each read is a generator that pauses until enough text has arrived to decide its result. So a parser
built from reads gives the same result however the text is chunked. Unless the parser rewinds, at
most one marker's length of text is ever scanned twice.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import Generic, TypeVar

Result = TypeVar("Result")
Read = Generator[None, None, Result]

SPACES = re.compile(r"\s*")
MAX_DEPTH = 128
_WITHIN_STRING = {quote: re.compile(rf"[^{quote}\\\n]*") for quote in "\"'"}
_BETWEEN_STRINGS = re.compile(r"[\s\w,:.+-]*")


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._ended = False
        self._record: list[str] | None = None

    def add(self, text: str, last: bool) -> None:
        self._text, self._position, self._ended = self._text[self._position :] + text, 0, last

    def start_record(self) -> None:
        self._record = []

    def end_record(self) -> str:
        """All that was read since `start_record`."""
        record, self._record = self._record, None
        return "".join(record or ())

    def mark(self) -> int:
        """The present place in the record, for `since` and `rewind`."""
        assert self._record is not None
        return len(self._record)

    def since(self, mark: int) -> str:
        assert self._record is not None
        return "".join(self._record[mark:])

    def rewind(self, mark: int) -> None:
        """Put back all that was read since `mark`."""
        assert self._record is not None
        text = self.since(mark)
        del self._record[mark:]
        if len(text) <= self._position:
            self._position -= len(text)
        else:
            self._text, self._position = text + self._text[self._position :], 0

    @property
    def previous(self) -> str:
        """The record's last character."""
        return self._record[-1][-1] if self._record else ""

    def peek(self) -> Read[str]:
        """The next character, or an empty string at the end."""
        while self._position == len(self._text) and not self._ended:
            yield
        return self._text[self._position : self._position + 1]

    def sees(self, *markers: str) -> Read[bool]:
        """Whether one of `markers` comes next."""
        while not self._text.startswith(markers, self._position):
            if self._ended or not any(self._may_grow_into(m, self._position) for m in markers):
                return False
            yield
        return True

    def skip(self, marker: str) -> Read[bool]:
        """Consume `marker` if it comes next, and return whether it did."""
        if found := (yield from self.sees(marker)):
            self._take(self._position + len(marker))
        return found

    def skip_spaced(self, marker: str) -> Read[bool]:
        """Consume any white space, and then `marker` if it comes next."""
        yield from self.span(SPACES)
        return (yield from self.skip(marker))

    def span(self, characters: re.Pattern[str]) -> Read[str]:
        """Consume and return the longest run that matches `characters`, a pattern like `[...]*`."""
        pieces = []
        while True:
            run = characters.match(self._text, self._position)
            assert run is not None
            pieces.append(self._take(run.end()))
            if self._ended or self._position < len(self._text):
                return "".join(pieces)
            yield

    def until(
        self, markers: tuple[str, ...], sink: Callable[[str], None] = lambda _: None
    ) -> Read[bool]:
        """Pass text to `sink` up to the first of `markers`, and return whether one was found.

        The marker is not consumed. No marker may contain another, except at its end.
        """
        pattern, longest, initials = _search_for(markers)
        while not (match := pattern.search(self._text, self._position)) and not self._ended:
            end = len(self._text)
            undecided = (
                start
                for start in range(max(end - longest + 1, self._position), end)
                if self._text[start] in initials
                and any(self._may_grow_into(marker, start) for marker in markers)
            )
            sink(self._take(next(undecided, end)))
            yield
        sink(self._take(match.start() if match else len(self._text)))
        return match is not None

    def literal(self, breaks: tuple[str, ...] = ("",), python: bool = False) -> Read[str | None]:
        """Consume a string, list or object of JSON, or of Python, without validating it.

        The result is None if it does not close, and reading then stops where that became clear.
        A string may span lines, but not a line that starts with one of `breaks`.
        """
        quotes, opening, closing = ("\"'", "{[(", "}])") if python else ('"', "{[", "}]")
        start, depth = self.mark(), 0
        while character := (yield from self.peek()):
            if character in quotes:
                if not (yield from self._string(character, breaks)):
                    break
            elif character in opening or (depth and character in closing):
                depth += 1 if character in opening else -1
                self._take(self._position + 1)
            else:
                break
            if not depth:
                return self.since(start)
            if depth > MAX_DEPTH:
                break
            yield from self.span(_BETWEEN_STRINGS)
        return None

    def _string(self, quote: str, breaks: tuple[str, ...]) -> Read[bool]:
        self._take(self._position + 1)
        while True:
            yield from self.span(_WITHIN_STRING[quote])
            character = yield from self.peek()
            if not character or (
                character == "\n" and (yield from self.sees(*("\n" + text for text in breaks)))
            ):
                return False
            self._take(self._position + 1)
            if character == quote:
                return True
            if character == "\\" and (yield from self.peek()) in (quote, "\\"):
                self._take(self._position + 1)

    def _may_grow_into(self, marker: str, start: int) -> bool:
        return marker.startswith(self._text[start : start + len(marker)])

    def _take(self, end: int) -> str:
        text, self._position = self._text[self._position : end], end
        if text and self._record is not None:
            self._record.append(text)
        return text


class Scanner(Generic[Result]):
    """Runs `_scan` over text as it arrives, and returns what that has put in `_found`."""

    def __init__(self) -> None:
        self._reader = Reader()
        self._found: list[Result] = []
        self._steps = self._scan()

    def feed(self, text: str, last: bool = False) -> list[Result]:
        self._reader.add(text, last)
        next(self._steps, None)
        found, self._found = self._found, []
        return found

    def _scan(self) -> Read[None]:
        raise NotImplementedError


@lru_cache(256)  # Markers may hold the names of a request's tools.
def _search_for(markers: tuple[str, ...]) -> tuple[re.Pattern[str], int, set[str]]:
    """A pattern for `markers`, the length of the longest, and their first characters."""
    pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
    return pattern, max(map(len, markers), default=0), {marker[0] for marker in markers}
