"""Linear layers that hold one rank's slice of their checkpoint tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from distributed.row_exchange import LayerOutput, ReduceOver, RowExchange
from model_executor.weights.formats.base import Weight
from model_executor.weights.loader import ParameterSet


@dataclass(frozen=True)
class Linear:
    weight: Weight
    bias: Tensor | None

    @classmethod
    def of(cls, parameters: ParameterSet, *modules: str) -> "Linear":
        """One matrix that has the outputs of all `modules`."""
        weight = parameters.matrix(*(f"{module}.weight" for module in modules))
        biases = [f"{module}.bias" for module in modules]
        is_held = biases[0] in parameters and parameters[biases[0]].own_shape[0] > 0
        return cls(weight, parameters.tensor(*biases) if is_held else None)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self.weight.linear(x, out, self.bias)

    def partials(self, x: Tensor) -> Tensor:
        """The outputs, perhaps as split-K partials, for a `LayerOutput` that needs no reduction."""
        return self.weight.linear_partials(x) if self.bias is None else self(x)


@dataclass(frozen=True)
class SideBySide:
    """Layers over the same input that cannot share a matrix."""

    layers: Sequence[Linear]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([layer(x) for layer in self.layers], dim=1)


def fused_linear(parameters: ParameterSet, *modules: str) -> Linear | SideBySide:
    """Several layers over the same input, with their outputs joined, in the fewest matrices."""
    runs = [[modules[0]]]
    for module in modules[1:]:
        previous, weight = (parameters[f"{name}.weight"] for name in (runs[-1][-1], module))
        ends_aligned = previous.own_shape[0] % previous.format.output_alignment == 0
        if not (ends_aligned and previous.format == weight.format):
            runs.append([])
        runs[-1].append(module)
    layers = [Linear.of(parameters, *run) for run in runs]
    return layers[0] if len(layers) == 1 else SideBySide(layers)


class SplitLinear:
    """Several layers over the same input, which are computed together and returned apart."""

    def __init__(self, parameters: ParameterSet, *modules: str) -> None:
        self._joined = fused_linear(parameters, *modules)
        self._sizes = [parameters[f"{module}.weight"].own_shape[0] for module in modules]

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        return torch.split(self._joined(x), self._sizes, dim=1)


def project_heads(projection: Linear, attended: Tensor, exchange: RowExchange) -> LayerOutput:
    """A mixer's output, from this rank's heads' results, [tokens, heads, dim]."""
    x = attended.flatten(1)
    if exchange.groups.attention.size == 1:
        return LayerOutput(projection.partials(x), ReduceOver.NONE)
    return LayerOutput(projection(x, exchange.partial_sum_buffer(len(x))), ReduceOver.GROUP)
