"""Renders the answers of `/v1/responses`, streamed or whole."""

import itertools
import time
import uuid
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from runtime.api.block_call import BlockCall, Event, TextKind
from runtime.api.chat import ChatCall
from runtime.api.json_errors import PromptTooLong
from runtime.api.openai_base import version_field
from runtime.api.responses_tools import ClientTool, custom_input
from runtime.chat.deltas import Call, Content, Reasoning
from runtime.errors import RequestError
from runtime.frontend.generation import Finish, Job


class ResponseCall(BlockCall):
    def __init__(
        self,
        chat: ChatCall,
        model_name: str,
        settings: Mapping[str, Any],
        tools: Mapping[str, ClientTool],
    ) -> None:
        """`settings` are the request's fields that an answer repeats."""
        super().__init__(chat, model_name)
        self._tools = tools
        self._numbers = itertools.count()
        self._begun = _begun_response({**self.header, **settings})

    def answer(self, job: Job, finish: Finish) -> dict[str, Any]:
        if finish.kind == "length":
            return self._ended(
                job, "incomplete", incomplete_details={"reason": "max_output_tokens"}
            )
        return self._ended(job, "completed")

    async def opening(self, job: Job) -> AsyncIterator[Event]:
        yield self._event("created", response=self._begun)
        yield self._event("in_progress", response=self._begun)

    def start_text(self, kind: TextKind) -> Iterator[Event]:
        yield self._item_event("added", self._text_item(kind, [], "in_progress"))
        if kind is Content:
            yield self._text_event(kind, "content_part.added", part=_part(kind, ""))

    def add_text(self, kind: TextKind, text: str) -> Iterator[Event]:
        if kind is Reasoning:
            yield self._text_event(kind, "reasoning_text.delta", delta=text)
        else:
            yield self._text_event(kind, "output_text.delta", delta=text, logprobs=[])

    def end_text(self, kind: TextKind, text: str, is_cut: bool) -> Iterator[Event]:
        part = _part(kind, text)
        if kind is Reasoning:
            yield self._text_event(kind, "reasoning_text.done", text=text)
        else:
            yield self._text_event(kind, "output_text.done", text=text, logprobs=[])
            yield self._text_event(kind, "content_part.done", part=part)
        yield self._end_item(self._text_item(kind, [part], "incomplete" if is_cut else "completed"))

    def add_call(self, call: Call) -> Iterator[Event]:
        tool = self._tools[call.name]
        if tool.is_custom:
            kind, prefix, key, text = (
                "custom_tool_call",
                "ctc",
                "input",
                custom_input(call.arguments),
            )
        else:
            kind, prefix, key, text = "function_call", "fc", "arguments", call.arguments
        item = {
            "type": kind,
            "id": self._item_id(prefix),
            "call_id": f"call_{self.id_stem}_{call.index}",
            "name": tool.name,
            **({"namespace": tool.namespace} if tool.namespace else {}),
        }
        place = {"item_id": item["id"], "output_index": len(self.blocks)}
        yield self._item_event("added", item | {key: "", "status": "in_progress"})
        yield self._event(f"{kind}_{key}.delta", **place, delta=text)
        # Earlier releases of OpenAI's SDK require the name in this event.
        yield self._event(f"{kind}_{key}.done", **place, name=tool.name, **{key: text})
        yield self._end_item(item | {key: text, "status": "completed"})

    def closing(self, job: Job, finish: Finish) -> Iterator[Event]:
        if not self.blocks:  # An empty reply still needs an item, to be a turn of the history.
            yield from self.start_text(Content)
            yield from self.end_text(Content, "", is_cut=finish.kind == "length")
        answer = self.answer(job, finish)
        yield self._event(answer["status"], response=answer)

    def failure(self, job: Job, error: RequestError) -> Event:
        # Codex sends a failed request again, unless the code is `invalid_prompt`.
        code = "invalid_prompt" if error.status < 500 else "server_error"
        answer = self._ended(job, "failed", error={"code": code, "message": str(error)})
        return self._event("failed", response=answer)

    def keep_alive(self) -> Event:
        return self._event("in_progress", response=self._begun)

    def _ended(self, job: Job, status: str, **fields: Any) -> dict[str, Any]:
        usage = {
            "input_tokens": job.prompt_tokens,
            "input_tokens_details": {"cached_tokens": job.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": job.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": job.reasoning_tokens},
            "total_tokens": job.prompt_tokens + job.completion_tokens,
        }
        ended = {"status": status, "output": self.blocks, "usage": usage, **fields}
        return self._begun | ended | version_field(job.generations[0])

    def _event(self, name: str, /, **fields: Any) -> Event:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, step: str, item: Mapping[str, Any]) -> Event:
        return self._event(f"output_item.{step}", output_index=len(self.blocks), item=item)

    def _text_event(self, kind: TextKind, name: str, **fields: Any) -> Event:
        place = {"item_id": self._text_id(kind), "output_index": len(self.blocks)}
        return self._event(name, **place, content_index=0, **fields)

    def _end_item(self, item: dict[str, Any]) -> Event:
        event = self._item_event("done", item)
        self.blocks.append(item)
        return event

    def _text_item(self, kind: TextKind, parts: list[Any], status: str) -> dict[str, Any]:
        item = {"id": self._text_id(kind), "status": status, "content": parts}
        if kind is Reasoning:
            return {"type": "reasoning", "summary": [], **item}
        return {"type": "message", "role": "assistant", **item}

    def _text_id(self, kind: TextKind) -> str:
        return self._item_id("rs" if kind is Reasoning else "msg")

    def _item_id(self, prefix: str) -> str:
        return f"{prefix}_{self.id_stem}_{len(self.blocks)}"


def overflow_events(error: PromptTooLong, model_name: str) -> list[Event]:
    """A whole stream that refuses an overlong prompt."""
    fields: Event = {"id": f"resp_{uuid.uuid4().hex}", "model": model_name, "tools": []}
    begun = _begun_response(fields | {"tool_choice": "auto", "parallel_tool_calls": True})
    failed = begun | {"status": "failed", "error": {"code": error.code, "message": str(error)}}
    return [
        {"type": "response.created", "sequence_number": 0, "response": begun},
        {"type": "response.failed", "sequence_number": 1, "response": failed},
    ]


def _begun_response(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "store": False,
        **fields,
    }


def _part(kind: TextKind, text: str) -> dict[str, Any]:
    if kind is Reasoning:
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}
