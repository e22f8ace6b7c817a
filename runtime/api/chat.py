"""`/v1/chat/completions`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from runtime.api.fields import TopLogprobs, parse_fields, require_tokenizer
from runtime.api.openai_base import Cursor, OpenAIBody, OpenAICall, ScoredToken
from runtime.api.reads import refuse_misplaced_read
from runtime.errors import RequestError
from runtime.front_end import FrontEnd


class _Part(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None

    def for_template(self) -> dict[str, Any]:
        content = self.content or ""
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "\n".join(p.text for p in content),
            **({"name": self.name} if self.name else {}),
        }


class _Body(OpenAIBody, kw_only=True):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None


class ChatCall(OpenAICall):
    id_prefix = "chatcmpl"
    prompt_field = "messages"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    default_max_tokens = None
    opening: ClassVar[dict[str, Any]] = {"delta": {"role": "assistant", "content": ""}}

    def text_fields(self, text: str) -> dict[str, Any]:
        if self.stream:
            return {"delta": {"content": text}}
        return {"message": {"role": "assistant", "content": text}}

    def logprobs_field(self, tokens: list[ScoredToken], cursor: Cursor) -> dict[str, Any]:
        content = [
            self._entry(token.id, token.logprob)
            | {"top_logprobs": [self._entry(*other) for other in token.alternatives.items()]}
            for token in tokens
        ]
        return {"content": content}

    def _entry(self, token_id: int, logprob: float) -> dict[str, Any]:
        raw = list(self.token_bytes(token_id))
        return {"token": self.token_text(token_id), "logprob": logprob, "bytes": raw}


async def prepare_chat(front_end: FrontEnd, fields: Mapping[str, Any]) -> ChatCall:
    body = parse_fields(fields, _Body)
    refuse_misplaced_read(fields, "vllm_xargs")
    if body.top_logprobs and not body.logprobs:
        raise RequestError("needs logprobs to be true", "top_logprobs")
    for index, message in enumerate(body.messages):
        if message.tool_calls:
            raise RequestError("this field is not supported", f"messages[{index}].tool_calls")
    messages = [message.for_template() for message in body.messages]
    prompt_ids = await require_tokenizer(front_end, "messages").encode_chat(messages)
    return ChatCall(
        front_end, body, [prompt_ids], (body.top_logprobs or 0) if body.logprobs else None
    )
