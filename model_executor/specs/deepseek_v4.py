"""DeepSeek-V4's own blocks: compressed attention, and experts that a token's id may choose."""

from typing import ClassVar

from distributed.topology import Placement
from model_executor.specs.block import BlockSpec, DecodeCost, KeyReads, PagedState, SlotState
from model_executor.specs.experts import ExpertsSpec
from model_executor.specs.mlp import MlpNames
from model_executor.specs.parameters import Parameter, norm
from model_executor.specs.sparse_attention import Indexer

COMPRESSOR, INDEXER, INDEX_COMPRESSOR = "attn.compressor", "attn.indexer", "attn.indexer.compressor"


class CompressedAttentionSpec(BlockSpec, frozen=True):
    """Attends to a window of tokens, and to an entry for each whole group of `ratio` tokens.

    One vector is the key and the value for all heads. The window is slot state, and so are the
    projections of the tokens that a later entry will pool. Entries are paged, and a page holds
    whole groups. With an indexer, a token sees only the chosen entries, and an entry pools the
    previous group too. Only the heads are split, by whole output groups.
    """

    heads: int
    dim: int
    query_rank: int
    groups: int
    group_rank: int
    window: int
    ratio: int  # 0 for a layer with only the window.
    indexer: Indexer | None

    @property
    def compressors(self) -> dict[str, int]:
        """The size of an entry, by the module that makes it."""
        own = {COMPRESSOR: self.dim} if self.ratio else {}
        return own | ({INDEX_COMPRESSOR: self.indexer.dim} if self.indexer else {})

    @property
    def pooled_groups(self) -> int:
        return 2 if self.indexer else 1

    def own_heads(self, placement: Placement) -> range:
        return placement.attention.span(self.heads)

    def parameters(self, hidden: int, placement: Placement) -> list[Parameter]:
        def whole(module: str, outputs: int, inputs: int) -> list[Parameter]:
            return self.column_linear(module, outputs, inputs, range(outputs))

        shard = placement.attention
        queries, lows = self.heads * self.dim, self.groups * self.group_rank
        parameters = [
            *whole("attn.wq_a", self.query_rank, hidden),
            norm("attn.q_norm.weight", self.query_rank),
            *self.column_linear("attn.wq_b", queries, self.query_rank, shard.span(queries)),
            *whole("attn.wkv", self.dim, hidden),
            norm("attn.kv_norm.weight", self.dim),
            Parameter(
                "attn.attn_sink", (self.heads,), (self.own_heads(placement),), "bias", float32=True
            ),
            *self.column_linear("attn.wo_a", lows, queries // self.groups, shard.span(lows)),
            *self.row_linear("attn.wo_b", hidden, lows, shard.span(lows)),
        ]
        # The releases leave the matrices below unquantised, though their configs do not say so.
        for module, dim in self.compressors.items():
            width = self.pooled_groups * dim
            parameters += [
                Parameter(f"{module}.wkv.weight", (width, hidden)),
                Parameter(f"{module}.wgate.weight", (width, hidden)),
                Parameter(f"{module}.ape", (self.ratio, width), kind="bias", float32=True),
                norm(f"{module}.norm.weight", dim),
            ]
        if indexer := self.indexer:
            parameters.append(Parameter(f"{INDEXER}.weights_proj.weight", (indexer.heads, hidden)))
            parameters += whole(f"{INDEXER}.wq_b", indexer.heads * indexer.dim, self.query_rank)
        return parameters

    def paged_states(self, placement: Placement) -> list[PagedState]:
        """Each token of a group has an equal part of the room for its entry."""
        return [PagedState(1, dim // self.ratio, 0) for dim in self.compressors.values()]

    def slot_states(self, hidden: int, placement: Placement, draft_steps: int) -> list[SlotState]:
        """Rings by position, with room for proposals that are then rejected."""
        states = [SlotState(self.window + draft_steps, self.dim)]
        if self.ratio:
            states.append(SlotState(self.pooled_groups * self.ratio + draft_steps, self.projected))
        return states

    @property
    def projected(self) -> int:
        """The values and gates that all its compressors have for a token."""
        return 2 * self.pooled_groups * sum(self.compressors.values())

    def page_multiple(self) -> int:
        return self.ratio or 1

    def rope_index(self) -> int:
        return 1 if self.ratio else 0

    def split_problem(self, placement: Placement) -> str | None:
        if self.groups % (parts := placement.attention.parts):
            return f"attention's {self.groups} output groups cannot be split {parts} ways"
        return None

    def activation_values(
        self, hidden: int, placement: Placement, tokens: int, gathered_rows: int
    ) -> int:
        queries = len(self.own_heads(placement)) * self.dim
        own = tokens * (2 * queries + self.projected + self.groups * self.group_rank)
        return own + (self.indexer.activation_values(tokens) if self.indexer else 0)

    def decode_cost(self, placement: Placement) -> DecodeCost:
        flops = 4 * len(self.own_heads(placement)) * self.dim
        reads = [KeyReads(self.dim, flops, self.window)]
        if self.ratio:
            most = self.indexer.top_k if self.indexer else None
            reads.append(KeyReads(self.dim, flops, most, self.ratio))
        if self.indexer:
            reads.append(self.indexer.reads._replace(tokens_per_key=self.ratio))
        return DecodeCost(key_reads=reads, rewrites_slot_states=False)


def expert_names(module: str) -> MlpNames:
    return MlpNames(f"{module}.w1", f"{module}.w3", f"{module}.w2")


class SoftplusExpertsSpec(ExpertsSpec, frozen=True):
    """A score is the root of its logit's softplus. `limit` holds for the shared expert too."""

    hashed_ids: int = 0  # If set, a table has the experts for each of this many token ids.

    shared_names: ClassVar[MlpNames] = expert_names("ffn.shared_experts")

    def routes_before_gather(self, placement: Placement) -> bool:
        if self.hashed_ids:  # A rank knows only its own group's token ids.
            return placement.world.parts > placement.attention.parts
        return super().routes_before_gather(placement)

    def parameters(self, hidden: int, placement: Placement) -> list[Parameter]:
        parameters = super().parameters(hidden, placement)
        if self.hashed_ids:
            shape = self.hashed_ids, self.routing.top_k
            parameters.append(Parameter(f"{self.router}.tid2eid", shape, kind="integers"))
        return parameters
