"""The gated activation of an MLP."""

from torch import Tensor
from torch.nn.functional import gelu, silu

from model_executor.specs.mlp import Activation


def gated_product(gate_up: Tensor, activation: Activation, limit: float | None = None) -> Tensor:
    """The gate's activation times up, from `gate_up`, [rows, 2 * width], to [rows, width]."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "swiglu_oai":
        product = gate * (1.702 * gate).sigmoid() * (up + 1)
    else:
        product = (silu(gate) if activation == "silu" else gelu(gate, approximate="tanh")) * up
    return product.to(gate_up.dtype)


def silu_and_mul(gate_up: Tensor) -> Tensor:
    return gated_product(gate_up, "silu")


def gelu_and_mul(gate_up: Tensor) -> Tensor:
    return gated_product(gate_up, "gelu")
