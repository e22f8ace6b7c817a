"""GEMMs with FP8 weights. They dequantise the weights, and do not quantise the activations."""

from torch import Tensor

from model_executor.kernels.fp8_matrix import Fp8Heads, Fp8Matrix
from model_executor.kernels.reference.linear import gated_linear, linear, per_head, rows_by_head


def fp8_linear(
    x: Tensor, weight: Fp8Matrix, out: Tensor | None = None, partials: bool = False
) -> Tensor:
    """Multiply `x`, [rows, inputs], by `weight`, [outputs, inputs], giving [rows, outputs].

    With `partials` and no `out`, the result may be split-K partials, as from `linear_partials`.
    """
    return linear(x, weight.dequantize(x.dtype), out)


def fp8_mlp(
    gate_up: Fp8Matrix,
    down: Fp8Matrix,
    x: Tensor,
    out: Tensor | None = None,
    partials: bool = False,
) -> Tensor:
    """A gated MLP from `x`, [rows, hidden], with the result of `fp8_linear`. `out` may be `x`.

    `gate_up` is [2 * width, hidden] and `down` is [hidden, width], where the width is a whole
    number of scale blocks, if the matrices have blocks.
    """
    return fp8_linear(gated_linear(x, gate_up.dequantize(x.dtype)), down, out)


def fp8_per_head(x: Tensor, weights: Fp8Heads, out: Tensor) -> None:
    """Multiply `x`, [tokens, heads, inputs], by head into `out`, [tokens, heads, outputs]."""
    per_head(x, dequantize_heads(x, weights), out)


def dequantize_heads(x: Tensor, weights: Fp8Heads) -> Tensor:
    """The weights as [heads, inputs, outputs], in the dtype of `x`, [tokens, heads, inputs]."""
    matrix, rows, rows_are_inputs = weights
    return rows_by_head(matrix.dequantize(x.dtype), x.shape[1], rows, rows_are_inputs)
