"""Takes a request of the Responses or Messages API through the chat path."""

import dataclasses
import math
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec

from runtime.api.chat import ChatBody, ChatCall, encode_prompt, make_chat_call, render_prompt
from runtime.api.conversation import Conversation
from runtime.api.fields import RoutedFields, require_tokenizer
from runtime.api.json_errors import PromptTooLong
from runtime.api.structured import ResponseFormat, Schema
from runtime.errors import RequestError
from runtime.frontend.front_end import FrontEnd
from runtime.frontend.request import FieldNames
from runtime.text.tokenizer import Tokenizer

# A prompt far beyond the context is counted this far, and the rest of its count is estimated.
COUNTED_CHARACTERS = 2**20


class Translation(NamedTuple):
    chat: ChatBody
    names: Mapping[str, str]  # The client's own name for each chat field, for error messages.

    def own_name(self, field: str) -> str:
        return self.names.get(field, field)


class TranslatedBody(RoutedFields, kw_only=True):
    """The chat fields that both APIs take unchanged. A subclass translates the rest."""

    id_prefix: ClassVar[str]
    shrinks_max_tokens: ClassVar[bool]

    n: Literal[1] | None = None
    seed: int | None = None
    stream: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def translate(self) -> Translation:
        raise NotImplementedError

    def as_chat(
        self,
        conversation: Conversation,
        names: Mapping[str, str],
        **translated: Any,
    ) -> Translation:
        schemas = {
            f"tools[{index}].function.parameters": field
            for index, field in enumerate(conversation.tool_fields)
        }
        if not (messages := conversation.messages()):
            raise RequestError("there is no message to answer", names.get("messages", "messages"))
        fields = {name: getattr(self, name) for name in TranslatedBody.__struct_fields__}
        fields["rid"] = self.rid or f"{self.id_prefix}_{uuid.uuid4().hex}"
        tools = [*conversation.tools.values()]
        chat = ChatBody(messages=messages, tools=tools, **fields | translated)
        return Translation(chat, {**names, **schemas})


def schema_format(schema: Schema) -> ResponseFormat:
    fields = {"type": "json_schema", "json_schema": {"schema": schema}}
    return msgspec.convert(fields, ResponseFormat)


async def translated_call(front_end: FrontEnd, body: TranslatedBody) -> ChatCall:
    tokenizer, translation = await _translate(front_end, body)
    chat, most = translation.chat, front_end.require_ready().max_prompt_tokens
    with _own_names(translation):
        prompt = await render_prompt(tokenizer, chat)
    prompt_ids = await _encode_within(tokenizer, prompt, most, translation.own_name("messages"))
    if chat.max_tokens and body.shrinks_max_tokens:
        chat.max_tokens = min(chat.max_tokens, most + 1 - len(prompt_ids))
    with _own_names(translation):
        call = await make_chat_call(front_end, chat, prompt, prompt_ids)
    [request] = call.requests
    names = FieldNames(*map(translation.own_name, request.names))
    if grammar := request.grammar:
        grammar = grammar._replace(field=translation.own_name(grammar.field))
    call.requests = [dataclasses.replace(request, names=names, grammar=grammar)]
    return call


async def count_prompt_tokens(front_end: FrontEnd, body: TranslatedBody) -> int:
    """Clients count tokens in order to shorten a history, so it need not fit the context."""
    tokenizer, translation = await _translate(front_end, body)
    with _own_names(translation):
        return await _count(tokenizer, await render_prompt(tokenizer, translation.chat))


async def _translate(front_end: FrontEnd, body: TranslatedBody) -> tuple[Tokenizer, Translation]:
    tokenizer, size = require_tokenizer(front_end, "model"), len(msgspec.json.encode(body))
    return tokenizer, await tokenizer.off_loop(body.translate, size=size)


async def _encode_within(tokenizer: Tokenizer, prompt: str, most: int, field: str) -> list[int]:
    try:
        prompt_ids = await encode_prompt(tokenizer, prompt)
    except RequestError as error:  # The tokenizer gave up early, but clients want a count.
        counted = prompt[:COUNTED_CHARACTERS]
        count = math.ceil(await _count(tokenizer, counted) * len(prompt) / len(counted))
        raise PromptTooLong(max(count, most + 1), most, field) from error
    if len(prompt_ids) > most:
        raise PromptTooLong(len(prompt_ids), most, field)
    return prompt_ids


async def _count(tokenizer: Tokenizer, text: str) -> int:
    [ids] = await tokenizer.encode([text], "messages", add_special_tokens=False, must_fit=False)
    return len(ids)


@contextmanager
def _own_names(translation: Translation) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        field = error.param and translation.own_name(error.param)
        raise RequestError(error.problem, field, error.status) from error
