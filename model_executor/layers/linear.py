"""Linear layers that hold one rank's slice of their checkpoint tensors."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from model_executor.batch import Batch
from model_executor.kernels.reference.suite import Kernels
from model_executor.layers.context import LayerContext


class Part(NamedTuple):
    """`span` of the `size` features of the checkpoint's module `name`."""

    name: str
    size: int
    span: range

    @classmethod
    def of_heads(cls, name: str, count: int, own: range, dim: int) -> "Part":
        return cls(name, count * dim, range(own.start * dim, own.stop * dim))

    @classmethod
    def whole(cls, name: str, size: int) -> "Part":
        return cls(name, size, range(size))


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    kernels: Kernels

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self.kernels.linear(x, self.weight, out, self.bias)

    def into_norm(self, x: Tensor) -> Tensor:
        """For a result that goes straight to `add_rms_norm`, which can finish its sum."""
        return self(x) if self.bias is not None else self.kernels.linear_terms(x, self.weight)

    def gated(self, x: Tensor) -> Tensor:
        """The first half of the outputs, activated, times the second."""
        if self.bias is None:
            return self.kernels.gated_linear(x, self.weight)
        return self.kernels.silu_and_mul(self(x))


def project_attention(out: Linear, attended: Tensor, context: LayerContext, batch: Batch) -> Tensor:
    """The heads' results through their output layer, summed over the group."""
    x, exchange = attended.flatten(1), batch.exchange
    if context.placement.attention.parts == 1 and not context.model.conv_taps:
        return out.into_norm(x)
    return exchange.reduce_group(out(x, exchange.partial_sum_buffer(len(x))))


def column_parallel(
    context: LayerContext, inputs: int, parts: Sequence[Part], bias: bool = False
) -> Linear:
    """Several layers over the same input, fused, each split by its outputs."""
    weights, sizes = context.weights, [len(part.span) for part in parts]
    biases = weights.allocate(sum(sizes)) if bias else None
    linear = Linear(weights.allocate(sum(sizes), inputs), biases, context.kernels)
    for part, rows in zip(parts, linear.weight.split(sizes), strict=True):
        weights.bind(f"{part.name}.weight", (part.size, inputs), rows, part.span)
    if linear.bias is not None:
        for part, values in zip(parts, linear.bias.split(sizes), strict=True):
            weights.bind(f"{part.name}.bias", (part.size,), values, part.span, kind="bias")
    return linear


def row_parallel(context: LayerContext, part: Part, outputs: int, bias: bool = False) -> Linear:
    """A layer split by its inputs. The ranks' results must be summed, so only one has the bias."""
    weights = context.weights
    weight = weights.allocate(outputs, len(part.span))
    weights.bind(f"{part.name}.weight", (outputs, part.size), weight, range(outputs), part.span)
    if bias and part.span.start == 0:
        return Linear(
            weight, weights.whole(f"{part.name}.bias", outputs, kind="bias"), context.kernels
        )
    if bias:
        weights.expect(f"{part.name}.bias", (outputs,))
    return Linear(weight, None, context.kernels)
