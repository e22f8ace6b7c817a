"""GEMMs with 4-bit weights, for a dense matrix or for experts, by either kernel."""

import math
from typing import Any

import torch
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.kernels.four_bit_matrix import FourBitMatrix
from model_executor.kernels.gpu import current_gpu
from model_executor.kernels.triton.blocks import block_for
from model_executor.kernels.triton.expert_tiles import Epilogue, count_tiles
from model_executor.kernels.triton.four_bit_gluon import four_bit_gluon_gemm
from model_executor.kernels.triton.four_bit_persistent import REGISTERS
from model_executor.kernels.triton.four_bit_portable import four_bit_gemm, unpack_matrix
from model_executor.kernels.triton.four_bit_tilings import (
    UNIFORM,
    GemmShape,
    Tiling,
    dense_tiling,
    expert_tiling,
    has_warpgroups,
)
from model_executor.kernels.triton.launching import launch_options
from model_executor.kernels.triton.linear import gated_linear, linear
from model_executor.kernels.triton.routing import Routes
from model_executor.weights.formats.four_bit_spec import CHUNK

UNPACKED_ROWS = 64  # That one program of `unpack` writes.


def _matrix_arguments(matrix: FourBitMatrix) -> dict[str, Any]:
    assert matrix.codes.is_contiguous()
    return {
        "codes_ptr": matrix.codes,
        "scales_ptr": matrix.scales,
        "zeros_ptr": matrix.zeros,
        "factors_ptr": matrix.factors,
        "ENCODING": matrix.encoding,
        "GROUP": matrix.group,
        "INPUTS": matrix.inputs,
        "ROWS": matrix.scales.shape[-1],
        **launch_options(overlap=True),
    }


def multiply(
    x: Tensor,
    matrix: FourBitMatrix,
    out: Tensor,
    tiling: Tiling,
    epilogue: Epilogue,
    routes: Routes | None = None,
) -> Tensor:
    """Fill `out`, and return it. `four_bit_gemm` has the shapes."""
    assert out.is_contiguous()
    outputs, gated = out.shape[-1], epilogue.activation is not None
    if routes is None:
        tokens, top_k, experts, tiles = len(x), 1, 1, ceil_div(len(x), tiling.tokens)
    else:
        (tokens, top_k), experts = routes.weights.shape, matrix.shape[0]
        tiles = count_tiles(routes, experts, tiling.tokens)
    kernel: Any = four_bit_gluon_gemm if tiling.chunks else four_bit_gemm
    grid = ceil_div(outputs * (1 + gated), tiling.rows), tiles, tiling.splits
    options: dict[str, Any] = {}
    if tiling.chunks:
        options = {"CHUNKS": tiling.chunks, "PERSISTENT": tiling.persistent}
        options["BY_WARPGROUP"] = has_warpgroups(current_gpu())
    if tiling.persistent:
        grid, options["maxnreg"] = (current_gpu().multiprocessors, 1, 1), REGISTERS
    kernel[grid](
        x_ptr=x, bias_ptr=epilogue.bias, gain_ptr=epilogue.gains, out_ptr=out,
        counts_ptr=routes and routes.counts, pairs_ptr=routes and routes.pairs, token_count=tokens,
        X_STRIDE=x.stride(0), OUTPUTS=outputs, BIAS_ROWS=matrix.outputs, GATED=gated,
        ACTIVATION=epilogue.activation, LIMIT=epilogue.limit, EXPERTS=experts, TOP_K=top_k,
        BLOCK_EXPERTS=block_for(experts), BLOCK_K=block_for(top_k), BLOCK_TOKENS=tiling.tokens,
        BLOCK_ROWS=tiling.rows, STAGES=tiling.stages, SPLITS=tiling.splits, num_warps=tiling.warps,
        **options, **_matrix_arguments(matrix),
    )  # fmt: skip
    return out


def unpack(matrix: FourBitMatrix, like: Tensor) -> Tensor:
    """The weights, [outputs, inputs], in the dtype of `like`."""
    out = like.new_empty(matrix.shape)
    unpack_matrix[(len(matrix.codes), ceil_div(matrix.outputs, UNPACKED_ROWS))](
        out_ptr=out, OUTPUTS=matrix.outputs, BLOCK_ROWS=UNPACKED_ROWS, **_matrix_arguments(matrix)
    )
    return out


def _suits_gluon(x: Tensor, matrix: FourBitMatrix) -> bool:
    """That kernel copies 16 bytes at a time, and unpacks E2M1 codes only to bfloat16."""
    dtypes = (torch.bfloat16, torch.float16) if matrix.encoding == "int4" else (torch.bfloat16,)
    is_aligned = x.stride(0) % 8 == matrix.inputs % 8 == x.storage_offset() % 8 == 0
    return x.dtype in dtypes and is_aligned


def _shape(x: Tensor, matrix: FourBitMatrix, tokens: int, rows: int) -> GemmShape:
    group_bytes = matrix.scales.element_size() + (matrix.zeros is not None)
    row_bytes = CHUNK // 2 + ceil_div(CHUNK * group_bytes, matrix.group)
    return GemmShape(block_for(tokens), rows, matrix.inputs, row_bytes, _suits_gluon(x, matrix))


def _dense_tiling(
    x: Tensor, matrix: FourBitMatrix, out: Tensor | None, partials: bool, uniform: bool
) -> Tiling | None:
    if uniform or x.dtype == torch.float32:
        return UNIFORM
    shape = _shape(x, matrix, len(x), matrix.outputs)
    if out is not None:
        shape = shape._replace(result_size=out.element_size())
    return dense_tiling(current_gpu(), shape, partials)


def four_bit_linear(
    x: Tensor,
    weight: FourBitMatrix,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    partials: bool = False,
    uniform: bool = False,
) -> Tensor:
    """Multiply `x`, [rows, inputs], by `weight`, [outputs, inputs], giving [rows, outputs].

    With `partials`, the result may be split-K partials, float32 [rows, splits, outputs]. If
    `uniform`, the tiles do not depend on the row count.
    """
    tiling = _dense_tiling(x, weight, out, partials, uniform)
    if tiling is None:
        return linear(x, unpack(weight, x), out, bias)
    if tiling.splits > 1:
        out = x.new_empty(len(x), tiling.splits, weight.outputs, dtype=torch.float32)
    elif out is None:
        out = x.new_empty(len(x), weight.outputs)
    return multiply(x, weight, out, tiling, Epilogue(bias))


def four_bit_gated(x: Tensor, gate_up: FourBitMatrix, uniform: bool = False) -> Tensor:
    """silu(gate) * up, [rows, width], of `x`, [rows, inputs], by `gate_up`, [2 * width, inputs]."""
    tiling = _dense_tiling(x, gate_up, None, False, uniform)
    if tiling is None:
        return gated_linear(x, unpack(gate_up, x))
    out = x.new_empty(len(x), gate_up.outputs // 2)
    return multiply(x, gate_up, out, tiling, Epilogue(activation="silu"))


def four_bit_expert_gemm(
    x: Tensor,
    weights: FourBitMatrix,
    routes: Routes,
    expert_count: int,
    epilogue: Epilogue,
    uniform: bool,
) -> Tensor:
    """As `expert_gemm`. `expert_count` is of all the experts that were scored."""
    tokens, top_k = routes.weights.shape
    tiling = UNIFORM
    if not uniform and x.dtype != torch.float32:
        shape = _shape(x, weights, tokens, math.prod(weights.shape[1:-1]))
        tiling = expert_tiling(current_gpu(), shape, top_k, expert_count, routes.counts is not None)
    out = x.new_empty(tokens * top_k, weights.outputs)
    return multiply(x, weights, out, tiling, epilogue, routes)
