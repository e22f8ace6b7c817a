"""Collects another API's history and tools as chat messages and chat tools."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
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
from runtime.text.template import ChatTemplate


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

    def messages(self, template: ChatTemplate) -> list[Message]:
        """The messages, in roles that `template` shows.

        A system message that it would refuse or drop stays in place as user text. Moving that text
        to the front would instead change the cached prefix.
        """
        messages = [turn.message() for turn in self._turns]
        if messages and messages[0].role == "system" and not _shows(template, ["system", "user"]):
            messages[0].role = "user"
        later = [message for message in messages[1:] if message.role == "system"]
        if later and not _shows(template, ["user", "assistant", "user", "system"]):
            for message in later:
                message.role = "user"
        joined = _join_user_turns(messages)
        if len(joined) < len(messages) and not _shows(template, ["user", "user"]):
            return joined
        return messages

    def _assistant(self) -> _Turn:
        if not self._turns or self._turns[-1].role != "assistant":
            self._turns.append(_Turn("assistant"))
        return self._turns[-1]


def _join_user_turns(messages: Sequence[Message]) -> list[Message]:
    """Join adjacent user messages, for a template in which the roles must alternate."""
    joined: list[Message] = []
    for role, run in groupby(messages, lambda message: message.role):
        if role == "user":
            joined.append(Message("user", "\n".join(str(one.content) for one in run)))
        else:
            joined += run
    return joined


def _shows(template: ChatTemplate, roles: Sequence[str]) -> bool:
    """Whether the template renders the text of every message, given messages with these roles."""
    messages = [{"role": role, "content": f"LOCKSTEP_{i}"} for i, role in enumerate(roles)]
    try:
        prompt = template.render(messages, "messages", {}, add_generation_prompt=True)
    except RequestError:
        return False
    return all(message["content"] in prompt for message in messages)
