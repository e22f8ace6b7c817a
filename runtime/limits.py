"""Checks a request against the running model, before it can reach a rank."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from model_executor.models.spec import Canvas
from runtime.errors import RequestError, no_tokenizer
from runtime.request import GenerationRequest, SeededRead
from scheduler.requests import MAX_STOP_TOKEN_IDS, RequestSpec, Sampling

GREEDY_BELOW = 1e-5
MAX_READ_CANDIDATES = 128
# In one call: tokens times the logprobs that each carries.
MAX_PROMPT_LOGPROBS = 2**22
MAX_OUTPUT_LOGPROBS = 2**25


def check_ids(token_ids: Collection[int], vocab_size: int, field: str) -> None:
    for extreme in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= extreme < vocab_size:
            raise RequestError(
                f"token id {extreme} is outside the vocabulary, 0 to {vocab_size - 1}", field
            )


@dataclass(frozen=True)
class RequestLimits:
    vocab_size: int
    context_length: int
    pool_tokens: int
    group_count: int
    max_queued: int
    eos_token_ids: frozenset[int]
    has_tokenizer: bool
    canvas: Canvas | None

    def check_all(
        self, requests: Sequence[GenerationRequest], first_id: int, seeds: random.Random
    ) -> list[RequestSpec]:
        """Each choice takes an id. Requests with one grammar get one key for it."""
        specs, grammar_keys, prompt_logprobs, output_logprobs = [], dict[str, int](), 0, 0
        for request in requests:
            spec = self._check(request, first_id, seeds.getrandbits(64))
            if request.grammar is not None:
                key = grammar_keys.setdefault(request.grammar.text, len(grammar_keys))
                spec = replace(spec, grammar=key)
            if query := spec.logprobs:
                each, length = request.choices * query.width, len(spec.prompt_ids)
                prompt_logprobs += each * max(length - (query.prompt_start or length), 0)
                output_logprobs += each * spec.max_new_tokens
            specs.append(spec)
            first_id += request.choices
        for count, most, field in (
            (prompt_logprobs, MAX_PROMPT_LOGPROBS, requests[0].names.prompt),
            (output_logprobs, MAX_OUTPUT_LOGPROBS, requests[0].names.max_tokens),
        ):
            if count > most:
                raise RequestError(f"{count} logprobs exceed the {most} allowed a call", field)
        return specs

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
        if request.steering:
            self._check_ids(request.steering.biases, f"{names.sampling}logit_bias")
        if request.grammar and request.min_tokens:
            raise RequestError("a grammar decides where the output may end", names.min_tokens)
        if request.grammar and not self.eos_token_ids:
            raise RequestError("needs a model with an end-of-sequence id", request.grammar.field)
        ignore_eos = request.ignore_eos and not request.grammar  # Nothing can follow its end.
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
            steering=request.steering,
        )

    def _check_read(self, request: GenerationRequest, read: SeededRead) -> int:
        """Returns how many of the canvas's tokens are wanted."""
        names, canvas = request.names, self.canvas
        seed = f"{names.read}.diffusion_seed_canvas"
        if canvas is None:
            raise RequestError("reads need a diffusion model, and this one is causal", seed)
        length, mask, wanted = canvas.length, canvas.mask_id, request.max_tokens or 0
        candidates = request.logprobs.token_ids if request.logprobs else ()
        greedy = "a read is greedy, so leave this unset"
        rules = [
            (
                len(read.canvas) == length,
                seed,
                f"needs exactly {length} ids, not {len(read.canvas)}",
            ),
            (mask in read.canvas, seed, f"needs at least one mask, which is id {mask}"),
            (
                read.stated_length in (None, length),
                f"{names.read}.diffusion_canvas_length",
                f"must be {length}",
            ),
            (0 < wanted <= length, names.max_tokens, f"a read needs it set, to at most {length}"),
            (not request.temperature, f"{names.sampling}temperature", "a read is greedy, so use 0"),
            (request.top_p == 1, f"{names.sampling}top_p", greedy),
            (request.top_k <= 0, f"{names.sampling}top_k", greedy),
            (not request.min_p, f"{names.sampling}min_p", greedy),
            (request.seed is None, names.seed, greedy),
            (
                not (request.steering and request.steering.biases),
                f"{names.sampling}logit_bias",
                greedy,
            ),
            (not request.grammar, request.grammar and request.grammar.field, greedy),
            (not request.min_tokens, names.min_tokens, "a read does not stop early"),
            (not request.stop, names.stop, "a read does not stop early"),
            (not request.stop_token_ids, names.stop_token_ids, "a read does not stop early"),
            (
                len(candidates) <= MAX_READ_CANDIDATES,
                names.logprob_token_ids,
                f"a read takes at most {MAX_READ_CANDIDATES}",
            ),
            (mask not in candidates, names.logprob_token_ids, "the mask is not a candidate"),
        ]
        for holds, field, rule in rules:
            if not holds:
                raise RequestError(rule, field)
        self._check_ids(read.canvas, seed)
        self._room(request, at_least=length)
        return wanted

    def _room(self, request: GenerationRequest, at_least: int) -> tuple[int, str]:
        """How many tokens fit after the prompt, and what sets that."""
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
        return request.max_tokens or 1  # A request always draws a token, wanted or not.

    def _check_ids(self, token_ids: Collection[int], field: str) -> None:
        check_ids(token_ids, self.vocab_size, field)
