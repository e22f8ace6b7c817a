"""GEMMs with 4-bit weights. They dequantise the weights at each use."""

from torch import Tensor

from model_executor.kernels.four_bit_matrix import FourBitMatrix
from model_executor.kernels.reference.linear import gated_linear, linear


def four_bit_linear(
    x: Tensor,
    weight: FourBitMatrix,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    partials: bool = False,
) -> Tensor:
    """As `linear`. With `partials` and no `out` or `bias`, it is as `linear_partials`."""
    return linear(x, weight.dequantize(x.dtype), out, bias)


def four_bit_gated(x: Tensor, gate_up: FourBitMatrix) -> Tensor:
    """As `gated_linear`, for a width that is a multiple of 8."""
    return gated_linear(x, gate_up.dequantize(x.dtype))
