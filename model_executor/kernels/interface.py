"""The kernels that a model is built with, and the types that they share.

`reference/` has each kernel in plain torch, with the docstring that defines it. The CPU runs those,
and the tests hold the GPU's kernels in `triton/` to them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from model_executor.kernels.compressed import Compressor, Entries, Recent, StreamGate, WindowHeads
from model_executor.kernels.four_bit_matrix import FourBitMatrix
from model_executor.kernels.fp8_matrix import Fp8Heads, Fp8Matrix
from model_executor.specs.block import PagedState
from model_executor.specs.experts import Routing
from model_executor.specs.mlp import Activation

PREFILL_TILE_TOKENS = 64
Matrix = Tensor | Fp8Matrix | FourBitMatrix


class Tokens(NamedTuple):
    """A step's tokens as int32 [tokens] columns: decodes, then prefill chunks, then padding."""

    ids: Tensor
    positions: Tensor
    kv_slots: Tensor  # page * page_size + offset

    @classmethod
    def like(cls, column: Tensor) -> "Tokens":
        return cls(torch.empty_like(column), torch.empty_like(column), torch.empty_like(column))

    def first(self, count: int) -> "Tokens":
        return Tokens(*(column[:count] for column in self))


class SlotTokens(Protocol):
    """What a kernel with per-request state reads of a forward's batch."""

    @property
    def tokens(self) -> Tokens: ...

    @property
    def request_indices(self) -> Tensor: ...

    @property
    def snapshots(self) -> Tensor | None: ...


class LayerCache(NamedTuple):
    """One `PagedState`'s part of the KV pool. A latent cache's values have no columns.

    Each page is contiguous. Only a latent cache's pages are sure to be adjacent.
    """

    keys: Tensor  # [pages, heads, page_size, key dim]
    values: Tensor  # [pages, heads, page_size, value dim]
    scales: Tensor | None = None  # For FP8 pages: a float32 factor for keys, and one for values.
    table: int = 0  # The page table that lists its pages.

    @property
    def page_stride(self) -> int:
        """The distance from one page to the next, in heads."""
        return self.keys.stride(0) // self.keys.shape[2:].numel()


class Query(NamedTuple):
    """An attention layer's queries. The first three fields are [tokens, heads, columns]."""

    main: Tensor
    tail: Tensor | None = None  # For a latent cache: the part for the keys' rotary columns.
    bias: Tensor | None = None  # Column d is added to the scaled score of the key d positions back.
    sinks: Tensor | None = None  # float32 [heads]: one more score, of a key with a value of zero.


# attend(query, cache, out) fills the rows of `out` for the tokens that it was planned for.
Attend = Callable[[Query, LayerCache, Tensor], None]


class IndexQuery(NamedTuple):
    """What a sparse layer's indexer scores the cached keys with."""

    heads: Tensor  # [tokens, heads, dim]
    weights: Tensor  # [tokens, heads]


# score(query, cache, out) fills the rows of `out` for the tokens that it was planned for.
Score = Callable[[IndexQuery, LayerCache, Tensor], None]


class QueryTiles(NamedTuple):
    """Runs of consecutive tokens, each within one request. A run may be empty."""

    starts: Tensor  # [tiles + 1] token indices.
    width: int  # The most tokens in a tile.
    request_indices: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    page_table: Tensor  # [request indices, pages]
    bidirectional: bool = False  # If set, a token also sees the later tokens of its tile.


class HeadLayout(NamedTuple):
    """One kind of attention layer, as this rank sees it."""

    query_heads: int
    cache: PagedState
    dtype: torch.dtype
    scale: float
    window: int | None
    fp8_cache: bool = False
    # Only a latent cache gives these, since its kernel is chosen by them.
    page_size: int = 1
    tail_dim: int = 0  # The keys' rotary columns.

    def first_key(self, position: int) -> int:
        """The first position that a query sees. Pages before it may belong to other requests."""
        return 0 if self.window is None else max(position - self.window + 1, 0)


class ExpertWeights(NamedTuple):
    """This rank's experts, which are numbered from `first`. Both matrices have one format."""

    first: int
    gate_up: Matrix  # [experts, 2, width, hidden]
    down: Matrix  # [experts, hidden, width]
    choice_bias: Tensor | None  # [all of the model's experts]
    activation: Activation = "silu"
    gains: Tensor | None = None  # [experts]: a float32 factor on each one's output.
    limit: float | None = None  # The gate is capped at it, and up is clamped to plus or minus it.
    gate_up_bias: Tensor | None = None  # [experts, 2, width]
    down_bias: Tensor | None = None  # [experts, hidden]. It does not go with `gains`.


class DeltaInputs(NamedTuple):
    """A step's inputs to a gated delta net. Each field is [tokens, ...], but for the last two.

    A token's query, key and value lie in one row, and so do its two gates.
    """

    query: Tensor  # [tokens, key heads, key dim], before it is normalised.
    key: Tensor  # Likewise.
    value: Tensor  # [tokens, value heads, value dim]
    strength: Tensor  # [tokens, value heads]: b, whose sigmoid is the update's weight.
    time_step: Tensor  # [tokens, value heads]: a, which sets the decay.
    request_indices: Tensor
    positions: Tensor
    snapshots: Tensor | None
    log_rate: Tensor  # [value heads]: A_log.
    time_bias: Tensor  # [value heads]: dt_bias.

    @property
    def row_size(self) -> int:
        """Not a stride, since torch picks any stride for a view of one row."""
        return 2 * self.key.shape[1:].numel() + self.value.shape[1:].numel()


class DeltaState(NamedTuple):
    """A gated delta net's slot state, in float32.

    An update cannot be undone, so those of tokens that may yet be rejected are kept pending. A
    head's record holds its matrix, [key dim, value dim], then the number of tokens that the matrix
    has taken, then each pending update's key, value and decay.
    """

    records: Tensor  # [state slots, value heads, record size]
    most_pending: int


class DeltaBlocks(NamedTuple):
    """Prefill chunks, cut into blocks of tokens. A token with a snapshot ends its block."""

    starts: Tensor  # [blocks] token indices.
    lengths: Tensor  # [blocks]
    first_blocks: Tensor  # [chunks + 1]


class Linear(Protocol):
    def __call__(
        self, x: Tensor, weight: Tensor, out: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor: ...


class Fp8Linear(Protocol):
    def __call__(
        self, x: Tensor, weight: Fp8Matrix, out: Tensor | None = None, partials: bool = False
    ) -> Tensor: ...


class FourBitLinear(Protocol):
    def __call__(
        self,
        x: Tensor,
        weight: FourBitMatrix,
        out: Tensor | None = None,
        bias: Tensor | None = None,
        partials: bool = False,
    ) -> Tensor: ...


@dataclass(frozen=True, kw_only=True)
class Kernels:
    """No field has a default, so a suite that lacks a kernel fails when it is imported."""

    # Norms and activations.
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    add_rms_norm: Callable[[Tensor, Tensor, Tensor, float, float], Tensor]
    mean_squares: Callable[[Tensor, int, tuple[int, int]], Tensor]
    norm_by_means: Callable[[Tensor, int, Tensor, Tensor, float], None]
    silu_and_mul: Callable[[Tensor], Tensor]
    gelu_and_mul: Callable[[Tensor], Tensor]
    mul_by_sigmoid: Callable[[Tensor, Tensor], None]
    gate_rows: Callable[[Tensor, Tensor, Tensor], None]
    norm_heads: Callable[[Tensor, Tensor | None, Tensor | None, float], None]
    # GEMMs with unquantised weights.
    linear: Linear
    linear_partials: Callable[[Tensor, Tensor], Tensor]
    gated_linear: Callable[[Tensor, Tensor], Tensor]
    per_head: Callable[[Tensor, Tensor, Tensor], None]
    # GEMMs with FP8 weights.
    fp8_linear: Fp8Linear
    fp8_mlp: Callable[[Fp8Matrix, Fp8Matrix, Tensor, Tensor | None, bool], Tensor]
    fp8_per_head: Callable[[Tensor, Fp8Heads, Tensor], None]
    # GEMMs with 4-bit weights.
    four_bit_linear: FourBitLinear
    four_bit_gated: Callable[[Tensor, FourBitMatrix], Tensor]
    # Experts, in any format.
    mix_experts: Callable[
        [Tensor, Tensor, Tensor, Routing, ExpertWeights, Tensor | None, Tensor], None
    ]
    choose_experts: Callable[[Tensor, Tensor, Routing, Tensor | None], tuple[Tensor, Tensor]]
    pack_routed: Callable[[Tensor, Tensor, Tensor, Routing, ExpertWeights], Tensor]
    mix_routed: Callable[[Tensor, int, Routing, ExpertWeights, Tensor | None, Tensor], None]
    # Mixers.
    rope_and_store: Callable[
        [Tensor, Tokens, Tensor | None, LayerCache, Tensor | None, float], None
    ]
    rope_and_store_latent: Callable[
        [Tensor, Tensor, Tokens, Tensor, LayerCache, Tensor, float, bool], None
    ]
    plan_paged_attention: Callable[[QueryTiles, HeadLayout], Attend]
    attend_expanded: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, float], None]
    convolve: Callable[[Tensor, Tensor, Tensor, SlotTokens, int, bool], Tensor]
    delta_by_token: Callable[[DeltaInputs, DeltaState, int | Tensor, Tensor], None]
    delta_by_block: Callable[[DeltaInputs, DeltaState, DeltaBlocks, Tensor], None]
    # Sparse attention.
    rope_and_store_index: Callable[
        [Tensor, Tensor, Tokens, Tensor, LayerCache, Tensor, float, bool], None
    ]
    plan_index_scores: Callable[[QueryTiles, int], Score]
    choose_keys: Callable[[Tensor, Tensor, Tensor, Tensor, int, Tensor], None]
    # As `plan_paged_attention`, where tile t is token t alone, and has row t of a page table whose
    # pages are single KV slots.
    plan_chosen_attention: Callable[[QueryTiles, HeadLayout], Attend]
    # DeepSeek-V4.
    mix_streams: Callable[[Tensor | None, Tensor, Tensor, StreamGate], Tensor]
    norm_and_turn: Callable[[Tensor, Tensor, Tensor, Tensor | None, float], None]
    compress: Callable[[Recent, Tensor, Compressor, Tensor], None]
    attend_compressed: Callable[[Tensor, Recent, Entries | None, WindowHeads, Tensor], None]
    keep_recent: Callable[[Recent, Tensor, int, Tensor | None, int], None]
    score_experts: Callable[[Tensor, Tensor, Tensor | None], None]
    # The request table, and sampling.
    prepare_tokens: Callable[
        [Tensor, Tensor, Tensor | None, Tensor, int, Tokens, Tensor | None], None
    ]
    accept_tokens: Callable[[Tensor, Tensor, Tensor, int, bool], None]
    adjust_logits: Callable[
        [Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor
    ]
    sample: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]
