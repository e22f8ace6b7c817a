"""Renders the answers of `/v1/messages`, streamed or whole."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

import msgspec

from runtime.api.block_call import BlockCall, Event, TextKind
from runtime.api.json_errors import anthropic_error_body
from runtime.api.openai_base import version_field
from runtime.chat.deltas import Call, Reasoning
from runtime.errors import RequestError
from runtime.frontend.generation import Finish, Job

SIGNATURE = "unsigned"  # Clients want a thinking block to have one. It is never checked.


class MessageCall(BlockCall):
    def answer(self, job: Job, finish: Finish) -> dict[str, Any]:
        return self._message(job) | {"content": self.blocks} | self._stop(finish)

    async def opening(self, job: Job) -> AsyncIterator[Event]:
        # The first token brings the count of cached tokens. If the keep-alive comes sooner, only
        # the last event's usage has that count.
        await job.begin()
        yield {"type": "message_start", "message": self._message(job)}

    def start_text(self, kind: TextKind) -> Iterator[Event]:
        yield self._event("start", content_block=_text_block(kind, "", signature=""))

    def add_text(self, kind: TextKind, text: str) -> Iterator[Event]:
        name = "thinking" if kind is Reasoning else "text"
        yield self._event("delta", delta={"type": f"{name}_delta", name: text})

    def end_text(self, kind: TextKind, text: str, is_cut: bool) -> Iterator[Event]:
        if kind is Reasoning:
            yield self._event("delta", delta={"type": "signature_delta", "signature": SIGNATURE})
        yield self._event("stop")
        self.blocks.append(_text_block(kind, text, SIGNATURE))

    def add_call(self, call: Call) -> Iterator[Event]:
        block = {"type": "tool_use", "id": f"toolu_{self.id_stem}_{call.index}", "name": call.name}
        yield self._event("start", content_block=block | {"input": {}})
        yield self._event(
            "delta", delta={"type": "input_json_delta", "partial_json": call.arguments}
        )
        yield self._event("stop")
        # The arguments stay unparsed, so that numbers reach the client as the model wrote them.
        self.blocks.append(block | {"input": msgspec.Raw(call.arguments)})

    def closing(self, job: Job, finish: Finish) -> Iterator[Event]:
        last = {"type": "message_delta", "delta": self._stop(finish), "usage": _usage(job)}
        yield last | version_field(job.generations[0])
        yield {"type": "message_stop"}

    def failure(self, job: Job, error: RequestError) -> Event:
        return anthropic_error_body(error)

    def keep_alive(self) -> Event:
        return {"type": "ping"}

    def _event(self, step: str, **fields: Any) -> Event:
        return {"type": f"content_block_{step}", "index": len(self.blocks), **fields}

    def _message(self, job: Job) -> dict[str, Any]:
        return {
            **self.header,
            "type": "message",
            "role": "assistant",
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(job),
            **version_field(job.generations[0]),
        }

    def _stop(self, finish: Finish) -> dict[str, Any]:
        if finish.kind == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if self.parser.calls:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if isinstance(finish.matched, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": finish.matched}
        return {"stop_reason": "end_turn", "stop_sequence": None}


def _text_block(kind: TextKind, text: str, signature: str) -> dict[str, Any]:
    if kind is Reasoning:
        return {"type": "thinking", "thinking": text, "signature": signature}
    return {"type": "text", "text": text}


def _usage(job: Job) -> dict[str, int]:
    """Clients add the three counts of input tokens to get the prompt's length."""
    return {
        "input_tokens": job.prompt_tokens - job.cached_tokens,
        "cache_read_input_tokens": job.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": job.completion_tokens,
    }
