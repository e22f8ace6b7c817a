"""Anthropic's `/v1/messages` and `/v1/messages/count_tokens`, translated onto the chat route."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from runtime.api.conversation import Conversation
from runtime.api.fields import Count, StopString, parse_fields
from runtime.api.messages_output import MessageCall
from runtime.api.structured import ResponseFormat, Schema
from runtime.api.translation import (
    TranslatedBody,
    Translation,
    count_prompt_tokens,
    schema_format,
    translated_call,
)
from runtime.chat.messages import MAX_TOOLS, Function, ToolChoice
from runtime.errors import RequestError
from runtime.frontend.front_end import FrontEnd

# Claude Code's first system block. It differs between conversations, which defeats the cache.
BILLING_HEADER = "x-anthropic-billing-header"
Blocks = str | list[dict[str, Any]]


class _Text(msgspec.Struct):
    text: str


class _Thinking(msgspec.Struct):
    thinking: str


class _ToolUse(msgspec.Struct):
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(msgspec.Struct):
    tool_use_id: str
    content: Blocks = ""


class _ToolReference(msgspec.Struct):
    tool_name: str


class _Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class _Tool(msgspec.Struct):
    name: str | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Schema | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingConfig(msgspec.Struct):
    type: str


class _Format(msgspec.Struct):
    schema: Schema
    type: Literal["json_schema"] = "json_schema"


class _OutputConfig(msgspec.Struct):
    effort: str | None = None
    format: _Format | None = None


class _CountBody(TranslatedBody, kw_only=True):
    id_prefix: ClassVar[str] = "msg"
    shrinks_max_tokens: ClassVar[bool] = True  # Claude Code asks for 32,000 on every turn.

    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_tokens: Count | None = None
    system: Blocks = ""
    stop_sequences: Annotated[list[StopString], Meta(max_length=64)] | None = None
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    output_format: _Format | None = None  # The earlier name of `output_config.format`.
    mcp_servers: list[Any] | None = None

    def translate(self) -> Translation:
        if self.mcp_servers:
            raise RequestError("this field is not supported", "mcp_servers")
        conversation, referenced = Conversation(), set[str]()
        for text in _system_texts(self.system):
            conversation.add_text("system", text)
        for index, message in enumerate(self.messages):
            field = f"messages[{index}].content"
            if message.role == "assistant":
                _add_reply(conversation, message.content, field)
            else:
                _add_input(conversation, message, field, referenced)
        self._add_tools(conversation, referenced)
        thinks = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        format_field = "output_config.format" if self.output_config.format else "output_format"
        translation = self.as_chat(
            conversation,
            {"response_format": format_field},
            max_tokens=self.max_tokens,
            stop=self.stop_sequences or self.stop,
            tool_choice=self._choice(conversation),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=self.output_config.effort,
            response_format=self._response_format(),
            chat_template_kwargs=thinks | (self.chat_template_kwargs or {}),
        )
        # Continuing a turn would cut the prompt at its text, and so drop the calls after it.
        translation.chat.continue_final_message = not translation.chat.messages[-1].tool_calls
        return translation

    def _add_tools(self, conversation: Conversation, referenced: set[str]) -> None:
        for index, tool in enumerate(self.tools or ()):
            if tool.type not in (None, "custom"):
                continue  # Anthropic's own tools come with no schema.
            if tool.input_schema is None:
                raise RequestError("a tool needs a schema", f"tools[{index}].input_schema")
            if tool.defer_loading and tool.name not in referenced and tool.name != self._forced():
                continue
            function = Function(tool.name or "", tool.description, tool.input_schema, tool.strict)
            conversation.add_tool(function, f"tools[{index}]", "input_schema")

    def _forced(self) -> str | None:
        return self.tool_choice.name if self.tool_choice.type == "tool" else None

    def _choice(self, conversation: Conversation) -> ToolChoice:
        kind, name = self.tool_choice.type, self.tool_choice.name
        if kind != "tool":
            return "required" if kind == "any" else kind
        if name not in conversation.tools:
            problem = f"no tool with an input_schema is named {name!r:.80}"
            raise RequestError(problem, "tool_choice.name")
        return conversation.tools[name]

    def _response_format(self) -> ResponseFormat | None:
        asked = self.output_config.format or self.output_format
        return None if asked is None else schema_format(asked.schema)


class _Body(_CountBody, kw_only=True):
    max_tokens: Count


async def prepare_message(front_end: FrontEnd, fields: Mapping[str, Any]) -> MessageCall:
    chat = await translated_call(front_end, parse_fields(fields, _Body))
    return MessageCall(chat, front_end.model_name)


async def answer_count_tokens(front_end: FrontEnd, fields: Mapping[str, Any]) -> dict[str, Any]:
    return {"input_tokens": await count_prompt_tokens(front_end, parse_fields(fields, _CountBody))}


def _system_texts(system: Blocks) -> Iterator[str]:
    if isinstance(system, str) and system.startswith(BILLING_HEADER):
        system = system.partition("\n")[2]  # A proxy has joined the blocks.
    for block, field in _blocks(system, "system"):
        if not (text := _text(block, field)).startswith(BILLING_HEADER):
            yield text


def _add_reply(conversation: Conversation, content: Blocks, field: str) -> None:
    # An empty reply has no blocks, and is still a turn.
    for block, place in _blocks(content or "", field):
        if block.get("type") == "thinking":
            conversation.add_reasoning(parse_fields(block, _Thinking, f"{place}.").thinking)
        elif block.get("type") == "tool_use":
            use = parse_fields(block, _ToolUse, f"{place}.")
            conversation.add_call(use.id, use.name, use.input)
        elif block.get("type") != "redacted_thinking":  # Only Anthropic can decrypt that.
            conversation.add_text("assistant", _text(block, place))


def _add_input(
    conversation: Conversation, message: _Message, field: str, referenced: set[str]
) -> None:
    """Add a user's or system message. Templates expect results first, straight after the calls."""
    texts = []
    for block, place in _blocks(message.content or "", field):
        if block.get("type") == "tool_result" and message.role == "user":
            result = parse_fields(block, _ToolResult, f"{place}.")
            text = "\n".join(_result_texts(result.content, f"{place}.content", referenced))
            conversation.add_result(result.tool_use_id, text)
        else:
            texts.append(_text(block, place))
    if texts:
        conversation.add_text(message.role, "\n".join(texts))


def _result_texts(content: Blocks, field: str, referenced: set[str]) -> Iterator[str]:
    """Also adds the tools that the result names to `referenced`."""
    for block, place in _blocks(content, field):
        if block.get("type") == "tool_reference":
            referenced.add(name := parse_fields(block, _ToolReference, f"{place}.").tool_name)
            yield name
        else:
            yield _text(block, place)


def _blocks(content: Blocks, field: str) -> Iterator[tuple[dict[str, Any], str]]:
    if isinstance(content, str):
        yield {"type": "text", "text": content}, field
    else:
        yield from ((block, f"{field}[{index}]") for index, block in enumerate(content))


def _text(block: Mapping[str, Any], field: str) -> str:
    if (kind := block.get("type")) != "text":
        raise RequestError(f"blocks of type {kind!r:.80} are not supported here", field)
    return parse_fields(block, _Text, f"{field}.").text
