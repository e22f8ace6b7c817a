"""MLA that attends only to the tokens that an indexer chooses, as in DeepSeek-V3.2 and GLM-5."""

import msgspec
from msgspec.structs import asdict

from distributed.topology import Placement
from model_executor.specs.attention import LatentAttentionSpec
from model_executor.specs.block import DecodeCost, KeyReads, PagedState
from model_executor.specs.parameters import Parameter, norm

MOST_CHOSEN = 4096  # A top-k keeps four scores for each choice in one program's registers.
# Scores are made for as many tokens at a time as fit this many float32 values: 256 MiB.
MOST_SCORES = 2**26
INDEXER = "self_attn.indexer"


class Indexer(msgspec.Struct, frozen=True):
    """Scores every earlier token by a small key of its own, and chooses the `top_k` best."""

    heads: int
    dim: int
    top_k: int
    interleaved_rope: bool

    def __post_init__(self) -> None:
        if self.top_k > MOST_CHOSEN:
            raise ValueError(f"index_topk is {self.top_k}, and the most is {MOST_CHOSEN}")

    @property
    def reads(self) -> KeyReads:
        return KeyReads(self.dim, 2 * self.heads * self.dim)

    def activation_values(self, tokens: int) -> int:
        """Choices and scores take 32 bits, so each counts as two values."""
        return tokens * (self.heads * self.dim + 2 * self.top_k) + 2 * MOST_SCORES


class _ChosenKeysSpec(LatentAttentionSpec, frozen=True):
    indexer: Indexer

    def __post_init__(self) -> None:
        if self.indexer.dim < self.rope_dim:
            raise ValueError("index_head_dim must be at least qk_rope_head_dim")

    def decode_cost(self, placement: Placement) -> DecodeCost:
        (latents,) = super().decode_cost(placement).key_reads
        return DecodeCost(key_reads=[latents._replace(most=self.indexer.top_k)])


class SparseAttentionSpec(_ChosenKeysSpec, frozen=True):
    """Every rank holds the whole indexer, so a group's ranks choose alike with no message."""

    def parameters(self, hidden: int, placement: Placement) -> list[Parameter]:
        assert self.query_rank is not None
        heads, dim = self.indexer.heads, self.indexer.dim
        queries = heads * dim
        return [
            *super().parameters(hidden, placement),
            *self.column_linear(f"{INDEXER}.wq_b", queries, self.query_rank, range(queries)),
            *self.column_linear(f"{INDEXER}.wk", dim, hidden, range(dim)),
            norm(f"{INDEXER}.k_norm.weight", dim),
            Parameter(f"{INDEXER}.k_norm.bias", (dim,), kind="bias"),
            # The FP8 releases leave this unquantised, though their configs do not say so.
            Parameter(f"{INDEXER}.weights_proj.weight", (heads, hidden)),
        ]

    def paged_states(self, placement: Placement) -> list[PagedState]:
        return [self.cache, PagedState(1, self.indexer.dim, 0)]

    def activation_values(
        self, hidden: int, placement: Placement, tokens: int, gathered_rows: int
    ) -> int:
        own = self.indexer.activation_values(tokens)
        return own + super().activation_values(hidden, placement, tokens, gathered_rows)

    def decode_cost(self, placement: Placement) -> DecodeCost:
        return DecodeCost(key_reads=[*super().decode_cost(placement).key_reads, self.indexer.reads])


class SharedChoiceSpec(_ChosenKeysSpec, frozen=True):
    """A layer with no indexer, which attends to what the last layer with one chose."""

    @property
    def chooser(self) -> SparseAttentionSpec:
        """The spec under which a step's plan, and so the choice, is found."""
        return SparseAttentionSpec(**asdict(self.without_formats()))
