"""Parses requests to `/generate`, SGLang's native route."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec

from runtime.api.fields import (
    ELSEWHERE,
    UNSUPPORTED,
    CacheSalt,
    LogprobIds,
    Natural,
    Priority,
    Rid,
    SamplingFields,
    TopLogprobs,
    as_prompts,
    check_sequence_count,
    parse_fields,
    pinned_group,
    scheduled_priority,
    tokenize,
)
from runtime.api.generate_output import GenerateCall
from runtime.api.reads import parse_read, refuse_misplaced_read
from runtime.api.structured import compile_grammar
from runtime.errors import RequestError, batch_item
from runtime.frontend.front_end import FrontEnd
from runtime.frontend.request import FieldNames
from scheduler.cache.prefix_key import salt_of
from scheduler.requests import LogprobQuery

Item = TypeVar("Item")
DEFAULT_MAX_NEW_TOKENS = 128
MAX_GRAMMARS = 256
PROMPTS_PER_TURN = 128  # How many prompts of a batch are parsed before other clients get a turn.
PARAMS = "sampling_params."
NAMES = FieldNames(
    prompt="",
    max_tokens=PARAMS + "max_new_tokens",
    min_tokens=PARAMS + "min_new_tokens",
    stop=PARAMS + "stop",
    stop_token_ids=PARAMS + "stop_token_ids",
    logprob_token_ids="token_ids_logprob",
    seed=PARAMS + "sampling_seed",
    read=PARAMS + "extra_args",
    sampling=PARAMS,
)


class _Body(msgspec.Struct):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    stream: bool | None = None
    return_text_in_logprobs: bool | None = None
    priority: Priority = 0
    return_routed_experts: bool = False
    routed_experts_start_len: Any = None  # Ignored unless the experts are asked for.
    cache_salt: Any = None  # `_PerPrompt` checks it.


class _PerPrompt(msgspec.Struct):
    """Fields that a batch may give once for all its prompts, or as a list with one entry each."""

    sampling_params: Any = None
    rid: Rid | None = None
    return_logprob: bool | None = None
    logprob_start_len: int | None = None
    top_logprobs_num: TopLogprobs | None = None
    token_ids_logprob: LogprobIds | None = None
    routed_dp_rank: Natural | None = None
    data_parallel_rank: Natural | None = None
    cache_salt: CacheSalt | None = None


class _RoutedExperts(msgspec.Struct):
    routed_experts_start_len: Natural = 0


class _SamplingParams(SamplingFields, kw_only=True, forbid_unknown_fields=True):
    max_new_tokens: Natural | None = None
    min_new_tokens: Natural | None = None
    sampling_seed: int | None = None
    extra_args: dict[str, Any] | None = None


# The fields that this route reads or refuses by name. It ignores all others.
KNOWN_FIELDS = {
    *_Body.__struct_fields__,
    *_PerPrompt.__struct_fields__,
    *_SamplingParams.__struct_fields__,
    *("max_tokens", "seed", *UNSUPPORTED, *ELSEWHERE),
}


async def prepare_generate(front_end: FrontEnd, fields: Mapping[str, Any]) -> GenerateCall:
    body = parse_fields(fields, _Body)
    refuse_misplaced_read(fields, NAMES.read)
    for name in (*_SamplingParams.__struct_fields__, "max_tokens", "seed"):
        if fields.get(name) is not None:
            raise RequestError("sampling settings belong in sampling_params", name)
    if (body.text is None) == (body.input_ids is None):
        raise RequestError("give exactly one of text and input_ids", "text")
    field = "input_ids" if body.text is None else "text"
    prompts, is_batch = as_prompts(getattr(body, field), field)
    if front_end.caps_calls:
        check_sequence_count(len(prompts), field)
    priority = scheduled_priority(front_end, body.priority)
    experts_from = _experts_from(front_end, body)
    rows = _per_prompt_fields({**fields, "cache_salt": body.cache_salt}, len(prompts), is_batch)
    settings = []
    async for index, row in _in_turns(rows):
        with batch_item(index):
            settings.append(parse_fields(row, _PerPrompt))
    params = await _parse_sampling_params(settings)
    if front_end.caps_calls:
        check_sequence_count(sum(own.n or 1 for own in params), PARAMS + "n")
    names, requests = NAMES._replace(prompt=field), []
    last_asked, grammar, changes = None, None, 0
    prompt_ids = await tokenize(front_end, prompts, field)
    async for index, (ids, own, sampling) in _in_turns(
        zip(prompt_ids, settings, params, strict=True)
    ):
        with batch_item(index):
            logprobs = _logprob_query(own, len(ids))
            if sampling.max_new_tokens == 0 and not (logprobs and logprobs.prompt_start):
                raise RequestError(
                    "must be at least 1, unless the prompt is scored", names.max_tokens
                )
            if (asked := (sampling.json_schema, sampling.regex)) != last_asked:
                if front_end.caps_calls and (changes := changes + 1) > MAX_GRAMMARS:
                    raise RequestError(
                        f"a call's grammar may change {MAX_GRAMMARS} times", "sampling_params"
                    )
                last_asked, grammar = asked, await compile_grammar(front_end, *asked, prefix=PARAMS)
            read = parse_read(sampling.extra_args, names.read)
        request = sampling.request(
            ids,
            rid=own.rid or uuid.uuid4().hex,
            names=names,
            max_tokens=sampling.max_new_tokens,
            default_max_tokens=DEFAULT_MAX_NEW_TOKENS,
            min_tokens=sampling.min_new_tokens or 0,
            seed=sampling.sampling_seed,
            logprobs=logprobs,
            grammar=grammar,
            read=read,
            group=pinned_group(own.routed_dp_rank, own.data_parallel_rank),
            priority=priority,
            experts_from=experts_from,
            salt=salt_of(own.cache_salt),
        )
        requests.append(request)
    texts = front_end.tokenizer if body.return_text_in_logprobs else None
    is_list, incremental = (
        is_batch or requests[0].choices > 1,
        front_end.flags.incremental_streaming_output,
    )
    return GenerateCall(requests, bool(body.stream), is_list, incremental, texts)


async def answer_generate(front_end: FrontEnd, fields: Mapping[str, Any]) -> Any:
    """Run a `/generate` body to its end and return the response, without going through HTTP."""
    call = await prepare_generate(front_end, fields)
    with front_end.require_ready().submit(call.requests) as job:
        await job.wait()
        return call.response(job)


def _experts_from(front_end: FrontEnd, body: _Body) -> int | None:
    if not body.return_routed_experts:
        return None
    if not front_end.flags.enable_return_routed_experts:
        problem = "needs a server with --enable-return-routed-experts"
        raise RequestError(problem, "return_routed_experts")
    given = {"routed_experts_start_len": body.routed_experts_start_len}
    return parse_fields(given, _RoutedExperts).routed_experts_start_len


async def _in_turns(items: Iterable[Item]) -> AsyncIterator[tuple[int, Item]]:
    """Enumerate `items`, letting the event loop run every `PROMPTS_PER_TURN` of them."""
    for index, item in enumerate(items):
        yield index, item
        if (index + 1) % PROMPTS_PER_TURN == 0:
            await asyncio.sleep(0)


async def _parse_sampling_params(settings: list[_PerPrompt]) -> list[_SamplingParams]:
    # Prompts often share one large `sampling_params` object, so each distinct one is parsed once.
    parsed: dict[int, _SamplingParams] = {}
    async for index, own in _in_turns(settings):
        if (key := id(own.sampling_params)) not in parsed:
            with batch_item(index):
                if not isinstance(own.sampling_params, dict | None):
                    raise RequestError("Expected `object`", "sampling_params")
                parsed[key] = parse_fields(own.sampling_params or {}, _SamplingParams, PARAMS)
    return [parsed[id(own.sampling_params)] for own in settings]


def _per_prompt_fields(
    fields: Mapping[str, Any], count: int, is_batch: bool
) -> Iterator[dict[str, Any]]:
    columns = {}
    for name in fields.keys() & set(_PerPrompt.__struct_fields__):
        value = fields[name]
        listed = is_batch and isinstance(value, list)
        if listed and name == "token_ids_logprob":
            listed = not all(isinstance(item, int) for item in value)
        if listed and len(value) != count:
            raise RequestError(f"has {len(value)} entries for {count} prompts", name)
        columns[name] = value if listed else [value] * count
    return ({name: column[index] for name, column in columns.items()} for index in range(count))


def _logprob_query(settings: _PerPrompt, prompt_length: int) -> LogprobQuery | None:
    if not settings.return_logprob:
        return None
    start = -1 if settings.logprob_start_len is None else settings.logprob_start_len
    # The token at `start` is listed, but only those after it are scored.
    first_scored = start + 1 if 0 <= start < prompt_length else None
    token_ids = tuple(settings.token_ids_logprob or ())
    return LogprobQuery(settings.top_logprobs_num or 0, token_ids, first_scored)
