"""MLA's absorbed per-head GEMMs, with FP8 weights that are dequantised a tile at a time.

The FP8 units need the summed dimension to be contiguous. The key GEMM sums over the stored matrix's
rows, so these GEMMs run in the model's dtype.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.kernels.fp8_matrix import Fp8Heads
from model_executor.kernels.gpu import current_gpu
from model_executor.kernels.triton.fp8_rows import GROUP
from model_executor.kernels.triton.launching import await_inputs, launch_options

# From this many inputs, as in DeepSeek-V4's grouped output projection, the tile follows the tokens.
LONG_INPUTS = 2048


class Tile(NamedTuple):
    tokens: int = 64
    outputs: int = 64
    warps: int = 4
    stages: int = 3


@triton.jit(do_not_specialize=["token_count"])
def _per_head(
    x_ptr, matrix_ptr, scales_ptr, out_ptr, token_count,
    X_TOKEN: tl.constexpr, X_HEAD: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    HEADS: tl.constexpr, HEAD_ROWS: tl.constexpr, FIRST_ROW: tl.constexpr,
    ROWS_ARE_INPUTS: tl.constexpr, ALIGNED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr,
):  # fmt: skip
    """Compute one tile of one head. The matrix has HEAD_ROWS rows for each head.

    The tile is transposed, because only a dot's left operand can stay in registers, where the
    weights are dequantised.
    """
    await_inputs()
    tokens = (tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[None, :]
    first_output, head = tl.program_id(1) * BLOCK_OUT, tl.program_id(2)
    outputs = first_output + tl.arange(0, BLOCK_OUT)[:, None]
    width: tl.constexpr = OUTPUTS if ROWS_ARE_INPUTS else INPUTS
    head_row = head * HEAD_ROWS + FIRST_ROW
    result = tl.zeros([BLOCK_OUT, BLOCK_TOKENS], tl.float32)
    for start in range(0, INPUTS, BLOCK_IN):
        inputs = start + tl.arange(0, BLOCK_IN)
        has_input, has_output = inputs < INPUTS, outputs < OUTPUTS
        if ROWS_ARE_INPUTS:
            rows, columns, has_row = head_row + inputs[None, :], outputs, has_input[None, :]
            first_row, first_column = head_row + start, first_output
        else:
            rows, columns, has_row = head_row + outputs, inputs[None, :], has_output
            first_row, first_column = head_row + first_output, start
        values = tl.load(matrix_ptr + rows * width + columns, has_output & has_input[None, :], 0.0)
        column_scales = scales_ptr + first_column // GROUP
        if ALIGNED:  # The tile lies within one block of the matrix, so it has one scale.
            scales = tl.load(column_scales + first_row // GROUP * tl.cdiv(width, GROUP))
        else:
            scales = tl.load(column_scales + rows // GROUP * tl.cdiv(width, GROUP), has_row, 0)
        x_ptrs = x_ptr + tokens * X_TOKEN + head * X_HEAD + inputs[:, None]
        x = tl.load(x_ptrs, (tokens < token_count) & has_input[:, None], 0.0)
        weight = (values.to(tl.float32) * scales).to(x.dtype)
        result = tl.dot(weight, x, result, input_precision="ieee")
    targets = out_ptr + (tokens * HEADS + head) * OUTPUTS + outputs
    tl.store(targets, result, (tokens < token_count) & (outputs < OUTPUTS))


def _tile_for(tokens: int, inputs: int) -> Tile:
    if inputs < LONG_INPUTS or not current_gpu().has_full_shared_memory:
        return Tile()
    if tokens <= 64:  # So few programs need more loads in flight to keep the memory busy.
        return Tile(stages=5)
    return Tile() if tokens < 256 else Tile(tokens=128, outputs=128, warps=8)


def fp8_per_head(x: Tensor, weights: Fp8Heads, out: Tensor, uniform: bool = False) -> None:
    """Multiply `x`, [tokens, heads, inputs], by head into `out`, [tokens, heads, outputs].

    If `uniform`, the tile is the same for any batch.
    """
    tokens, heads, inputs = x.shape
    outputs = out.shape[-1]
    matrix, rows, rows_are_inputs = weights
    head_rows = matrix.shape[0] // heads
    tile = Tile() if uniform else _tile_for(tokens, inputs)
    _per_head[(ceil_div(tokens, tile.tokens), ceil_div(outputs, tile.outputs), heads)](
        x_ptr=x, matrix_ptr=matrix.values, scales_ptr=matrix.scales, out_ptr=out,
        token_count=tokens,
        X_TOKEN=x.stride(0), X_HEAD=x.stride(1), INPUTS=inputs, OUTPUTS=outputs, HEADS=heads,
        HEAD_ROWS=head_rows, FIRST_ROW=rows.start, ROWS_ARE_INPUTS=rows_are_inputs,
        ALIGNED=head_rows % GROUP.value == 0 and rows.start % GROUP.value == 0,
        BLOCK_TOKENS=tile.tokens, BLOCK_OUT=tile.outputs, BLOCK_IN=256 // x.element_size(),
        num_warps=tile.warps, num_stages=tile.stages, **launch_options(overlap=True),
    )  # fmt: skip
