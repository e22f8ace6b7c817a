"""What goes into the scheduler, and what comes out of it."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from scheduler.cache.prefix_key import Salt

# The device keeps this many stop ids for each request, to enforce `min_new_tokens`.
MAX_STOP_TOKEN_IDS = 64
MAX_BIASES = 1024


class Sampling(msgspec.Struct, frozen=True, array_like=True):
    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # 64 bits, unsigned.


class LogitAdjustments(msgspec.Struct, frozen=True, array_like=True):
    """Changes to the logits before a draw."""

    repetition: float = 1.0  # Penalises the tokens of the prompt and of the output.
    presence: float = 0.0  # `presence` and `frequency` penalise only the output's tokens.
    frequency: float = 0.0
    biases: dict[int, float] = {}


class LogprobQuery(msgspec.Struct, frozen=True, array_like=True):
    """Which logprobs to report beside that of each sampled token."""

    top: int = 0
    token_ids: tuple[int, ...] = ()
    prompt_start: int | None = None  # The first position to score in the prompt. Never 0.

    @property
    def width(self) -> int:
        """How many logprobs each position carries."""
        return 1 + self.top + len(self.token_ids)


class Source(msgspec.Struct, frozen=True, array_like=True):
    """What a prefill server holds of a prompt, for a decode server to pull."""

    page_count: int
    cached_tokens: int  # As the prefill server found them.
    host_tokens: int


class RequestSpec(msgspec.Struct, frozen=True, array_like=True):
    """A validated request: it fits the context and, alone, the pool."""

    id: int
    prompt_ids: list[int]
    max_new_tokens: int
    sampling: Sampling = Sampling()
    min_new_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()
    logprobs: LogprobQuery | None = None
    canvas: tuple[int, ...] = ()  # For a canvas read, which outputs its first tokens, unmasked.
    adjustments: LogitAdjustments | None = None
    grammar: int | None = None  # A key into the grammars that were submitted with the request.
    call_id: int | None = None  # Shared by a call's requests. None makes it a call by itself.
    priority: int = 0  # A higher one goes first. A call's requests all have the same.
    salt: Salt = ()
    experts_from: int | None = None  # The first position whose routed experts are wanted.
    lends: bool = False  # After its one token, it keeps its pages until it is aborted.
    source: Source | None = None

    def choice(self, index: int) -> "RequestSpec":
        """The request for one of a prompt's `n` choices. All of them share `prompt_ids`."""
        seed = (self.sampling.seed + index) % 2**64
        sampling = replace(self.sampling, seed=seed)
        return replace(self, id=self.id + index, sampling=sampling, lends=self.lends and not index)


class TokenLogprobs(msgspec.Struct, frozen=True, array_like=True):
    sampled: float
    top_ids: list[int]
    top: list[float]
    requested: list[float]  # For `LogprobQuery.token_ids`.


class Progress(msgspec.Struct, array_like=True, gc=False):
    """One new token of a request."""

    request_id: int
    token_id: int
    logprobs: TokenLogprobs | None
    finish: Literal["stop", "length"] | None
    cached_tokens: int
    preemptions: int
    place_in_round: int | None  # Its index among one verification's tokens. None without a draft.
    prompt_logprobs: list[TokenLogprobs] | None = None  # Sent with the first token only.
    host_tokens: int = 0  # How many of `cached_tokens` came from the host tier.
    routed_experts: bytes = b""  # Of the positions before this token that no progress has covered.
    is_lending: bool = False  # The request has ended, but keeps its pages.
