"""A step as plain data, which a leader sends to its followers and each hands to its executor."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import msgspec

from distributed.agreement import BatchCounts
from scheduler.requests import LogitAdjustments, LogprobQuery, Sampling, TokenLogprobs

# Padding reads and writes this request index and this page. No request is ever given them.
PADDING_INDEX = 0
PADDING_PAGE = 0
# Stands for a sampled token that followed a rejected proposal, or lay past the length limit.
NO_TOKEN = -1
# Stands for a snapshot's state slot where there is no snapshot.
NO_SNAPSHOT = 0


class Admission(msgspec.Struct, frozen=True, array_like=True):
    """Everything that is written to a request's table entry when it is admitted."""

    request_index: int
    pages: list[int]
    length: int  # The request's tokens so far.
    max_length: int
    sampling: Sampling
    banned_ids: tuple[int, ...]
    banned_until: int  # The first position at which a banned id may be emitted.
    snapshot: int = NO_SNAPSHOT  # The state slot to restore the request's slot state from.
    canvas: tuple[int, ...] = ()
    adjustments: LogitAdjustments | None = None  # Set if tokens are drawn after the graph.
    prompt_length: int = 0


class NewPage(msgspec.Struct, frozen=True, array_like=True):
    request_index: int
    index: int  # In the request's page table.
    page: int


class PageRun(msgspec.Struct, frozen=True, array_like=True):
    """Consecutive new entries of one of a request's layer tables."""

    request_index: int
    table: int
    index: int
    pages: tuple[int, ...]


class Pool(IntEnum):
    """What a copy between the device and the host tier moves."""

    PAGES = 0  # Pages of table 0: token ids and, if there are no layer tables, all KV.
    LAYER_PAGES = 1
    STATES = 2  # State slots.


class Copies(msgspec.Struct, frozen=True, array_like=True):
    pool: Pool
    device: list[int]
    host: list[int]  # The host's slot for each of the device's pages or state slots.


class CopyBatch(msgspec.Struct, frozen=True, array_like=True):
    """Copies that run beside a step: after the earlier steps, and the stores before the loads."""

    number: int
    stores: list[Copies]
    loads: list[Copies]


class Scoring(msgspec.Struct, frozen=True, array_like=True):
    """Asks for prompt logprobs: the chunk's token at `offset + i` predicts `next_ids[i]`."""

    offset: int
    next_ids: list[int]
    query: LogprobQuery


class Deferral(msgspec.Struct, frozen=True, array_like=True):
    """A request whose tokens are drawn after the graph, for logit adjustments or a grammar."""

    request_index: int
    index: int  # Where its first token lies among the step's sampled tokens.
    count: int
    grammar: int | None  # The request's id if it has a grammar, which finds its matcher.


class ExpertRead(msgspec.Struct, frozen=True, array_like=True):
    """Asks for the routed experts of a request's positions, as they are after the step."""

    request_index: int
    start: int
    end: int


class PrefillChunk(msgspec.Struct, frozen=True, array_like=True):
    request_index: int
    start: int  # The position of its first token.
    token_ids: list[int]
    samples: bool  # The chunk ends the prefill, so its last token yields a new one.
    snapshots: dict[int, int] = {}  # Maps a length to the slot for a snapshot at that length.
    scoring: Scoring | None = None
    next_id: int | None = None  # With a lookahead, the token after a chunk that samples none.

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class StepPlan(msgspec.Struct, array_like=True):
    """Tokens are sampled for the decoding requests' rows, the ending chunks, then the canvases."""

    admissions: list[Admission] = []
    new_pages: list[NewPage] = []
    decode_indices: list[int] = []
    chunks: list[PrefillChunk] = []
    canvas_indices: list[int] = []
    logprobs: dict[int, LogprobQuery] = {}  # By index among the sampled tokens.
    deferrals: list[Deferral] = []
    speculates: bool = True  # If not, a draft proposes nothing, and only reads the step's tokens.
    page_runs: list[PageRun] = []
    copies: CopyBatch | None = None
    awaited_batch: int = 0  # The step runs after the copies of all batches up to this one.
    expert_reads: list[ExpertRead] = []
    # By request id: the pages that a prefill server is to fill, or that this one is to lend. Each
    # rank says when it has run the step, since the transfer must not begin before.
    handovers: dict[int, list[int]] = {}

    @property
    def counts(self) -> BatchCounts:
        return BatchCounts(
            len(self.decode_indices),
            sum(len(chunk.token_ids) for chunk in self.chunks),
            len(self.canvas_indices),
        )


class StepResult(NamedTuple):
    token_ids: list[int]
    logprobs: dict[int, TokenLogprobs]
    prompt_logprobs: Sequence[TokenLogprobs] = ()  # For each chunk's `scoring`, in turn.
    routed_experts: Sequence[Any] = ()  # For each of `expert_reads`, an array by position.
