"""Grouped-query attention and multi-head latent attention."""

from typing import ClassVar

from distributed.topology import Placement, Shard, can_split_heads, split_heads
from model_executor.specs.block import BlockSpec, DecodeCost, KeyReads, PagedState
from model_executor.specs.parameters import Parameter, norm

# MLA prefill expands at most this many keys at once, for this many heads: 320 MiB for DeepSeek.
# A default step's chunks fit in one KV chunk, with room for their padding.
KV_CHUNK_KEYS, EXPANDED_HEADS = 10240, 64
SINKS = "self_attn.sinks"


class AttentionSpec(BlockSpec, frozen=True):
    """Grouped-query attention over paged keys and values."""

    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # Visible tokens, the query's own included.
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    sinks: bool = False  # Each head has one more, learned score, whose value is zero.

    # FlashInfer cannot serve a kind of attention that adds a bias to its scores.
    biases_scores: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.query_heads % self.kv_heads or self.head_dim % 2:
            raise ValueError("the KV heads must divide the query heads, and have an even size")

    @property
    def projected(self) -> str:
        """Which of `q_proj`, `k_proj` and `v_proj` it has."""
        return "qkv"

    def heads(self, shard: Shard) -> tuple[range, range]:
        """A rank's query heads and KV heads."""
        return split_heads(self.query_heads, self.kv_heads, shard)

    def parameters(self, hidden: int, placement: Placement) -> list[Parameter]:
        dim = self.head_dim
        own_queries, own_keys = (features(own, dim) for own in self.heads(placement.attention))
        queries, keys = self.query_heads * dim, self.kv_heads * dim
        parameters = [
            *self.column_linear("self_attn.q_proj", queries, hidden, own_queries, self.qkv_bias),
            *self.column_linear("self_attn.k_proj", keys, hidden, own_keys, self.qkv_bias),
            *self.column_linear("self_attn.v_proj", keys, hidden, own_keys, self.qkv_bias),
            *self.row_linear("self_attn.o_proj", hidden, queries, own_queries, self.out_bias),
        ]
        if self.qk_norm:
            parameters += [norm(f"self_attn.{name}_norm.weight", dim) for name in "qk"]
        if self.sinks:
            own = self.heads(placement.attention)[:1]
            parameters.append(Parameter(SINKS, (self.query_heads,), own, "bias", float32=True))
        return parameters

    def cache(self, placement: Placement) -> PagedState:
        """The keys and values that it attends to."""
        _, kv_heads = self.heads(placement.attention)
        return PagedState(len(kv_heads), self.head_dim, self.head_dim, self.window)

    def paged_states(self, placement: Placement) -> list[PagedState]:
        return [self.cache(placement)]

    def decode_cost(self, placement: Placement) -> DecodeCost:
        query_heads, _ = self.heads(placement.attention)
        flops = 4 * len(query_heads) * self.head_dim
        return DecodeCost(key_reads=[KeyReads(self.cache(placement).width, flops, self.window)])

    def split_problem(self, placement: Placement) -> str | None:
        return _heads_problem(self.query_heads, self.kv_heads, placement.attention.parts)


class LatentAttentionSpec(BlockSpec, frozen=True):
    """Multi-head latent attention (MLA): all heads share one cached vector a token."""

    query_heads: int
    query_rank: int | None
    latent_dim: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    scale: float
    interleaved_rope: bool

    def own_heads(self, shard: Shard) -> range:
        return shard.span(self.query_heads)

    def parameters(self, hidden: int, placement: Placement) -> list[Parameter]:
        heads, own = self.query_heads, self.own_heads(placement.attention)

        def whole(module: str, outputs: int) -> list[Parameter]:
            return self.column_linear(f"self_attn.{module}", outputs, hidden, range(outputs))

        def per_head(module: str, dim: int, inputs: int) -> list[Parameter]:
            name = f"self_attn.{module}"
            return self.column_linear(name, heads * dim, inputs, features(own, dim))

        query_dim = self.nope_dim + self.rope_dim
        if self.query_rank is None:
            query = per_head("q_proj", query_dim, hidden)
        else:
            query = [
                *whole("q_a_proj", self.query_rank),
                norm("self_attn.q_a_layernorm.weight", self.query_rank),
                *per_head("q_b_proj", query_dim, self.query_rank),
            ]
        own_values = features(own, self.value_dim)
        return [
            *query,
            *whole("kv_a_proj_with_mqa", self.latent_dim + self.rope_dim),
            norm("self_attn.kv_a_layernorm.weight", self.latent_dim),
            *per_head("kv_b_proj", self.nope_dim + self.value_dim, self.latent_dim),
            *self.row_linear("self_attn.o_proj", hidden, heads * self.value_dim, own_values),
        ]

    @property
    def cache(self) -> PagedState:
        return PagedState(1, self.latent_dim + self.rope_dim, 0)

    def paged_states(self, placement: Placement) -> list[PagedState]:
        return [self.cache]

    def activation_values(
        self, hidden: int, placement: Placement, tokens: int, gathered_rows: int
    ) -> int:
        heads, head_dim = len(self.own_heads(placement.attention)), self.nope_dim + self.value_dim
        expanded = min(tokens, KV_CHUNK_KEYS) * min(heads, EXPANDED_HEADS) * head_dim
        return tokens * heads * (head_dim + self.rope_dim) + expanded

    def decode_cost(self, placement: Placement) -> DecodeCost:
        heads = len(self.own_heads(placement.attention))
        flops = 2 * heads * (2 * self.latent_dim + self.rope_dim)
        return DecodeCost(key_reads=[KeyReads(self.cache.width, flops)])

    def split_problem(self, placement: Placement) -> str | None:
        return _heads_problem(self.query_heads, self.query_heads, placement.attention.parts)


def features(heads: range, dim: int) -> range:
    """The features that `heads` take, at `dim` each."""
    return range(heads.start * dim, heads.stop * dim)


def _heads_problem(query_heads: int, kv_heads: int, parts: int) -> str | None:
    if can_split_heads(query_heads, kv_heads, parts):
        return None
    return (
        f"{query_heads} query heads and {kv_heads} KV heads cannot be split over an attention "
        f"group of {parts} ranks"
    )
