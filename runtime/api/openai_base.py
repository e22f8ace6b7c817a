"""The fields and response rendering that `/v1/completions` and `/v1/chat/completions` share."""

import dataclasses
import time
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import msgspec
from msgspec.structs import replace

from runtime.api.fields import (
    Count,
    LogprobIds,
    Natural,
    RoutedFields,
    pinned_group,
    scheduled_priority,
)
from runtime.api.reads import parse_read
from runtime.api.structured import ResponseFormat, compile_grammar
from runtime.chat.parser import ReplyParser
from runtime.errors import RequestError
from runtime.frontend.front_end import FrontEnd
from runtime.frontend.generation import Generation, Job
from runtime.frontend.request import FieldNames, Grammar
from runtime.text.offsets import TextOffsets
from scheduler.cache.prefix_key import salt_of
from scheduler.requests import LogprobQuery


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAIBody(RoutedFields, kw_only=True):
    model: str | None = None  # Ignored: there is only one served model.
    max_tokens: Natural | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Natural | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    logprob_token_ids: LogprobIds | None = None
    return_tokens_as_token_ids: bool | None = None
    vllm_xargs: dict[str, Any] | None = None
    response_format: ResponseFormat | None = None

    async def grammar(self, front_end: FrontEnd) -> Grammar | None:
        return await compile_grammar(front_end, self.json_schema, self.regex, self.response_format)


class ScoredToken(NamedTuple):
    id: int
    logprob: float | None  # None for a prompt's first token.
    alternatives: dict[int, float]  # Logprobs by token id: the top tokens, then requested ids.


@dataclasses.dataclass
class Cursor:
    """How much of a generation has been sent."""

    tokens: int = 0
    pieces: int = 0
    offsets: TextOffsets | None = None
    has_begun: bool = False
    parser: ReplyParser | None = None
    call_stem: str = ""


class OpenAICall:
    """A call to an OpenAI route. Subclasses name the response objects and render one choice."""

    id_prefix: ClassVar[str]
    prompt_field: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]
    default_max_tokens: ClassVar[int | None]
    # The first chunk of each choice. These go out in index order, as clients build a list of them.
    opening: ClassVar[dict[str, Any] | None] = None

    def __init__(
        self,
        front_end: FrontEnd,
        body: OpenAIBody,
        prompts: Sequence[list[int]],
        top_logprobs: int | None,
        grammar: Grammar | None,
        echo: bool = False,
        **settings: Any,
    ) -> None:
        """`settings` are further fields of each `GenerationRequest`."""
        self.stream = bool(body.stream)
        self._tokenizer = front_end.tokenizer
        self._name_by_id = bool(body.return_tokens_as_token_ids) or self._tokenizer is None
        self._options = body.stream_options or StreamOptions()
        rid = body.rid or f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._header = {"id": rid, "created": int(time.time()), "model": front_end.model_name}
        logprobs = None
        if top_logprobs is not None or body.logprob_token_ids:
            logprobs = LogprobQuery(
                top_logprobs or 0, tuple(body.logprob_token_ids or ()), 1 if echo else None
            )
        read = parse_read(body.vllm_xargs, "vllm_xargs")
        limit_name = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
        if (max_tokens := body.max_completion_tokens or body.max_tokens) == 0 and not echo:
            raise RequestError("must be at least 1, unless the prompt is echoed", limit_name)
        defaults = {} if read else front_end.config.target.spec.sampling_defaults
        body = replace(body, **{k: v for k, v in defaults.items() if getattr(body, k) is None})
        shared = body.request(
            [],
            rid=rid,
            names=FieldNames(self.prompt_field, limit_name),
            max_tokens=max_tokens,
            default_max_tokens=self.default_max_tokens,
            min_tokens=body.min_tokens or 0,
            seed=body.seed,
            logprobs=logprobs,
            read=read,
            group=pinned_group(body.routed_dp_rank, body.data_parallel_rank),
            priority=scheduled_priority(front_end, body.priority),
            salt=salt_of(body.cache_salt),
            grammar=grammar,
            **settings,
        )
        self.requests = [dataclasses.replace(shared, prompt_ids=ids) for ids in prompts]

    def response(self, job: Job) -> dict[str, Any]:
        choices = [self._choice(generation, Cursor()) for generation in job.generations]
        body = {"object": self.response_object, "choices": choices, "usage": self._usage(job)}
        return self._header | body | version_field(job.generations[0])

    async def chunks(self, job: Job) -> AsyncIterator[dict[str, Any]]:
        header = self._header | {"object": self.chunk_object}
        cursors = [Cursor() for _ in job.generations]
        for index in range(len(cursors)) if self.opening else ():
            empty = {"index": index, "logprobs": None, "finish_reason": None}
            yield header | {"choices": [empty | (self.opening or {})]}
        async for generation in job.changes():
            choice = self._choice(generation, cursors[generation.index])
            chunk = header | {"choices": [choice]} | version_field(generation)
            if self._options.continuous_usage_stats:
                chunk["usage"] = self._usage(job)
            yield chunk
        if self._options.include_usage:
            yield header | {"choices": [], "usage": self._usage(job)}

    def text_fields(self, text: str, generation: Generation, cursor: Cursor) -> dict[str, Any]:
        raise NotImplementedError

    def logprobs_field(
        self, tokens: list[ScoredToken], generation: Generation, cursor: Cursor
    ) -> dict[str, Any]:
        raise NotImplementedError

    def token_bytes(self, token_id: int) -> bytes:
        return b"" if self._tokenizer is None else self._tokenizer.token_bytes(token_id)

    def token_text(self, token_id: int) -> str:
        """A token's name in logprobs. A partial character is shown as bytes, as OpenAI does."""
        if self._name_by_id:
            return f"token_id:{token_id}"
        raw = self.token_bytes(token_id)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _choice(self, generation: Generation, cursor: Cursor) -> dict[str, Any]:
        """Render the generation's output after `cursor` as a choice, and advance the cursor."""
        finish, query = generation.finish, generation.request.logprobs
        choice = {
            "index": generation.index,
            "logprobs": query
            and self.logprobs_field([*_scored(generation, query, cursor)], generation, cursor),
            "finish_reason": finish and finish.kind,
            "matched_stop": finish and finish.matched,
            **self.text_fields("".join(generation.pieces[cursor.pieces :]), generation, cursor),
        }
        cursor.tokens, cursor.pieces = len(generation.token_ids), len(generation.pieces)
        cursor.has_begun = True
        return choice

    def _usage(self, job: Job) -> dict[str, Any]:
        return {
            "prompt_tokens": job.prompt_tokens,
            "completion_tokens": job.completion_tokens,
            "total_tokens": job.prompt_tokens + job.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
        }


def version_field(generation: Generation) -> dict[str, Any]:
    """Names the weights of the latest token, in the field where SGLang does."""
    return {"metadata": {"weight_version": generation.weight_version}}


def _scored(generation: Generation, query: LogprobQuery, cursor: Cursor) -> Iterator[ScoredToken]:
    token_ids, steps = generation.token_ids[cursor.tokens :], generation.logprobs[cursor.tokens :]
    if query.prompt_start and not cursor.has_begun:
        first, *rest = generation.request.prompt_ids[: len(generation.prompt_logprobs) + 1]
        yield ScoredToken(first, None, {})
        token_ids, steps = rest + token_ids, generation.prompt_logprobs + steps
    for token_id, step in zip(token_ids, steps, strict=True):
        others = zip([*step.top_ids, *query.token_ids], step.top + step.requested, strict=True)
        yield ScoredToken(token_id, step.sampled, dict(others))
