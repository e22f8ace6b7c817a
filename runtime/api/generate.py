"""SGLang's native `/generate`."""

import uuid
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from runtime.api.fields import (
    Count,
    LogprobIds,
    Natural,
    SamplingFields,
    TopLogprobs,
    as_prompts,
    check_sequence_count,
    parse_fields,
    tokenize,
)
from runtime.api.reads import parse_read, refuse_misplaced_read
from runtime.errors import RequestError
from runtime.front_end import FrontEnd
from runtime.generation import Generation, Job
from runtime.request import FieldNames, GenerationRequest
from runtime.text.tokenizer import Tokenizer
from scheduler.requests import LogprobQuery

DEFAULT_MAX_NEW_TOKENS = 128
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


class _PerPrompt(msgspec.Struct):
    """In a batch, each of these is one value for all the prompts, or a list of one for each."""

    sampling_params: dict[str, Any] | None = None
    rid: str | None = None
    return_logprob: bool | None = None
    logprob_start_len: int | None = None
    top_logprobs_num: TopLogprobs | None = None
    token_ids_logprob: LogprobIds | None = None
    routed_dp_rank: Natural | None = None


class _SamplingParams(SamplingFields, kw_only=True, forbid_unknown_fields=True):
    max_new_tokens: Count | None = None
    min_new_tokens: Natural | None = None
    sampling_seed: int | None = None
    extra_args: dict[str, Any] | None = None


@dataclass(frozen=True)
class GenerateCall:
    requests: list[GenerationRequest]
    stream: bool
    is_batch: bool
    logprob_texts: Tokenizer | None

    def response(self, job: Job) -> Any:
        outputs = [self._output(generation) for generation in job.generations]
        return outputs if self.is_batch else outputs[0]

    async def chunks(self, job: Job) -> AsyncIterator[dict[str, Any]]:
        async for generation in job.changes():
            yield self._output(generation) | ({"index": generation.index} if self.is_batch else {})

    def _output(self, generation: Generation) -> dict[str, Any]:
        request = generation.request
        meta: dict[str, Any] = {
            "id": request.rid,
            "finish_reason": _finish_reason(generation),
            "prompt_tokens": len(request.prompt_ids),
            "completion_tokens": len(generation.token_ids),
            "cached_tokens": generation.cached_tokens,
            "weight_version": "default",
            "num_retractions": generation.preemptions,
            "dp_rank": generation.route.group,
        }
        if generation.finish:
            meta["e2e_latency"] = generation.seconds
        if generation.verifications:
            meta["spec_verify_ct"] = generation.verifications
            meta["spec_accept_length"] = generation.verified_tokens / generation.verifications
        if query := request.logprobs:
            steps = generation.logprobs
            meta["input_token_logprobs"] = []
            meta["output_token_logprobs"] = self._entries(
                (s.sampled for s in steps), generation.token_ids
            )
            if query.top:
                meta["output_top_logprobs"] = [self._entries(s.top, s.top_ids) for s in steps]
            if ids := query.token_ids:
                meta["output_token_ids_logprobs"] = [self._entries(s.requested, ids) for s in steps]
        text = "".join(generation.pieces)
        return {"text": text, "output_ids": list(generation.token_ids), "meta_info": meta}

    def _entries(self, logprobs: Iterable[float], ids: Iterable[int]) -> list[list[Any]]:
        texts = self.logprob_texts
        return [
            [logprob, i, texts and texts.token_bytes(i).decode(errors="replace")]
            for logprob, i in zip(logprobs, ids, strict=True)
        ]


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
    check_sequence_count(len(prompts), field)
    settings = _per_prompt(fields, len(prompts), is_batch)
    params = [parse_fields(s.sampling_params or {}, _SamplingParams, PARAMS) for s in settings]
    check_sequence_count(sum(own.n or 1 for own in params), PARAMS + "n")
    names, requests = NAMES._replace(prompt=field), []
    for ids, own, sampling in zip(
        await tokenize(front_end, prompts, field), settings, params, strict=True
    ):
        request = sampling.request(
            ids,
            rid=own.rid or uuid.uuid4().hex,
            names=names,
            max_tokens=sampling.max_new_tokens,
            default_max_tokens=DEFAULT_MAX_NEW_TOKENS,
            min_tokens=sampling.min_new_tokens,
            seed=sampling.sampling_seed,
            logprobs=_logprob_query(own, len(ids)),
            read=parse_read(sampling.extra_args, names.read),
            group=own.routed_dp_rank,
        )
        requests.append(request)
    texts = front_end.tokenizer if body.return_text_in_logprobs else None
    return GenerateCall(requests, bool(body.stream), is_batch or requests[0].choices > 1, texts)


async def answer_generate(front_end: FrontEnd, fields: Mapping[str, Any]) -> Any:
    """The whole answer to a `/generate` body, for callers inside this process."""
    call = await prepare_generate(front_end, fields)
    with front_end.submit(call.requests) as job:
        await job.wait()
        return call.response(job)


def _per_prompt(fields: Mapping[str, Any], count: int, is_batch: bool) -> list[_PerPrompt]:
    columns = {}
    for name in fields.keys() & set(_PerPrompt.__struct_fields__):
        value = fields[name]
        listed = is_batch and isinstance(value, list)
        if listed and name == "token_ids_logprob":
            listed = not all(isinstance(item, int) for item in value)
        if listed and len(value) != count:
            raise RequestError(f"has {len(value)} entries for {count} prompts", name)
        columns[name] = value if listed else [value] * count
    rows = ({name: column[index] for name, column in columns.items()} for index in range(count))
    return [parse_fields(row, _PerPrompt) for row in rows]


def _logprob_query(settings: _PerPrompt, prompt_length: int) -> LogprobQuery | None:
    if not settings.return_logprob:
        return None
    if settings.logprob_start_len is not None and 0 <= settings.logprob_start_len < prompt_length:
        raise RequestError("prompt logprobs are not supported; use -1", "logprob_start_len")
    return LogprobQuery(settings.top_logprobs_num or 0, tuple(settings.token_ids_logprob or ()))


def _finish_reason(generation: Generation) -> dict[str, Any] | None:
    finish = generation.finish
    if finish is None:
        return None
    if finish.kind == "stop":
        return {"type": "stop", "matched": finish.matched}
    if finish.kind == "length":
        return {"type": "length", "length": len(generation.token_ids)}
    return {"type": "abort", "message": "aborted on request", "status_code": None}
