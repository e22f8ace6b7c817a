"""The gated activation of an MLP."""

import triton
import triton.language as tl
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.kernels.triton.launching import await_inputs, launch_options
from model_executor.specs.mlp import Activation

BLOCK = 1024


@triton.jit
def gate_factor(x, ACTIVATION: tl.constexpr):
    """The activation of `x`, divided by `x`."""
    if ACTIVATION == "gelu":  # (1 + tanh(y)) / 2 is the sigmoid of 2y.
        x = 1.5957691216057308 * (x + 0.044715 * x * x * x)
    return tl.sigmoid(x)


@triton.jit
def gated_product(gate, up, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr):
    """The activation of `gate`, times `up`. LIMIT, if not None, caps `gate` and clamps `up`."""
    if LIMIT is not None:
        gate, up = tl.minimum(gate, LIMIT), tl.maximum(tl.minimum(up, LIMIT), -LIMIT)
    if ACTIVATION == "swiglu_oai":
        product = gate * tl.sigmoid(1.702 * gate) * (up + 1)
    else:
        product = gate * (gate_factor(gate, ACTIVATION) * up)
    return product


@triton.jit
def _activate_and_mul(
    gate_up_ptr, out_ptr, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr
):
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up_ptr + row * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up_ptr + (row * 2 + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + columns, gate * gate_factor(gate, ACTIVATION) * up, inside)


def silu_and_mul(gate_up: Tensor) -> Tensor:
    """silu(gate) * up, from `gate_up`, [rows, 2 * width], to [rows, width]."""
    return _launch(gate_up, "silu")


def gelu_and_mul(gate_up: Tensor) -> Tensor:
    """The same with GELU, in its tanh form."""
    return _launch(gate_up, "gelu")


def _launch(gate_up: Tensor, activation: Activation) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _activate_and_mul[(rows, ceil_div(width, BLOCK))](
        gate_up_ptr=gate_up, out_ptr=out,
        WIDTH=width, ACTIVATION=activation, BLOCK=BLOCK,
        **launch_options(overlap=True),
    )  # fmt: skip
    return out
