"""What describes one format of tool calls."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from runtime.chat.calls.layout import Layout
from runtime.chat.frames import Frames
from runtime.chat.parameters import Parameters
from runtime.chat.reader import Read, Reader

Schemas = Mapping[str, Parameters]  # By the tool's name.
CallRead = Read[tuple[str, str] | None]  # A tool's name and arguments, or None if malformed.
NAME = re.compile(r"[^<>\n]*")


@dataclass(frozen=True)
class ToolFormat:
    read: Callable[[Reader, Schemas], CallRead]  # Reads one call, always consuming its opener.
    layout: Layout
    openers: tuple[str, ...] = ()  # Text that starts a call anywhere in the answer.
    # Text that starts one only at the start or after a call. `$name` stands for any tool's name.
    bare_openers: tuple[str, ...] = ()
    followers: tuple[str, ...] = ()  # Text that starts one only after a call.
    trailers: tuple[str, ...] = ()  # Optional text that is dropped after a call, in this order.
    markers: tuple[str, ...] = ()  # Text that the parser must see even if it is a special token.
    frames: Frames | None = None  # Set if a call is a message of its own, which `read` is given.
    # How a framed call is found in thinking that the model did not close before it.
    in_thought: "ToolFormat | None" = None
    # The id that the model expects for an earlier call, from its tool's name and its number.
    call_id: Callable[[str, int], str] | None = None

    def only_at_start(self) -> "ToolFormat":
        """This format for a reply that is either calls or an answer, which may then quote tags."""
        return replace(self, openers=(), bare_openers=self.openers + self.bare_openers)
