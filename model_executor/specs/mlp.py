"""Gated MLPs, which ranks split by width."""

from typing import ClassVar, Literal, NamedTuple

from distributed.topology import Placement, Shard, ceil_div
from model_executor.specs.block import BlockSpec
from model_executor.specs.parameters import Parameter, WeightFormat, norm

# GELU is in its tanh form. Only experts have "swiglu_oai": gate * sigmoid(1.702 * gate) * (up + 1).
Activation = Literal["silu", "gelu", "swiglu_oai"]


class MlpNames(NamedTuple):
    """The checkpoint's modules for one gated MLP."""

    gate: str
    up: str
    down: str

    @classmethod
    def under(cls, module: str) -> "MlpNames":
        return cls(f"{module}.gate_proj", f"{module}.up_proj", f"{module}.down_proj")


class GatedSpec(BlockSpec, frozen=True, kw_only=True):
    """A block that is made of gated MLPs."""

    activation: Activation = "silu"

    def own_width(self, names: MlpNames, width: int, shard: Shard) -> range:
        """A rank's part of an MLP. A format may need whole blocks, so sizes can be uneven."""
        alignment = self._strictest_format(names).split_alignment
        if alignment == 1:
            return shard.width_span(width)
        blocks = shard.span(ceil_div(width, alignment))
        return range(width)[blocks.start * alignment : blocks.stop * alignment]

    def gated_parameters(
        self, names: MlpNames, hidden: int, width: int, shard: Shard, bias: bool = False
    ) -> list[Parameter]:
        own = self.own_width(names, width, shard)
        return [
            *self.column_linear(names.gate, width, hidden, own, bias),
            *self.column_linear(names.up, width, hidden, own, bias),
            *self.row_linear(names.down, hidden, width, own, bias),
        ]

    def width_problem(self, names: MlpNames, width: int, parts: int) -> str | None:
        if width < parts:
            return f"MLPs of width {width} cannot be split {parts} ways"
        strictest = self._strictest_format(names)
        if ceil_div(width, strictest.split_alignment) < parts:
            return f"splitting MLPs of width {width} {parts} ways would cut {strictest.split_unit}"
        return None

    def _strictest_format(self, names: MlpNames) -> WeightFormat:
        return max(map(self.format_of, names), key=lambda one: one.split_alignment)


class MlpSpec(GatedSpec, frozen=True):
    width: int
    bias: bool = False
    learned_scale: bool = False  # The output is multiplied by one stored number.

    names: ClassVar[MlpNames] = MlpNames.under("mlp")
    # An MLP that is not split takes at most this many rows at a time, to bound its activations.
    max_rows: ClassVar[int] = 4096

    def parameters(self, hidden: int, placement: Placement) -> list[Parameter]:
        shard = placement.dense_mlp
        parameters = self.gated_parameters(self.names, hidden, self.width, shard, self.bias)
        if self.learned_scale:
            parameters.append(norm("mlp.global_scale", 1))
        return parameters

    def split_problem(self, placement: Placement) -> str | None:
        return self.width_problem(self.names, self.width, placement.dense_mlp.parts)

    def activation_values(
        self, hidden: int, placement: Placement, tokens: int, gathered_rows: int
    ) -> int:
        shard = placement.dense_mlp
        rows = gathered_rows if shard.parts > 1 else min(tokens, self.max_rows)
        return 3 * len(shard.width_span(self.width)) * rows
