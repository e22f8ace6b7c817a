"""The 4-bit GEMM for 16-bit activations, for dense layers and experts alike.

It is in Gluon, since Triton's own layouts do not keep the weights in pairs. A program takes one
tile, and all its warps both copy and multiply. Hopper has a persistent form too, for many tokens.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from model_executor.kernels.triton.four_bit_gluon_ring import (
    allocate_ring,
    await_sums,
    copy_tokens,
    copy_weights,
    multiply_stage,
    start_sums,
)
from model_executor.kernels.triton.four_bit_gluon_tile import (
    Problem,
    find_tile,
    store_results,
    token_source,
    weight_sources,
)
from model_executor.kernels.triton.four_bit_persistent import run_tiles
from model_executor.kernels.triton.gluon_compat import barrier
from model_executor.kernels.triton.launching import await_inputs


@gluon.constexpr_function
def _problem(*fields: Any) -> Problem:
    return Problem(*map(gl.constexpr, fields))


@gluon.jit
def _run_tile(tensors, routes, P: gl.constexpr):
    if P.is_routed:
        await_inputs()
    tile = find_tile(gl.program_id(1), routes, P)
    if not P.is_routed or tile[0] >= 0:
        ring = allocate_ring(tensors[0], tensors[2], P)
        weights = weight_sources(tensors, tile[0], gl.program_id(0), P)
        for early in gl.static_range(P.stages - 1):
            copy_weights(ring, early, weights, early, P)
        if not P.is_routed:  # A dense matrix's first stages need not wait for the kernel before.
            await_inputs()
        tokens = token_source(tensors[0], routes, tile, P)
        for early in gl.static_range(P.stages - 1):
            copy_tokens(ring, early, tokens, early)
            async_copy.commit_group()

        totals = start_sums(P.tile_rows, P)
        stage = 0
        free = P.stages - 1
        for step in range(P.stages - 1, P.stages - 1 + P.whole_steps):
            async_copy.wait_group(P.stages - 2)
            barrier()
            totals = multiply_stage(totals, ring, stage, 0, P.chunks, P)
            barrier()  # Every warp has now finished its products from the stage before this one.
            copy_weights(ring, free, weights, step, P)
            copy_tokens(ring, free, tokens, step)
            async_copy.commit_group()
            free, stage = stage, gl.where(stage == P.stages - 1, 0, stage + 1)
        totals = await_sums(totals, P)
        async_copy.wait_group(0)
        if P.last_chunks:
            barrier()
            totals = multiply_stage(totals, ring, stage, 0, P.last_chunks, P)
            totals = await_sums(totals, P)
        barrier()  # The results pass through the ring's memory.
        store_results(totals, tensors, routes, tile, gl.program_id(0) * P.tile_outputs, P)


@gluon.jit
def _or(pointer, stand_in):
    return stand_in if pointer is None else pointer


@gluon.jit(do_not_specialize=["token_count"])
def four_bit_gluon_gemm(
    x_ptr, codes_ptr, scales_ptr, zeros_ptr, factors_ptr, bias_ptr, gain_ptr, out_ptr, counts_ptr,
    pairs_ptr, token_count,
    ENCODING: gl.constexpr, GROUP: gl.constexpr, X_STRIDE: gl.constexpr, INPUTS: gl.constexpr,
    OUTPUTS: gl.constexpr, ROWS: gl.constexpr, BIAS_ROWS: gl.constexpr, GATED: gl.constexpr,
    ACTIVATION: gl.constexpr, LIMIT: gl.constexpr, EXPERTS: gl.constexpr, TOP_K: gl.constexpr,
    BLOCK_EXPERTS: gl.constexpr, BLOCK_K: gl.constexpr, BLOCK_TOKENS: gl.constexpr,
    BLOCK_ROWS: gl.constexpr, STAGES: gl.constexpr, SPLITS: gl.constexpr, CHUNKS: gl.constexpr,
    PERSISTENT: gl.constexpr, BY_WARPGROUP: gl.constexpr,
):  # fmt: skip
    """It has the arguments of `four_bit_portable.four_bit_gemm`, and its grid unless PERSISTENT."""
    P: gl.constexpr = _problem(
        ENCODING, GROUP, X_STRIDE, INPUTS, OUTPUTS, ROWS, BIAS_ROWS, GATED, ACTIVATION, LIMIT,
        EXPERTS, TOP_K, BLOCK_EXPERTS, BLOCK_K, BLOCK_TOKENS, BLOCK_ROWS, STAGES, SPLITS, CHUNKS,
        zeros_ptr is not None, bias_ptr is not None, gain_ptr is not None, pairs_ptr is not None,
        counts_ptr is not None, BY_WARPGROUP,
    )  # fmt: skip
    # `warp_specialize` cannot pass None, so `x_ptr` stands in for a pointer that is not read.
    tensors = (
        x_ptr, codes_ptr, scales_ptr, _or(zeros_ptr, x_ptr), _or(factors_ptr, x_ptr),
        _or(bias_ptr, x_ptr), _or(gain_ptr, x_ptr), out_ptr,
    )  # fmt: skip
    routes = (_or(counts_ptr, x_ptr), _or(pairs_ptr, x_ptr), token_count)
    if PERSISTENT:
        run_tiles(tensors, routes, P)
    else:
        _run_tile(tensors, routes, P)
