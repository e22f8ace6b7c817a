"""MiniMax-M2's attention."""

from distributed.topology import Placement
from model_executor.specs.attention import AttentionSpec, features
from model_executor.specs.block import DecodeCost
from model_executor.specs.parameters import Parameter


class JointNormAttentionSpec(AttentionSpec, frozen=True):
    """One RMS norm spans all the query heads, and another all the key heads."""

    def parameters(self, hidden: int, placement: Placement) -> list[Parameter]:
        dim, own_heads = self.head_dim, self.heads(placement.attention)
        norms = [
            Parameter(
                f"self_attn.{name}_norm.weight", (count * dim,), (features(own, dim),), "norm"
            )
            for name, count, own in zip(
                "qk", (self.query_heads, self.kv_heads), own_heads, strict=True
            )
        ]
        return super().parameters(hidden, placement) + norms

    def decode_cost(self, placement: Placement) -> DecodeCost:
        """The ranks sum a float32 mean square for each of the two norms."""
        return super().decode_cost(placement)._replace(summed_row_bytes=2 * 4)
