"""Matrix products with a layer's weights, which are [outputs, inputs]."""

import torch
from torch import Tensor

from model_executor.kernels.reference.activation import silu_and_mul


def linear(x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """`out` may be float32 when `x` is not."""
    if out is not None and out.dtype != x.dtype:
        return out.copy_(x @ weight.T)
    return torch.mm(x, weight.T, out=out)


def gated_linear(x: Tensor, gate_up: Tensor) -> Tensor:
    return silu_and_mul(x @ gate_up.T)
