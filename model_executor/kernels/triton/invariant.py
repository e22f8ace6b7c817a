"""Kernels whose result for a token does not depend on the rest of the batch.

Each uses the same tiles for any batch size and never splits a sum, which costs speed.
"""

from dataclasses import replace
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.kernels.triton import (
    activation,
    compressed_attention,
    experts,
    four_bit,
    fp8_heads,
    fp8_linear,
    index_scores,
    paged_attention,
    routed_rows,
)
from model_executor.kernels.triton.launching import launch_options
from model_executor.kernels.triton.suite import TRITON_KERNELS

BLOCK_ROWS, BLOCK_OUT = 64, 64


@triton.jit(do_not_specialize=["row_count"])
def _gemm(
    x_ptr, weight_ptr, bias_ptr, out_ptr, row_count,
    X_ROW: tl.constexpr, X_HEAD: tl.constexpr, WEIGHT_HEAD: tl.constexpr, WEIGHT_IN: tl.constexpr,
    WEIGHT_OUT: tl.constexpr, OUT_ROW: tl.constexpr, OUT_HEAD: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr,
):  # fmt: skip
    """Compute one tile of one head. X_ROW to OUT_HEAD are strides. `per_head` has the shapes."""
    rows = (tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    outputs = (tl.program_id(1).to(tl.int64) * BLOCK_OUT + tl.arange(0, BLOCK_OUT))[None, :]
    head, inputs = tl.program_id(2), tl.arange(0, BLOCK_IN)
    x_ptrs = x_ptr + rows * X_ROW + head * X_HEAD + inputs[None, :]
    weight_ptrs = (
        weight_ptr + head * WEIGHT_HEAD + inputs[:, None] * WEIGHT_IN + outputs * WEIGHT_OUT
    )
    result = tl.zeros([BLOCK_ROWS, BLOCK_OUT], tl.float32)
    for start in range(0, INPUTS, BLOCK_IN):
        inside = start + inputs < INPUTS
        x = tl.load(x_ptrs + start, (rows < row_count) & inside[None, :], 0.0)
        weight = tl.load(
            weight_ptrs + start * WEIGHT_IN, inside[:, None] & (outputs < OUTPUTS), 0.0
        )
        result = tl.dot(x, weight, result, input_precision="ieee")
    if bias_ptr is not None:
        result += tl.load(bias_ptr + outputs, outputs < OUTPUTS).to(tl.float32)
    targets = out_ptr + rows * OUT_ROW + head * OUT_HEAD + outputs
    tl.store(targets, result, (rows < row_count) & (outputs < OUTPUTS))


def per_head(x: Tensor, weights: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
    """Multiply `x`, [tokens, heads, inputs], by `weights`, [heads, inputs, outputs].

    `out` is [tokens, heads, outputs].
    """
    heads, inputs, outputs = weights.shape
    _gemm[(ceil_div(len(x), BLOCK_ROWS), ceil_div(outputs, BLOCK_OUT), heads)](
        x_ptr=x, weight_ptr=weights, bias_ptr=bias, out_ptr=out, row_count=len(x),
        X_ROW=x.stride(0), X_HEAD=x.stride(1), WEIGHT_HEAD=weights.stride(0),
        WEIGHT_IN=weights.stride(1), WEIGHT_OUT=weights.stride(2), OUT_ROW=out.stride(0),
        OUT_HEAD=out.stride(1), INPUTS=inputs, OUTPUTS=outputs, BLOCK_ROWS=BLOCK_ROWS,
        BLOCK_OUT=BLOCK_OUT, BLOCK_IN=256 // x.element_size(),
        **launch_options(overlap=False),
    )  # fmt: skip


def linear(
    x: Tensor, weight: Tensor, out: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """Multiply `x`, [rows, inputs], by `weight`, [outputs, inputs], giving [rows, outputs]."""
    out = x.new_empty(len(x), len(weight)) if out is None else out
    per_head(x[:, None], weight.T[None], out[:, None], bias)
    return out


def gated_linear(x: Tensor, gate_up: Tensor) -> Tensor:
    """silu(gate) * up, [rows, width], of `x`, [rows, inputs], by `gate_up`, [2 * width, inputs]."""
    return activation.silu_and_mul(linear(x, gate_up))


INVARIANT_TRITON_KERNELS = replace(
    TRITON_KERNELS,
    four_bit_gated=partial(four_bit.four_bit_gated, uniform=True),
    four_bit_linear=partial(four_bit.four_bit_linear, uniform=True),
    attend_compressed=partial(compressed_attention.attend_compressed, uniform=True),
    fp8_linear=partial(fp8_linear.fp8_linear, uniform=True),
    fp8_mlp=partial(fp8_linear.fp8_mlp, uniform=True),
    fp8_per_head=partial(fp8_heads.fp8_per_head, uniform=True),
    gated_linear=gated_linear,
    linear=linear,
    linear_partials=linear,
    mix_experts=partial(experts.mix_experts, uniform=True),
    mix_routed=partial(routed_rows.mix_routed, uniform=True),
    per_head=per_head,
    plan_chosen_attention=partial(paged_attention.plan_paged_attention, uniform=True),
    plan_index_scores=partial(index_scores.plan_index_scores, uniform=True),
    plan_paged_attention=partial(paged_attention.plan_paged_attention, uniform=True),
)
