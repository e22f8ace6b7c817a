"""One tile of a block-scaled GEMM on the FP8 units, for dense layers and experts alike.

Each group of 128 inputs has its own scales, so it is one dot, which is scaled and added in float32.
"""

import triton
import triton.language as tl

from model_executor.kernels.triton.activation import gated_product
from model_executor.kernels.triton.fp8_rows import GROUP, store_group


@triton.jit
def _add_group(total, x, weight, scales, WEIGHTS_LEFT: tl.constexpr):
    if WEIGHTS_LEFT:
        total += tl.dot(weight, tl.trans(x)) * scales[None, :]
    else:
        total += tl.dot(x, tl.trans(weight)) * scales[:, None]
    return total


@triton.jit
def _by_output(pointers, WEIGHTS_LEFT: tl.constexpr):
    values = tl.load(pointers)
    return values[:, None] if WEIGHTS_LEFT else values[None, :]


@triton.jit
def multiply_tile(
    x_ptr, x_scales_ptr, scale_stride, rows, present, matrix_ptr, scales_ptr, bias_ptr, tile,
    first_group, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUPS: tl.constexpr,
    GATED: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_OUT: tl.constexpr, STAGES: tl.constexpr,
    ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, BY_ROW: tl.constexpr,
):  # fmt: skip
    """The tile's result, float32 [BLOCK_ROWS, BLOCK_OUT], summed over GROUPS input groups.

    `x` is laid out as `Fp8Rows`, and `rows` and `present` are [BLOCK_ROWS]. The matrix is
    [OUTPUTS, INPUTS]. If GATED, the up matrix follows the gate matrix, and so do its scales and
    any bias. If BY_ROW, the matrix has a scale for each row, which is applied to the sums.
    """
    all_groups: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    up_scales: tl.constexpr = (OUTPUTS + GROUP - 1) // GROUP * all_groups
    # Hopper's fastest dot needs 64 rows in its left operand.
    weights_left: tl.constexpr = BLOCK_ROWS < 64
    inputs = tl.arange(0, GROUP)[None, :]
    outputs = (tile * BLOCK_OUT + tl.arange(0, BLOCK_OUT)) % OUTPUTS
    x_ptrs = x_ptr + rows[:, None] * (all_groups * GROUP) + inputs
    x_scale_ptrs = x_scales_ptr + tl.where(present, rows, 0)
    weight_ptrs = matrix_ptr + outputs[:, None] * INPUTS + inputs
    # The block's scale is loaded once for each row, since Triton prefetches vectors, not scalars.
    scale_ptrs = scales_ptr + tile * BLOCK_OUT // GROUP * all_groups + tl.zeros_like(rows)
    result = tl.zeros(
        [BLOCK_OUT, BLOCK_ROWS] if weights_left else [BLOCK_ROWS, BLOCK_OUT], tl.float32
    )
    up = tl.zeros_like(result)
    for index in tl.range(GROUPS, num_stages=STAGES):
        group = first_group + index
        start = group * GROUP
        inside = inputs < (GROUP if all_groups * GROUP == INPUTS else INPUTS - start)
        x = tl.load(x_ptrs + start, present[:, None], 0.0)
        x_scales = tl.load(x_scale_ptrs + group * scale_stride)
        weight = tl.load(weight_ptrs + start, inside, 0.0)
        scales = x_scales if BY_ROW else x_scales * tl.load(scale_ptrs + group)
        result = _add_group(result, x, weight, scales, weights_left)
        if GATED:
            weight = tl.load(weight_ptrs + OUTPUTS * INPUTS + start, inside, 0.0)
            scales = x_scales if BY_ROW else x_scales * tl.load(scale_ptrs + up_scales + group)
            up = _add_group(up, x, weight, scales, weights_left)
    if BY_ROW:
        result *= _by_output(scales_ptr + outputs, weights_left)
        if GATED:
            up *= _by_output(scales_ptr + OUTPUTS + outputs, weights_left)
    if bias_ptr is not None:
        result += _by_output(bias_ptr + outputs, weights_left)
        if GATED:
            up += _by_output(bias_ptr + OUTPUTS + outputs, weights_left)
    if GATED:
        result = gated_product(result, up, ACTIVATION, LIMIT)
    return tl.trans(result) if weights_left else result


@triton.jit
def store_tile(
    result, out_ptr, out_scales_ptr, scale_stride, rows, present, tile,
    OUTPUTS: tl.constexpr, BLOCK_OUT: tl.constexpr,
):  # fmt: skip
    """Store `result`, [BLOCK_ROWS, BLOCK_OUT], in `out`, [rows, OUTPUTS].

    Given `out_scales_ptr`, it is quantised into `Fp8Rows`, and BLOCK_OUT must be one whole group.
    """
    outputs = tile * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[None, :]
    if out_scales_ptr is None:
        targets = out_ptr + rows[:, None] * OUTPUTS + outputs
        tl.store(targets, result, present[:, None] & (outputs < OUTPUTS))
    else:
        result = tl.where(outputs < OUTPUTS, result, 0.0)
        store_group(result, out_ptr, out_scales_ptr, scale_stride, rows, present, tile, OUTPUTS)
