"""Dense GEMMs on the FP8 units: a Triton kernel, and cuBLAS or `fp8_hopper` for many rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.kernels.fp8_matrix import Fp8Matrix
from model_executor.kernels.gpu import current_gpu
from model_executor.kernels.triton.blocks import block_for
from model_executor.kernels.triton.fp8_hopper import hopper_gemm
from model_executor.kernels.triton.fp8_rows import GROUP, Fp8Rows, quantize
from model_executor.kernels.triton.fp8_tile import multiply_tile, store_tile
from model_executor.kernels.triton.fp8_tilings import (
    UNIFORM,
    UNIFORM_GATED,
    Tiling,
    gated_tiling,
    plain_tiling,
    suits_hopper_gemm,
)
from model_executor.kernels.triton.launching import await_inputs, launch_options, prefetch

SUM_BLOCK = 512


@triton.jit(do_not_specialize=["row_count", "scale_stride"])
def _fp8_gemm(
    x_ptr, x_scales_ptr, matrix_ptr, scales_ptr, out_ptr, out_scales_ptr, row_count, scale_stride,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SPLITS: tl.constexpr, BY_ROW: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_OUT: tl.constexpr, STAGES: tl.constexpr, PREFETCH: tl.constexpr,
):  # fmt: skip
    """Multiply `Fp8Rows`, [rows, INPUTS], by a matrix, [OUTPUTS, INPUTS].

    `out` is [rows, SPLITS, OUTPUTS]. Given `out_scales_ptr`, the GEMM is gated: the matrix is
    [2 * OUTPUTS, INPUTS], and `out` is `Fp8Rows`.
    """
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    present, tile, split = rows < row_count, tl.program_id(1), tl.program_id(2)
    groups: tl.constexpr = (INPUTS + GROUP - 1) // GROUP // SPLITS
    if PREFETCH > 0:
        halves = tl.arange(0, 2 * BLOCK_OUT)  # Of the matrix's rows, so that each thread has one.
        starts = (tile * BLOCK_OUT + halves // 2) % OUTPUTS * INPUTS + split * groups * GROUP
        size: tl.constexpr = PREFETCH * GROUP // 2
        if tl.program_id(0) == 0:
            prefetch(matrix_ptr + starts + halves % 2 * size, size)
    await_inputs()
    result = multiply_tile(
        x_ptr, x_scales_ptr, scale_stride, rows, present, matrix_ptr, scales_ptr, None, tile,
        split * groups, OUTPUTS, INPUTS, groups, out_scales_ptr is not None,
        BLOCK_ROWS, BLOCK_OUT, STAGES, "silu", None, BY_ROW,
    )  # fmt: skip
    store_tile(
        result, out_ptr, out_scales_ptr, scale_stride, rows * SPLITS + split, present, tile,
        OUTPUTS, BLOCK_OUT,
    )  # fmt: skip


@triton.jit
def _sum_partials(
    partials_ptr, out_ptr, PARTIALS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """Sum split-K partials, [rows, PARTIALS, WIDTH], into `out`, [rows, WIDTH]."""
    await_inputs()
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for partial in tl.static_range(PARTIALS):
        total += tl.load(
            partials_ptr + (row * PARTIALS + partial) * WIDTH + columns, columns < WIDTH
        )
    tl.store(out_ptr + row * WIDTH + columns, total, columns < WIDTH)


def _launch(
    x: Fp8Rows, weight: Fp8Matrix, out: Tensor, out_scales: Tensor | None, tiling: Tiling
) -> None:
    outputs = weight.shape[0] // (1 if out_scales is None else 2)
    _fp8_gemm[(ceil_div(x.rows, tiling.rows), ceil_div(outputs, tiling.outputs), tiling.splits)](
        x_ptr=x.values, x_scales_ptr=x.scales, matrix_ptr=weight.values, scales_ptr=weight.scales,
        out_ptr=out, out_scales_ptr=out_scales, row_count=x.rows, scale_stride=len(x.values),
        OUTPUTS=outputs, INPUTS=weight.shape[1], SPLITS=tiling.splits, BLOCK_ROWS=tiling.rows,
        BLOCK_OUT=tiling.outputs, STAGES=tiling.stages, PREFETCH=tiling.prefetch,
        BY_ROW=weight.by_row, num_warps=tiling.warps, **launch_options(overlap=True),
    )  # fmt: skip


def _cublas(x: Fp8Rows, weight: Fp8Matrix, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    operands = x.values, weight.values.T, x.scales.T, weight.scales.T
    if out is not None and x.rows == len(x.values):
        return torch._scaled_mm(*operands, out_dtype=dtype, out=out)
    result = torch._scaled_mm(*operands, out_dtype=dtype)[: x.rows]
    return result if out is None else out.copy_(result)


def _takes_hopper_gemm(x: Fp8Rows, weight: Fp8Matrix, dtype: torch.dtype, gated: bool) -> bool:
    """The kernel has room only for 16-bit results, and Triton's interpreter cannot run it."""
    sizes = block_for(x.rows), weight.shape[0] // (1 + gated), weight.shape[1]
    suits = suits_hopper_gemm(current_gpu(), *sizes, gated, weight.by_row)
    return suits and dtype.itemsize == 2 and x.values.is_cuda


def _multiply(
    x: Fp8Rows,
    weight: Fp8Matrix,
    dtype: torch.dtype,
    out: Tensor | None,
    partials: bool,
    uniform: bool,
) -> Tensor:
    outputs, inputs = weight.shape
    if not uniform and _takes_hopper_gemm(x, weight, dtype, gated=False):
        out = x.scales.new_empty(x.rows, outputs, dtype=dtype) if out is None else out
        hopper_gemm(x, weight, out)
        return out
    if uniform:
        tiling: Tiling | None = UNIFORM
    else:
        rows = block_for(x.rows)
        tiling = plain_tiling(current_gpu(), rows, outputs, inputs, partials, weight.by_row)
    if tiling is None:
        return _cublas(x, weight, dtype, out)
    if tiling.splits == 1:
        out = x.scales.new_empty(x.rows, outputs, dtype=dtype) if out is None else out
        _launch(x, weight, out, None, tiling)
        return out
    parts = x.scales.new_empty(x.rows, tiling.splits, outputs)
    _launch(x, weight, parts, None, tiling)
    if partials:
        return parts
    out = parts.new_empty(x.rows, outputs, dtype=dtype) if out is None else out
    _sum_partials[(x.rows, ceil_div(outputs, SUM_BLOCK))](
        partials_ptr=parts, out_ptr=out, PARTIALS=tiling.splits, WIDTH=outputs, BLOCK=SUM_BLOCK,
        **launch_options(overlap=True),
    )  # fmt: skip
    return out


def _activations(x: Fp8Rows, gate_up: Fp8Matrix, dtype: torch.dtype, uniform: bool) -> Fp8Rows:
    """The gated GEMM, quantised for the down GEMM."""
    width, hidden = gate_up.shape[0] // 2, gate_up.shape[1]
    if not uniform and _takes_hopper_gemm(x, gate_up, dtype, gated=True):
        hopper_gemm(x, gate_up, activated := Fp8Rows.allocate(x.rows, width, x.values.device))
        return activated
    if uniform:
        tiling: Tiling | None = UNIFORM_GATED
    else:
        tiling = gated_tiling(current_gpu(), block_for(x.rows), width, hidden)
    if tiling is None:
        return quantize(_multiply(x, gate_up, dtype, None, True, uniform), gated=True)
    activated = Fp8Rows.allocate(x.rows, width, x.values.device)
    _launch(x, gate_up, activated.values, activated.scales, tiling)
    return activated


def fp8_linear(
    x: Tensor,
    weight: Fp8Matrix,
    out: Tensor | None = None,
    partials: bool = False,
    uniform: bool = False,
) -> Tensor:
    """Multiply `x`, [rows, inputs], by `weight`, [outputs, inputs], giving [rows, outputs].

    With `partials`, the result may be split-K partials, float32 [rows, splits, outputs]. If
    `uniform`, the tiles do not depend on the row count.
    """
    return _multiply(quantize(x), weight, x.dtype, out, partials, uniform)


def fp8_mlp(
    gate_up: Fp8Matrix,
    down: Fp8Matrix,
    x: Tensor,
    out: Tensor | None = None,
    partials: bool = False,
    uniform: bool = False,
) -> Tensor:
    """A gated MLP from `x`, [rows, hidden], with the result and options of `fp8_linear`.

    `gate_up` is [2 * width, hidden], and `down` is [hidden, width].
    """
    activated = _activations(quantize(x), gate_up, x.dtype, uniform)
    return _multiply(activated, down, x.dtype, out, partials, uniform)
