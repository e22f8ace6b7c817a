"""The experts' grouped GEMMs on the FP8 units."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.kernels.fp8_matrix import E4M3, Fp8Matrix
from model_executor.kernels.triton.blocks import block_for
from model_executor.kernels.triton.expert_sorting import fill_sorted, sort_pairs
from model_executor.kernels.triton.expert_tiles import Epilogue, count_tiles, own_tile
from model_executor.kernels.triton.expert_tilings import Tiling
from model_executor.kernels.triton.fp8_hopper import hopper_gemm
from model_executor.kernels.triton.fp8_rows import GROUP, Fp8Rows, Fp8Tokens, quantize
from model_executor.kernels.triton.fp8_tile import multiply_tile, store_tile
from model_executor.kernels.triton.launching import await_inputs, launch_options
from model_executor.kernels.triton.routing import Routes, is_taken


@triton.jit(do_not_specialize=["token_count", "x_scale_stride", "out_scale_stride"])
def _fp8_expert_gemm(
    x_ptr, x_scales_ptr, weights_ptr, scales_ptr, out_ptr, out_scales_ptr, counts_ptr, pairs_ptr,
    bias_ptr, gains_ptr, token_count, x_scale_stride, out_scale_stride,
    ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, BY_ROW: tl.constexpr,
    EXPERTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    GATED: tl.constexpr, TOP_K: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr, BLOCK_OUT: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Compute one tile of `out`, [pairs, OUTPUTS], with one expert's weights.

    If GATED, `x` is [tokens, INPUTS] and the weights are [EXPERTS, 2, OUTPUTS, INPUTS]. Otherwise
    `x` is [pairs, INPUTS] and the weights are [EXPERTS, OUTPUTS, INPUTS]. `x` is laid out as
    `Fp8Rows`, and so is `out` if it has scales.
    """
    await_inputs()
    expert, pairs = own_tile(
        counts_ptr, pairs_ptr, token_count, EXPERTS, TOP_K, BLOCK_EXPERTS, BLOCK_K, BLOCK_PAIRS
    )
    if expert < 0:
        return
    present, pairs = pairs >= 0, tl.maximum(pairs, 0).to(tl.int64)
    groups: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    matrix = expert.to(tl.int64) * (2 if GATED else 1)
    scale_count: tl.constexpr = OUTPUTS if BY_ROW else (OUTPUTS + GROUP - 1) // GROUP * groups
    if bias_ptr is not None:
        bias_ptr += matrix * OUTPUTS
    result = multiply_tile(
        x_ptr, x_scales_ptr, x_scale_stride, pairs // TOP_K if GATED else pairs, present,
        weights_ptr + matrix * OUTPUTS * INPUTS, scales_ptr + matrix * scale_count, bias_ptr,
        tl.program_id(0), 0, OUTPUTS, INPUTS, groups, GATED, BLOCK_PAIRS, BLOCK_OUT, STAGES,
        ACTIVATION, LIMIT, BY_ROW,
    )  # fmt: skip
    if gains_ptr is not None:
        result *= tl.load(gains_ptr + expert)
    store_tile(
        result, out_ptr, out_scales_ptr, out_scale_stride, pairs, present, tl.program_id(0),
        OUTPUTS, BLOCK_OUT,
    )  # fmt: skip


@triton.jit(do_not_specialize=["scale_stride"])
def _copy_taken(
    values_ptr, scales_ptr, weights_ptr, out_values_ptr, out_scales_ptr, scale_stride,
    VALUES_STRIDE: tl.constexpr, SCALES_STRIDE: tl.constexpr, GROUPS: tl.constexpr,
    TOP_K: tl.constexpr, BLOCK_GROUPS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Copy one token from an `Fp8Tokens` to an `Fp8Rows`, if an expert here takes it."""
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    if is_taken(weights_ptr, token, TOP_K, BLOCK_K):
        groups = tl.arange(0, BLOCK_GROUPS)
        columns, inside = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :], groups < GROUPS
        values = tl.load(values_ptr + token * VALUES_STRIDE + columns, inside[:, None])
        scales = tl.load(scales_ptr + token * SCALES_STRIDE + groups, inside)
        tl.store(out_values_ptr + token * (GROUPS * GROUP) + columns, values, inside[:, None])
        tl.store(out_scales_ptr + groups * scale_stride + token, scales, inside)


def _taken_rows(x: Fp8Tokens, routes: Routes) -> Fp8Rows:
    (tokens, top_k), groups = routes.weights.shape, x.scales.shape[1]
    out = Fp8Rows.allocate(tokens, x.values.shape[1], x.values.device)
    _copy_taken[(tokens,)](
        values_ptr=x.values, scales_ptr=x.scales, weights_ptr=routes.weights,
        out_values_ptr=out.values, out_scales_ptr=out.scales, scale_stride=len(out.values),
        VALUES_STRIDE=x.values.stride(0), SCALES_STRIDE=x.scales.stride(0), GROUPS=groups,
        TOP_K=top_k, BLOCK_GROUPS=block_for(groups), BLOCK_K=block_for(top_k),
        **launch_options(overlap=True),
    )  # fmt: skip
    return out


def _launch(
    x: Fp8Rows,
    weights: Fp8Matrix,
    routes: Routes,
    tiling: Tiling,
    out: Tensor | Fp8Rows,
    epilogue: Epilogue,
) -> None:
    tokens, top_k = routes.weights.shape
    experts, *halves, outputs, inputs = weights.shape
    values, scales = (out, None) if isinstance(out, Tensor) else (out.values, out.scales)
    tiles = count_tiles(routes, experts, tiling.pairs)
    _fp8_expert_gemm[(ceil_div(outputs, tiling.outputs), tiles)](
        x_ptr=x.values, x_scales_ptr=x.scales, weights_ptr=weights.values,
        scales_ptr=weights.scales, out_ptr=values, out_scales_ptr=scales, counts_ptr=routes.counts,
        pairs_ptr=routes.pairs, token_count=tokens, x_scale_stride=len(x.values),
        out_scale_stride=len(values), bias_ptr=epilogue.bias, gains_ptr=epilogue.gains,
        ACTIVATION=epilogue.activation, LIMIT=epilogue.limit, BY_ROW=weights.by_row,
        EXPERTS=experts, OUTPUTS=outputs, INPUTS=inputs, GATED=bool(halves), TOP_K=top_k,
        BLOCK_EXPERTS=block_for(experts), BLOCK_K=block_for(top_k), BLOCK_PAIRS=tiling.pairs,
        BLOCK_OUT=tiling.outputs, STAGES=tiling.stages,
        num_warps=tiling.warps, **launch_options(overlap=True),
    )  # fmt: skip


def fp8_expert_gemm(
    x: Fp8Rows,
    weights: Fp8Matrix,
    routes: Routes,
    tiling: Tiling,
    epilogue: Epilogue,
    dtype: torch.dtype,
) -> Tensor:
    """The down GEMM: [pairs, width] by [experts, hidden, width], giving [pairs, hidden]."""
    out = x.scales.new_empty(routes.weights.numel(), weights.shape[-2], dtype=dtype)
    _launch(x, weights, routes, tiling, out, epilogue)
    return out


def fp8_activations(
    x: Tensor | Fp8Tokens,
    gate_up: Fp8Matrix,
    routes: Routes,
    tiling: Tiling,
    epilogue: Epilogue,
) -> Fp8Rows:
    """The gated GEMM, quantised for the down GEMM.

    `x` is [tokens, hidden], `gate_up` is [experts, 2, width, hidden], and the result is
    [pairs, width].
    """
    assert tiling.outputs == GROUP.value, "a tile must hold a whole group to quantise it"
    out = Fp8Rows.allocate(routes.weights.numel(), gate_up.shape[-2], routes.weights.device)
    rows = quantize(x) if isinstance(x, Tensor) else _taken_rows(x, routes)
    _launch(rows, gate_up, routes, tiling, out, epilogue)
    return out


def sorted_expert_results(
    x: Tensor | Fp8Tokens, gate_up: Fp8Matrix, down: Fp8Matrix, routes: Routes, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Both GEMMs by `hopper_gemm`. It gives the results, [rows, hidden], and each pair's row."""
    order = sort_pairs(routes)
    rows, (_, hidden, width) = len(order.row_tokens), down.shape
    results = down.scales.new_empty(rows, hidden, dtype=dtype)
    # The sorted tokens are read before any result is written, so they borrow the results' memory.
    values = results.view(E4M3).view(-1, hidden)[:rows]
    inputs = Fp8Rows(values, down.scales.new_empty(hidden // GROUP.value, rows), rows)
    activated = Fp8Rows.allocate(rows, width, results.device)
    fill_sorted(x, routes, order, inputs)
    hopper_gemm(inputs, gate_up, activated, order.tiles)
    hopper_gemm(activated, down, results, order.tiles)
    return results, order.pair_rows
