"""Renders the responses of `/generate`, streamed or whole."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from runtime.frontend.generation import Generation, Job
from runtime.frontend.request import GenerationRequest
from runtime.text.tokenizer import Tokenizer
from scheduler.requests import LogprobQuery, TokenLogprobs

Columns = dict[str, list[Any]]


@dataclass
class _Sent:
    """The output already streamed for one generation, kept so that no token is rendered twice."""

    tokens: int = 0
    pieces: int = 0
    text: str = ""
    logprobs: Columns = field(default_factory=dict)


@dataclass(frozen=True)
class GenerateCall:
    requests: list[GenerationRequest]
    stream: bool
    is_batch: bool
    incremental: bool  # A chunk holds only what is new, and not the whole answer so far.
    logprob_texts: Tokenizer | None

    def response(self, job: Job) -> Any:
        outputs = [self._output(generation, _Sent()) for generation in job.generations]
        return outputs if self.is_batch else outputs[0]

    async def chunks(self, job: Job) -> AsyncIterator[dict[str, Any]]:
        sent = defaultdict[int, _Sent](_Sent)
        async for generation in job.changes():
            index = {"index": generation.index} if self.is_batch else {}
            yield self._output(generation, sent[generation.index]) | index

    def _output(self, generation: Generation, sent: _Sent) -> dict[str, Any]:
        new_ids, meta = generation.token_ids[sent.tokens :], _meta(generation)
        if self.incremental:
            sent.text, sent.logprobs = "", {}
        if query := generation.request.logprobs:
            fresh = self._columns("output", query, new_ids, generation.logprobs[sent.tokens :])
            if not sent.tokens:
                fresh |= self._prompt_columns(generation, query)
            for name, values in fresh.items():
                sent.logprobs[name] = sent.logprobs.get(name, []) + values
            meta |= {"input_token_logprobs": []} | sent.logprobs
        sent.text += "".join(generation.pieces[sent.pieces :])
        sent.tokens, sent.pieces = len(generation.token_ids), len(generation.pieces)
        output_ids = new_ids if self.incremental else list(generation.token_ids)
        return {"text": sent.text, "output_ids": output_ids, "meta_info": meta}

    def _prompt_columns(self, generation: Generation, query: LogprobQuery) -> Columns:
        if query.prompt_start is None:
            return {}
        steps = generation.prompt_logprobs
        first, *rest = generation.request.prompt_ids[query.prompt_start - 1 :][: len(steps) + 1]
        columns = self._columns("input", query, rest, steps)
        unscored = {"input_token_logprobs": self._entries([None], [first])[0]}
        return {name: [unscored.get(name), *values] for name, values in columns.items()}

    def _columns(
        self, side: str, query: LogprobQuery, token_ids: list[int], steps: Sequence[TokenLogprobs]
    ) -> Columns:
        columns = {f"{side}_token_logprobs": self._entries((s.sampled for s in steps), token_ids)}
        if query.top:
            columns[f"{side}_top_logprobs"] = [self._entries(s.top, s.top_ids) for s in steps]
        if ids := query.token_ids:
            columns[f"{side}_token_ids_logprobs"] = [self._entries(s.requested, ids) for s in steps]
        return columns

    def _entries(self, logprobs: Iterable[float | None], ids: Iterable[int]) -> list[Any]:
        texts = self.logprob_texts
        return [
            [logprob, i, texts and texts.token_bytes(i).decode(errors="replace")]
            for logprob, i in zip(logprobs, ids, strict=True)
        ]


def _meta(generation: Generation) -> dict[str, Any]:
    meta: dict[str, Any] = {
        "id": generation.request.rid,
        "finish_reason": _finish_reason(generation),
        "prompt_tokens": len(generation.request.prompt_ids),
        "completion_tokens": len(generation.token_ids),
        "cached_tokens": generation.cached_tokens,
        "cached_tokens_details": {
            "device": generation.cached_tokens - generation.host_tokens,
            "host": generation.host_tokens,
        },
        "weight_version": generation.weight_version,
        "num_retractions": generation.preemptions,
        "dp_rank": generation.route.group,
    }
    if generation.finish:
        meta["e2e_latency"] = generation.seconds
    if generation.finish and generation.request.experts_from is not None:
        meta["routed_experts"] = b64encode(generation.routed_experts).decode()
    if generation.verifications:
        meta["spec_verify_ct"] = generation.verifications
        meta["spec_accept_length"] = generation.verified_tokens / generation.verifications
    return meta


def _finish_reason(generation: Generation) -> dict[str, Any] | None:
    finish = generation.finish
    if finish is None:
        return None
    if finish.kind == "stop":
        return {"type": "stop", "matched": finish.matched}
    if finish.kind == "length":
        return {"type": "length", "length": len(generation.token_ids)}
    return {"type": "abort", "message": "aborted on request", "status_code": None}
