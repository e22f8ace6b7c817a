"""A request and its call, while a scheduler holds them."""

from collections import OrderedDict
from dataclasses import dataclass, field

from scheduler.cache.prefix_key import PrefixKey, Salt
from scheduler.cache.radix_cache import Match
from scheduler.config import SchedulerConfig
from scheduler.requests import LogitAdjustments, RequestSpec, TokenLogprobs
from scheduler.step_plan import PADDING_INDEX, Admission, ExpertRead, Scoring


@dataclass(slots=True, eq=False)
class Call:
    """The requests that one client sent together: a batch's prompts, and each prompt's choices."""

    id: int
    priority: int
    waiting: OrderedDict[int, "Request"] = field(default_factory=OrderedDict)
    running: dict[int, "Request"] = field(default_factory=dict)  # In order of admission.
    running_limit: int | None = None


@dataclass(slots=True, eq=False)
class Request:
    spec: RequestSpec
    call: Call
    token_ids: list[int]  # The prompt, then the confirmed output.
    key: PrefixKey  # Reads `token_ids`.
    max_length: int
    is_deferred: bool  # Its tokens are drawn after a step's graph, rather than in it.
    unscored: range  # Prompt positions whose logprobs no plan has asked for yet.
    experts_from: int | None  # The first position whose routed experts it has yet to report.
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    turn: int = 0  # Numbers requests from 1, as each becomes the first of its call to wait.
    request_index: int = PADDING_INDEX
    prefilled: int = 0  # Tokens that were cached, or that some plan's chunk has covered.
    prefill_end: int = 0  # How many tokens it had when it was last admitted.
    unconfirmed: int = 0  # Steps in flight that sample tokens for it.
    cached_tokens: int = 0  # Prompt tokens that were cached when it was first admitted.
    preemptions: int = 0
    ended: bool = False

    # Only `CacheManager` writes the fields below.
    match: Match = field(default_factory=Match)  # Its cached prefix, while it waits.
    pages: list[int] = field(default_factory=list)
    reserved_tokens: int = 0  # How many tokens fit in its pages.
    shared_pages: int = 0  # How many of its first pages are in the radix tree.
    snapshot_pages: tuple[int, ...] = ()  # The prefixes, in pages, whose slot state is to be kept.
    awaited_batch: int = 0  # The copies that bring its prefix from the host, while they run.
    host_tokens: int = 0  # How many of its `cached_tokens` came from the host.
    is_pulling: bool = False  # A prefill server's pages are being written into its own.

    @classmethod
    def of(cls, spec: RequestSpec, call: Call, config: SchedulerConfig) -> "Request":
        length = len(spec.prompt_ids)
        first_scored = spec.logprobs.prompt_start if spec.logprobs else None
        return cls(
            spec,
            call,
            token_ids=spec.prompt_ids,
            key=PrefixKey(spec.prompt_ids, config.page_size, config.lookahead, spec.salt),
            max_length=length + spec.max_new_tokens,
            is_deferred=spec.adjustments is not None or spec.grammar is not None,
            unscored=range(first_scored or length, length),
            experts_from=spec.experts_from,
        )

    @property
    def is_running(self) -> bool:
        return self.request_index != PADDING_INDEX

    @property
    def is_parked(self) -> bool:
        """Whether it has its pages, but takes no part in a step until they have been filled."""
        return self.awaited_batch > 0 or self.is_pulling

    @property
    def is_pinned(self) -> bool:
        """Whether a transfer between servers needs its pages, so that it cannot be preempted."""
        return self.is_pulling or (self.spec.lends and not self.tokens_to_prefill)

    @property
    def tokens_to_prefill(self) -> int:
        """What is left of a running request's prefill."""
        return self.prefill_end - self.prefilled

    def enter_epoch(self, epoch: Salt) -> None:
        """From now on, this waiting request shares prefixes only within `epoch`."""
        if (salt := (*self.spec.salt, *epoch)) != self.key.salt:
            self.key = PrefixKey(self.token_ids, self.key.page_size, self.key.lookahead, salt)
            self.match = Match()

    def start(self, request_index: int, cached_tokens: int) -> None:
        """Take a request index, to prefill whatever follows the cached tokens."""
        self.request_index = request_index
        self.prefilled = cached_tokens
        self.prefill_end = len(self.token_ids)
        if not self.preemptions:
            self.cached_tokens = cached_tokens
            # The choices of one prompt share its list while they wait, to save memory.
            self.token_ids = self.key.token_ids = list(self.token_ids)

    def admission(self, snapshot: int, mask_id: int) -> Admission:
        spec = self.spec
        length, max_length = len(self.token_ids), self.max_length
        banned_ids = spec.stop_token_ids if spec.min_new_tokens else ()
        banned_until = len(spec.prompt_ids) + spec.min_new_tokens
        if spec.canvas:
            # The device starts a step at a request's last token, so the canvas's first token
            # counts as that one. No position of the canvas may draw the mask token.
            length += 1
            max_length = length + len(spec.canvas)
            banned_ids, banned_until = (mask_id,), max_length
        return Admission(
            request_index=self.request_index,
            pages=list(self.pages),
            length=length,
            max_length=max_length,
            sampling=spec.sampling,
            banned_ids=banned_ids,
            banned_until=banned_until,
            snapshot=snapshot,
            canvas=spec.canvas,
            adjustments=(spec.adjustments or LogitAdjustments()) if self.is_deferred else None,
            prompt_length=len(spec.prompt_ids),
        )

    def take_scoring(self, start: int, end: int) -> Scoring | None:
        """The prompt logprobs that the chunk from `start` to `end` yields. Each is taken once."""
        scored = range(self.unscored.start, min(end + 1, self.unscored.stop))
        if not scored or self.spec.logprobs is None:
            return None
        self.unscored = self.unscored[len(scored) :]
        next_ids = self.token_ids[scored.start : scored.stop]
        return Scoring(scored.start - 1 - start, next_ids, self.spec.logprobs)

    def expert_read(self, is_decoding: bool, rows_per_request: int) -> ExpertRead:
        """The positions that precede any token which the step being planned may sample."""
        assert self.experts_from is not None
        known = len(self.token_ids)
        if not is_decoding:
            return ExpertRead(self.request_index, self.experts_from, known)
        longest = min(known + self.unconfirmed * rows_per_request, self.max_length)
        return ExpertRead(self.request_index, known - 1, longest - 1)

    def cacheable_length(self, unread_tail: int) -> int:
        """How many of its first tokens have KV that another request may reuse."""
        # A canvas's KV depends on later tokens, so only the prompt before it is kept.
        if self.prefilled < self.prefill_end or self.spec.canvas:
            return self.prefilled
        # No model has read the last token, and a draft may not have read some before it.
        return max(self.prefilled, len(self.token_ids) - 1 - unread_tail)


class Outputs(list[tuple[Request, range]]):
    """A plan's requests, each with the indices of its tokens among those that the step samples."""

    def __init__(self) -> None:
        # The requests whose prompts the step scores, each with its number of logprobs.
        self.scored: list[tuple[Request, int]] = []
        # The requests whose routed experts it reads, each with the first position that is read.
        self.expert_starts: dict[Request, int] = {}

    def add(self, request: Request, count: int) -> None:
        start = self[-1][1].stop if self else 0
        self.append((request, range(start, start + count)))
