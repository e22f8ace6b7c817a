"""Replies that are a run of messages, each with a header that says what it holds."""

import re
from dataclasses import dataclass

from runtime.chat.reader import Read, Reader

_HEADER_WORDS = re.compile(r"[^<\n]*")


@dataclass(frozen=True)
class Frames:
    start: str  # Opens a message. The prompt ends with the first one.
    end: str
    header_ends: tuple[str, ...]
    header_tags: tuple[str, ...]  # The other markers that a header may hold.
    thought: str  # The header of reasoning.
    answer: str  # The usual header of the answer.
    call_sign: str  # Text that only the header of a call holds.
    closes_answer: bool  # Whether `end` follows the last message too, before the turn's end.

    @property
    def markers(self) -> tuple[str, ...]:
        start = self.start[: self.start.index(">") + 1]  # A role's name may follow the token.
        return start, self.end, *self.header_ends, *self.header_tags

    def read_header(self, reader: Reader) -> Read[bool]:
        """Read a header, or as much as could have been one."""
        while True:
            yield from reader.span(_HEADER_WORDS)
            for tag in self.header_ends + self.header_tags:
                if (yield from reader.skip(tag)):
                    break
            else:
                return False
            if tag in self.header_ends:
                return True


INKLING = Frames(
    start="<|message_model|>",
    end="<|end_message|>",
    header_ends=("<|content_thinking|>", "<|content_text|>", "<|content_invoke_tool_json|>"),
    header_tags=(),
    thought="<|content_thinking|>",
    answer="<|content_text|>",
    call_sign="<|content_invoke_tool_json|>",
    closes_answer=True,
)
# gpt-oss's format, Harmony.
HARMONY = Frames(
    start="<|start|>assistant",
    end="<|end|>",
    header_ends=("<|message|>",),
    header_tags=("<|channel|>", "<|constrain|>"),
    thought="<|channel|>analysis<|message|>",
    answer="<|channel|>final<|message|>",
    call_sign="to=",
    closes_answer=False,
)
