"""The route-independent form of a generation request."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runtime.chat.sections import Opening
from scheduler.cache.prefix_key import Salt
from scheduler.requests import LogitAdjustments, LogprobQuery


class FieldNames(NamedTuple):
    """The names that a route gives to a request's fields, for use in error messages."""

    prompt: str
    max_tokens: str = "max_tokens"
    min_tokens: str = "min_tokens"
    stop: str = "stop"
    stop_token_ids: str = "stop_token_ids"
    logprob_token_ids: str = "logprob_token_ids"
    seed: str = "seed"
    read: str = "vllm_xargs"
    sampling: str = ""  # The prefix of sampling fields such as `temperature`.


class Grammar(NamedTuple):
    text: str  # The grammar in llguidance's Lark syntax.
    field: str  # The request field that asked for the grammar, for error messages.


class SeededRead(NamedTuple):
    canvas: list[int]
    stated_length: int | None


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    rid: str
    names: FieldNames
    prompt_ids: list[int]
    choices: int
    max_tokens: int | None  # With 0, the prompt is scored and nothing is generated.
    default_max_tokens: int | None  # Used if `max_tokens` is unset. None fills the context.
    min_tokens: int
    temperature: float | None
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
    read: SeededRead | None
    group: int | None = None
    priority: int = 0  # A higher one goes first, whichever way the flags count.
    salt: Salt = ()
    experts_from: int | None = None  # The first position whose routed experts are wanted.
    adjustments: LogitAdjustments | None = None
    grammar: Grammar | None = None
    kept_ids: frozenset[int] = frozenset()  # Special tokens left in the text for the reply parser.
    starts_text: bool = False  # The output is a text of its own, and does not continue the prompt.
    opening: Opening | None = None  # Set if the output may think first, which no stop string ends.

    @property
    def prompt_logprobs(self) -> int:
        """How many prompt logprobs each choice reports."""
        if self.logprobs is None or self.logprobs.prompt_start is None:
            return 0
        return max(len(self.prompt_ids) - self.logprobs.prompt_start, 0) * self.logprobs.width
