"""A generation request as every route states it, and its checks against the running model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runtime.errors import RequestError
from scheduler.requests import MAX_STOP_TOKEN_IDS, LogprobQuery, RequestSpec, Sampling

GREEDY_BELOW = 1e-5


class FieldNames(NamedTuple):
    """What the client called these fields, for error messages."""

    prompt: str
    max_tokens: str = "max_tokens"
    min_tokens: str = "min_tokens"
    stop: str = "stop"
    stop_token_ids: str = "stop_token_ids"
    logprob_token_ids: str = "logprob_token_ids"


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    rid: str
    names: FieldNames
    prompt_ids: list[int]
    choices: int
    max_tokens: int | None
    default_max_tokens: int | None  # If `max_tokens` is unset: this, or all the room there is.
    min_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    stop: Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    keep_stop: bool
    skip_special_tokens: bool
    logprobs: LogprobQuery | None
    group: int | None = None


@dataclass(frozen=True)
class RequestLimits:
    vocab_size: int
    context_length: int
    pool_tokens: int
    group_count: int
    eos_token_ids: frozenset[int]
    has_tokenizer: bool

    def check(self, request: GenerationRequest, request_id: int, spare_seed: int) -> RequestSpec:
        names = request.names
        max_tokens = self._max_tokens(request)
        if request.min_tokens > max_tokens:
            raise RequestError(f"exceeds {names.max_tokens}, {max_tokens}", names.min_tokens)
        self._check_ids(request.prompt_ids, names.prompt)
        self._check_ids(request.stop_token_ids, names.stop_token_ids)
        logprobs = request.logprobs
        if logprobs is not None:
            self._check_ids(logprobs.token_ids, names.logprob_token_ids)
            logprobs = LogprobQuery(min(logprobs.top, self.vocab_size), logprobs.token_ids)
        if request.stop and not self.has_tokenizer:
            raise RequestError("needs a tokenizer, and --skip-tokenizer-init is set", names.stop)
        if request.group is not None and request.group >= self.group_count:
            raise RequestError(f"must be below {self.group_count}", "routed_dp_rank")
        stop_ids = {*request.stop_token_ids, *(() if request.ignore_eos else self.eos_token_ids)}
        if len(stop_ids) > MAX_STOP_TOKEN_IDS:
            raise RequestError(
                f"at most {MAX_STOP_TOKEN_IDS} are allowed, the model's own included",
                names.stop_token_ids,
            )
        sampling = Sampling(
            request.temperature if request.temperature >= GREEDY_BELOW else 0.0,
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
        )

    def _max_tokens(self, request: GenerationRequest) -> int:
        length, names = len(request.prompt_ids), request.names
        if not length:
            raise RequestError("the prompt is empty", names.prompt)
        limit, limiter = min(
            (self.context_length, "the context length"), (self.pool_tokens, "the whole KV pool")
        )
        room = limit - length
        if room < 1:
            raise RequestError(
                f"{length} prompt tokens leave no room for output: {limiter} is {limit} tokens",
                names.prompt,
            )
        if request.max_tokens is None:
            return min(max(request.default_max_tokens or room, request.min_tokens), room)
        if request.max_tokens > room:
            raise RequestError(
                f"{length} prompt tokens and {request.max_tokens} new ones do not fit: {limiter} "
                f"is {limit} tokens, which leaves {room}",
                names.max_tokens,
            )
        return request.max_tokens

    def _check_ids(self, token_ids: Sequence[int], name: str) -> None:
        for extreme in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= extreme < self.vocab_size:
                raise RequestError(
                    f"token id {extreme} is outside the vocabulary, 0 to {self.vocab_size - 1}",
                    name,
                )
