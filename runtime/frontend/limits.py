"""Checks a request against the running model, before it can reach a rank."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from model_executor.specs.model import Canvas
from runtime.errors import RequestError, batch_item, no_tokenizer
from runtime.frontend.read_rules import check_read
from runtime.frontend.request import GenerationRequest, SeededRead
from scheduler.requests import MAX_STOP_TOKEN_IDS, RequestSpec, Sampling

GREEDY_BELOW = 1e-5
# The most logprobs in one call, counted as tokens times the logprobs that each token carries.
MAX_PROMPT_LOGPROBS = 2**22
MAX_OUTPUT_LOGPROBS = 2**24
MAX_CALL_BIASES = 2**19


def check_ids(token_ids: Collection[int], vocab_size: int, field: str) -> None:
    for extreme in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= extreme < vocab_size:
            raise RequestError(
                f"token id {extreme} is outside the vocabulary, 0 to {vocab_size - 1}", field
            )


def check_total(count: int, most: int, things: str, field: str) -> None:
    if count > most:
        raise RequestError(f"{count} {things} exceed the {most} allowed a call", field)


@dataclass(frozen=True)
class RequestLimits:
    vocab_size: int
    context_length: int
    pool_tokens: int  # The longest request that a group's KV pool holds.
    group_count: int
    max_queued: int
    eos_token_ids: frozenset[int]
    has_tokenizer: bool
    canvas: Canvas | None
    caps_calls: bool = True

    def check_all(
        self, requests: Sequence[GenerationRequest], first_id: int, seeds: random.Random
    ) -> list[RequestSpec]:
        """Check a call's requests. Each choice takes an id, and equal grammars share a key."""
        names = requests[0].names
        biases = sum(
            one.choices * len(one.adjustments.biases) for one in requests if one.adjustments
        )
        self._check_total(biases, MAX_CALL_BIASES, "biases", f"{names.sampling}logit_bias")
        scores = sum(one.choices * one.prompt_logprobs for one in requests)
        self._check_total(scores, MAX_PROMPT_LOGPROBS, "logprobs", names.prompt)
        specs: list[RequestSpec] = []
        grammar_keys: dict[str, int] = {}
        output_logprobs = 0
        request_id = first_id
        for index, request in enumerate(requests):
            with batch_item(index):
                spec = self._check(request, request_id, seeds.getrandbits(64))
            spec = replace(spec, call_id=first_id, priority=request.priority, salt=request.salt)
            if request.grammar is not None:
                key = grammar_keys.setdefault(request.grammar.text, len(grammar_keys))
                spec = replace(spec, grammar=key)
            if spec.logprobs:
                output_logprobs += request.choices * spec.logprobs.width * spec.max_new_tokens
            specs.append(spec)
            request_id += request.choices
        self._check_total(output_logprobs, MAX_OUTPUT_LOGPROBS, "logprobs", names.max_tokens)
        return specs

    def _check_total(self, count: int, most: int, things: str, field: str) -> None:
        if self.caps_calls:
            check_total(count, most, things, field)

    def _check(self, request: GenerationRequest, request_id: int, spare_seed: int) -> RequestSpec:
        names = request.names
        max_tokens = (
            self._check_read(request, request.read) if request.read else self._max_tokens(request)
        )
        if request.min_tokens > max_tokens:
            raise RequestError(f"exceeds {names.max_tokens}, {max_tokens}", names.min_tokens)
        self._check_ids(request.prompt_ids, names.prompt)
        self._check_ids(request.stop_token_ids, names.stop_token_ids)
        logprobs = request.logprobs
        if logprobs is not None:
            self._check_ids(logprobs.token_ids, names.logprob_token_ids)
            logprobs = replace(logprobs, top=min(logprobs.top, self.vocab_size))
        if request.stop and not self.has_tokenizer:
            raise no_tokenizer(names.stop)
        if request.group is not None and request.group >= self.group_count:
            raise RequestError(f"must be below {self.group_count}", "routed_dp_rank")
        if request.read:
            canvas = tuple(request.read.canvas)
            return RequestSpec(
                request_id, request.prompt_ids, max_tokens, logprobs=logprobs, canvas=canvas
            )
        if (request.experts_from or 0) > (length := len(request.prompt_ids)):
            raise RequestError(f"exceeds the prompt's {length} tokens", "routed_experts_start_len")
        if request.adjustments:
            self._check_ids(request.adjustments.biases, f"{names.sampling}logit_bias")
        if request.grammar and request.min_tokens:
            raise RequestError("a grammar decides where the output may end", names.min_tokens)
        if request.grammar and not self.eos_token_ids:
            raise RequestError("needs a model with an end-of-sequence id", request.grammar.field)
        # No token can follow the end of a grammar, so such a request always stops there.
        ignore_eos = request.ignore_eos and not request.grammar
        stop_ids = {*request.stop_token_ids, *(() if ignore_eos else self.eos_token_ids)}
        if len(stop_ids) > MAX_STOP_TOKEN_IDS:
            raise RequestError(
                f"at most {MAX_STOP_TOKEN_IDS} are allowed, the model's own included",
                names.stop_token_ids,
            )
        temperature = 1.0 if request.temperature is None else request.temperature
        sampling = Sampling(
            temperature if temperature >= GREEDY_BELOW else 0.0,
            request.top_k if 0 < request.top_k < self.vocab_size else 0,
            request.top_p,
            request.min_p,
            (spare_seed if request.seed is None else request.seed) % 2**64,
        )
        return RequestSpec(
            request_id,
            request.prompt_ids,
            max_tokens,
            sampling,
            request.min_tokens,
            tuple(stop_ids),
            logprobs,
            adjustments=request.adjustments,
            experts_from=request.experts_from,
        )

    def _check_read(self, request: GenerationRequest, read: SeededRead) -> int:
        """Returns how many of the canvas's tokens are wanted."""
        check_read(request, read, self.canvas)
        self._check_ids(read.canvas, f"{request.names.read}.diffusion_seed_canvas")
        self._room(request, at_least=len(read.canvas))
        return request.max_tokens or 0

    def _room(self, request: GenerationRequest, at_least: int) -> tuple[int, str]:
        """How many tokens fit after the prompt, and the limit behind that, in words."""
        length = len(request.prompt_ids)
        if not length:
            raise RequestError("the prompt is empty", request.names.prompt)
        limit, limiter = min(
            (self.context_length, "the context length"), (self.pool_tokens, "the whole KV pool")
        )
        reason = f"{limiter} is {limit} tokens"
        if limit - length < at_least:
            raise RequestError(
                f"{length} prompt tokens leave no room for {at_least} more: {reason}",
                request.names.prompt,
            )
        return limit - length, reason

    def _max_tokens(self, request: GenerationRequest) -> int:
        room, reason = self._room(request, at_least=1)
        if request.max_tokens is None:
            return min(max(request.default_max_tokens or room, request.min_tokens), room)
        if request.max_tokens > room:
            raise RequestError(
                f"{len(request.prompt_ids)} prompt tokens and {request.max_tokens} new ones do not "
                f"fit: {reason}, which leaves {room}",
                request.names.max_tokens,
            )
        return request.max_tokens or 1  # With 0, one token is still drawn, and then dropped.

    def _check_ids(self, token_ids: Collection[int], field: str) -> None:
        check_ids(token_ids, self.vocab_size, field)
