"""Inkling's own blocks: attention biased by distance, and short convolutions."""

from typing import ClassVar

import msgspec

from distributed.topology import Placement
from model_executor.specs.attention import AttentionSpec, features
from model_executor.specs.block import BlockSpec, DecodeCost, SlotState
from model_executor.specs.parameters import Parameter


class RelativeBias(msgspec.Struct, frozen=True):
    dim: int
    extent: int  # Keys further back than this get no bias.
    # Past this many tokens, scores are multiplied by 1 + log_alpha * ln(tokens / log_floor).
    log_floor: int | None = None
    log_alpha: float = 0.0


class InklingAttentionSpec(AttentionSpec, frozen=True, kw_only=True):
    """Keys and values are convolved, and a bias by distance replaces the rotary embedding."""

    relative: RelativeBias
    taps: int

    biases_scores: ClassVar[bool] = True

    def parameters(self, hidden: int, placement: Placement) -> list[Parameter]:
        query_heads, kv_heads = self.heads(placement.attention)
        channels, own = self.kv_heads * self.head_dim, features(kv_heads, self.head_dim)
        dim = self.relative.dim
        return [
            *super().parameters(hidden, placement),
            _convolution("self_attn.k_sconv", channels, own, self.taps),
            _convolution("self_attn.v_sconv", channels, own, self.taps),
            Parameter(
                "self_attn.r_proj.weight",
                (self.query_heads * dim, hidden),
                (features(query_heads, dim),),
            ),
            Parameter("self_attn.rel_logits_proj.proj", (dim, self.relative.extent)),
        ]

    def slot_states(self, hidden: int, placement: Placement, draft_steps: int) -> list[SlotState]:
        _, kv_heads = self.heads(placement.attention)
        return [_input_ring(2 * len(kv_heads) * self.head_dim, self.taps, draft_steps)]

    def activation_values(
        self, hidden: int, placement: Placement, tokens: int, gathered_rows: int
    ) -> int:
        query_heads, _ = self.heads(placement.attention)
        return tokens * len(query_heads) * self.relative.extent


class OutputConvolutionSpec(BlockSpec, frozen=True):
    """A convolution of a mixer's or an MLP's output. Every rank of a group runs it whole."""

    module: str
    taps: int

    def parameters(self, hidden: int, placement: Placement) -> list[Parameter]:
        return [_convolution(self.module, hidden, range(hidden), self.taps)]

    def slot_states(self, hidden: int, placement: Placement, draft_steps: int) -> list[SlotState]:
        return [_input_ring(hidden, self.taps, draft_steps)]

    def decode_cost(self, placement: Placement) -> DecodeCost:
        return DecodeCost(reads_other_rows=True)


def _convolution(module: str, channels: int, own: range, taps: int) -> Parameter:
    return Parameter(f"{module}.conv1d.weight", (channels, 1, taps), (own,), float32=True)


def _input_ring(channels: int, taps: int, draft_steps: int) -> SlotState:
    """A convolution's latest inputs, indexed by position.

    The ring has one extra entry per draft token, so rejected tokens never overwrite live state.
    """
    return SlotState(taps - 1 + draft_steps, channels)
