"""OpenAI's `/v1/responses`, translated onto the chat route. Nothing is stored."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

import msgspec

from runtime.api.conversation import Conversation
from runtime.api.fields import Count, parse_fields
from runtime.api.responses_output import ResponseCall
from runtime.api.responses_tools import (
    Choice,
    ToolList,
    client_tools,
    custom_arguments,
    joined_name,
    offer_tools,
)
from runtime.api.structured import ResponseFormat, Schema
from runtime.api.translation import TranslatedBody, Translation, schema_format, translated_call
from runtime.errors import RequestError
from runtime.frontend.front_end import FrontEnd

Parts = str | list[dict[str, Any]]
_NOT_STORED = "the server stores nothing, so send the whole history as input"
# Fields that are refused when they ask for something: their no-op values besides null, and why.
_REFUSED: Mapping[str, tuple[tuple[Any, ...], str]] = {
    "previous_response_id": (("",), _NOT_STORED),
    "conversation": (("",), _NOT_STORED),
    "prompt": ((), "the server stores no prompts, so send the text as instructions"),
    "background": ((False,), "the server stores nothing, so an answer cannot be fetched later"),
    "truncation": (("disabled",), "the server never drops input, so this must be 'disabled'"),
    "top_logprobs": ((0,), "logprobs are not supported here; use /v1/chat/completions"),
}
_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "text")


class _Text(msgspec.Struct):
    text: str


class _Refusal(msgspec.Struct):
    refusal: str


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class _Reasoning(msgspec.Struct):
    content: Parts = ""


class _FunctionCall(msgspec.Struct):
    call_id: str
    name: str
    arguments: str | dict[str, Any] = ""
    namespace: str | None = None


class _CustomCall(msgspec.Struct):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class _CallOutput(msgspec.Struct):
    output: Parts
    call_id: str | None = None


class _ReasoningConfig(msgspec.Struct):
    effort: str | None = None


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Schema | None = None


class _TextConfig(msgspec.Struct):
    format: _Format | None = None


class _Body(TranslatedBody, kw_only=True):
    id_prefix: ClassVar[str] = "resp"
    shrinks_max_tokens: ClassVar[bool] = False

    input: Parts
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: ToolList = msgspec.field(default_factory=list)
    tool_choice: Choice = "auto"
    parallel_tool_calls: bool = True
    reasoning: _ReasoningConfig | None = None
    text: _TextConfig | None = None

    def translate(self) -> Translation:
        conversation = Conversation()
        conversation.add_text("system", self.instructions or "")
        if isinstance(self.input, str):
            conversation.add_text("user", self.input)
        else:
            for index, item in enumerate(self.input):
                _add_item(conversation, item, f"input[{index}]")
        choice = offer_tools(conversation, self.tools, self.tool_choice)
        return self.as_chat(
            conversation,
            _NAMES,
            max_tokens=self.max_output_tokens,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning and self.reasoning.effort,
            response_format=self._response_format(),
        )

    def _response_format(self) -> ResponseFormat | None:
        if self.text is None or (asked := self.text.format) is None:
            return None
        if asked.type != "json_schema":
            return ResponseFormat(asked.type)
        if asked.schema is None:
            raise RequestError("this type needs a schema", "text.format.schema")
        return schema_format(asked.schema)


async def prepare_response(front_end: FrontEnd, fields: Mapping[str, Any]) -> ResponseCall:
    for name, (harmless, problem) in _REFUSED.items():
        if fields.get(name) not in (None, *harmless):
            raise RequestError(problem, name)
    body = parse_fields(fields, _Body)
    chat = await translated_call(front_end, body)
    echoed = ("instructions", "max_output_tokens", "parallel_tool_calls", "tool_choice", "tools")
    settings = {name: getattr(body, name) for name in (*echoed, "temperature", "top_p")}
    return ResponseCall(chat, front_end.model_name, settings, client_tools(body.tools))


def _add_item(conversation: Conversation, item: Mapping[str, Any], field: str) -> None:
    # Both a message and a reference may leave out their type.
    is_reference = "id" in item and "role" not in item
    kind, prefix = (
        item.get("type") or ("item_reference" if is_reference else "message"),
        f"{field}.",
    )
    if kind == "message":
        message = parse_fields(item, _Message, prefix)
        conversation.add_text(message.role, _text(message.content, f"{field}.content"))
    elif kind == "reasoning":
        if text := _text(parse_fields(item, _Reasoning, prefix).content, f"{field}.content"):
            conversation.add_reasoning(text)
    elif kind == "function_call":
        call = parse_fields(item, _FunctionCall, prefix)
        conversation.add_call(call.call_id, joined_name(call.namespace, call.name), call.arguments)
    elif kind == "custom_tool_call":
        custom = parse_fields(item, _CustomCall, prefix)
        name = joined_name(custom.namespace, custom.name)
        conversation.add_call(custom.call_id, name, custom_arguments(custom.input))
    elif kind in ("function_call_output", "custom_tool_call_output"):
        result = parse_fields(item, _CallOutput, prefix)
        conversation.add_result(result.call_id, _text(result.output, f"{field}.output"))
    elif kind == "item_reference":
        raise RequestError(_NOT_STORED, f"{field}.item_reference")
    else:
        raise RequestError(f"items of type {kind!r:.80} are not supported", field)


def _text(parts: Parts, field: str) -> str:
    return parts if isinstance(parts, str) else "\n".join(_part_texts(parts, field))


def _part_texts(parts: list[dict[str, Any]], field: str) -> Iterator[str]:
    for index, part in enumerate(parts):
        kind, place = part.get("type"), f"{field}[{index}]"
        if kind in _TEXT_PARTS:
            yield parse_fields(part, _Text, f"{place}.").text
        elif kind == "refusal":
            yield parse_fields(part, _Refusal, f"{place}.").refusal
        else:
            raise RequestError(f"parts of type {kind!r:.80} are not supported", place)
