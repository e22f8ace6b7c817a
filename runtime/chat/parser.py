"""Splits a reply into reasoning, content and tool calls, however its text arrives in chunks."""

import math
from collections.abc import Sequence

from runtime.chat.calls.scanner import CallScanner, Piece
from runtime.chat.deltas import Call, Content, Delta, Reasoning
from runtime.chat.messages import Tool
from runtime.chat.parameters import Parameters
from runtime.chat.reasoning import ReasoningFormat
from runtime.chat.sections import Part, Sections
from runtime.chat.tool_formats import ToolFormat


class ReplyParser:
    """Parses one reply as it streams, dropping only markers and the white space around them.

    A tool call stays in the content if it is malformed or cut short, names an unknown tool, or
    follows another call when `parallel` is false. Calls within the thinking are only drafts, and
    stay there, unless they are the last thing that the model writes.
    """

    def __init__(
        self,
        reasoning: ReasoningFormat | None,
        tool_format: ToolFormat | None,
        tools: Sequence[Tool] = (),
        *,
        thinking_opened: bool = False,
        parallel: bool = True,
        forced: bool = False,
        prefill: str = "",
        separate_reasoning: bool = True,
    ) -> None:
        """`prefill` is the part of the turn that the prompt holds. It is read, but not returned.

        `forced` says that a grammar forces calls. Without `separate_reasoning`, the thinking is
        returned as content.
        """
        self.calls = 0
        self._most_calls = math.inf if parallel else 1
        self._schemas = {t.function.name: Parameters(t.function.parameters or {}) for t in tools}
        self._sections = Sections(reasoning, thinking_opened)
        self._separates = separate_reasoning
        self._keeps_tags = not (separate_reasoning or (reasoning and reasoning.frames))
        self._framed = tool_format if tool_format and tool_format.frames else None
        self._thought_format = (tool_format.in_thought or tool_format) if tool_format else None
        self._in_thought: CallScanner | None = None
        self._in_answer = None
        if tool_format and tools and not self._framed:
            self._in_answer = CallScanner(
                tool_format, self._schemas, most=self._most_calls, forced=forced
            )
        self._deltas: list[Delta] = []
        self._drafts: list[Piece] = []  # The calls that end the thinking so far, with their markup.
        # Trailing white space is held back until more text follows.
        self._newlines: list[str] = []
        self._spaces: list[str] = []
        self._prefilled = len(prefill)  # How much of the prefill has still to be passed over.
        self._prefilled_call: tuple[str, str] | None = None
        self._advance(prefill, last=False)

    def feed(self, text: str) -> list[Delta]:
        self._advance(text, last=False)
        return self._take()

    def finish(self, cut_short: bool = False) -> list[Delta]:
        """`cut_short` says that the model did not choose to end its turn here."""
        self._advance("", last=True)
        self._end_thought()
        self._answer(self._in_answer.feed("", last=True) if self._in_answer else [])
        if cut_short:
            self._keep_drafts()
        is_text = False  # Whether a call too many has been met.
        for piece in self._drafts:
            is_text |= bool(piece.call) and self.calls >= self._most_calls
            self._add_to_answer(Piece(piece.text) if is_text else piece)
        if self._spaces and not self.calls:
            self._deltas.append(Content("".join(self._spaces)))
        return self._take()

    def _take(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas

    def _advance(self, text: str, last: bool) -> None:
        for part in self._sections.feed(text, last):
            if part.kind == "thought" and not part.is_markup and self._separates:
                if self._thought_format and self._schemas and not self._in_thought:
                    self._in_thought = CallScanner(
                        self._thought_format, self._schemas, on_any_line=True
                    )
                self._think(self._scan(self._in_thought, part))
                continue
            self._end_thought()
            if part.is_markup and not self._keeps_tags:
                self._unseen(Piece(part.text))
            elif part.is_markup or part.kind == "thought":
                self._answer([Piece(part.text)])
            elif part.kind == "call" and self._framed:
                more = self._most_calls - self.calls
                scanner = CallScanner(self._framed, self._schemas, most=more)
                self._answer(scanner.feed(part.text, last=True))
            else:
                self._answer(self._scan(self._in_answer, part))

    def _scan(self, scanner: CallScanner | None, part: Part) -> list[Piece]:
        return scanner.feed(part.text) if scanner else [Piece(part.text)]

    def _unseen(self, piece: Piece) -> Piece:
        """`piece` without what the prefill holds. Every piece must pass through here, in order."""
        if not (self._prefilled or self._prefilled_call):
            return piece
        text = piece.text[self._prefilled :]
        self._prefilled -= len(piece.text) - len(text)
        # A call in the prefill is returned only if the model writes some of it, if only a last tag.
        earlier, self._prefilled_call = self._prefilled_call, None if text else piece.call
        if self._prefilled_call:
            return Piece("")
        if earlier and piece.is_markup and text.strip():
            return Piece(text, earlier)
        return piece._replace(text=text)

    def _think(self, pieces: list[Piece]) -> None:
        for piece in map(self._unseen, pieces):
            if piece.call or (piece.is_markup and self._drafts):
                self._drafts.append(piece)
            elif piece.text:
                self._keep_drafts()
                self._say(Reasoning, piece.text, self._newlines, "\n")

    def _end_thought(self) -> None:
        if self._in_thought:
            self._think(self._in_thought.feed("", last=True))
            self._in_thought = None

    def _keep_drafts(self) -> None:
        if self._drafts:
            text = "".join(piece.text for piece in self._drafts)
            self._drafts.clear()
            self._say(Reasoning, text, self._newlines, "\n")

    def _answer(self, pieces: list[Piece]) -> None:
        for piece in map(self._unseen, pieces):
            if piece.text.strip():
                self._keep_drafts()
            self._add_to_answer(piece)

    def _add_to_answer(self, piece: Piece) -> None:
        if piece.call:
            self._deltas.append(Call(self.calls, *piece.call))
            self.calls += 1
        elif not piece.is_markup:
            has_calls = self._in_answer or (self._framed and self._schemas)
            self._say(Content, piece.text, self._spaces, " \t\r\n" if has_calls else "")

    def _say(self, kind: type[Reasoning | Content], text: str, held: list[str], hold: str) -> None:
        if body := text.rstrip(hold):
            self._deltas.append(kind("".join(held) + body))
            held.clear()
        if len(body) < len(text):
            held.append(text[len(body) :])
