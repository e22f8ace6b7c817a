"""Collects another API's history and tools as chat messages and chat tools."""

from dataclasses import dataclass, field
from typing import Any

from runtime.chat.messages import (
    MAX_NAME_CHARACTERS,
    MAX_TOOLS,
    Function,
    Invocation,
    Message,
    Tool,
    ToolCall,
)
from runtime.errors import RequestError


@dataclass
class _Turn:
    role: Any
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None
    ends_in_text: bool = False

    def write(self, text: str) -> None:
        # Texts join as a chat message's parts do. Those around a call were one text in the reply.
        self.texts += ["\n", text] if self.ends_in_text else [text]
        self.ends_in_text = True

    def message(self) -> Message:
        return Message(
            self.role,
            "".join(self.texts),
            reasoning_content="\n".join(self.thoughts),
            tool_calls=self.calls,
            tool_call_id=self.call_id,
        )


class Conversation:
    """Adjacent reasoning, text and calls of the assistant form one turn."""

    def __init__(self) -> None:
        self.tools: dict[str, Tool] = {}
        self.tool_fields: list[str] = []  # Where the client put each tool's schema.
        self._turns: list[_Turn] = []

    def add_text(self, role: str, text: str) -> None:
        if role == "assistant":
            self._assistant().write(text)
        elif role == "user":
            self._turns.append(_Turn("user", [text]))
        elif text:
            if len(self._turns) != 1 or self._turns[0].role != "system":
                self._turns.append(_Turn("system"))
            self._turns[-1].write(text)

    def add_reasoning(self, text: str) -> None:
        self._assistant().thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        turn = self._assistant()
        turn.calls.append(ToolCall(Invocation(name, arguments), call_id))
        turn.ends_in_text = False

    def add_result(self, call_id: str | None, text: str) -> None:
        self._turns.append(_Turn("tool", [text], call_id=call_id))

    def add_tool(self, function: Function, field: str, schema_key: str) -> None:
        if len(self.tools) == MAX_TOOLS:
            raise RequestError(f"at most {MAX_TOOLS} are allowed", "tools")
        if not 0 < len(function.name) <= MAX_NAME_CHARACTERS:
            raise RequestError(f"must have 1 to {MAX_NAME_CHARACTERS} characters", f"{field}.name")
        if function.name in self.tools:
            raise RequestError("an earlier tool has this name", f"{field}.name")
        self.tools[function.name] = Tool(function)
        self.tool_fields.append(f"{field}.{schema_key}")

    def messages(self) -> list[Message]:
        return [turn.message() for turn in self._turns]

    def _assistant(self) -> _Turn:
        if not self._turns or self._turns[-1].role != "assistant":
            self._turns.append(_Turn("assistant"))
        return self._turns[-1]
