"""Hopper's form of `four_bit_gluon` for many tokens, in which a program takes tile after tile.

One warpgroup copies, and two multiply half of the tile's rows each. They never wait for each other,
so one unpacks or stores while the other has the tensor cores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from model_executor.kernels.triton.four_bit_gluon_ring import (
    allocate_ring,
    await_sums,
    copy_tokens,
    copy_weights,
    multiply_stage,
    start_sums,
)
from model_executor.kernels.triton.four_bit_gluon_tile import (
    count_tiles,
    find_tile,
    store_results,
    token_source,
    weight_sources,
)
from model_executor.kernels.triton.gluon_compat import barrier
from model_executor.kernels.triton.launching import await_inputs

# Registers a thread: of the launch's three warpgroups, then of a multiplying and the copying one.
REGISTERS, MULTIPLIER_REGISTERS, COPIER_REGISTERS = 168, gl.constexpr(208), gl.constexpr(88)
COPIER_THREADS = gl.constexpr(128)


@gluon.jit
def _next(stage, phase, P: gl.constexpr):
    wraps = stage == P.stages - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _copy_tiles(tensors, routes, ring, filled, emptied, P: gl.constexpr):
    stage = 0
    phase = 1  # A new barrier counts as having finished this phase, so every stage starts empty.
    for index in range(gl.program_id(0), count_tiles(routes, P), gl.num_programs(0)):
        tile = find_tile(index // P.columns, routes, P)
        weights = weight_sources(tensors, tile[0], index % P.columns, P)
        tokens = token_source(tensors[0], routes, tile, P)
        for step in range(P.whole_steps + (P.last_chunks > 0)):
            mbarrier.wait(emptied.index(stage), phase)
            copy_weights(ring, stage, weights, step, P)
            copy_tokens(ring, stage, tokens, step)
            async_copy.mbarrier_arrive(filled.index(stage), increment_count=False)
            stage, phase = _next(stage, phase, P)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _take_stage(
    totals, ring, filled, emptied, stage, phase,
    FIRST_ROW: gl.constexpr, CHUNKS: gl.constexpr, P: gl.constexpr,
):  # fmt: skip
    """No product is left running, since ptxas would then serialise them all around the wait."""
    mbarrier.wait(filled.index(stage), phase)
    fence_async_shared()  # The tensor cores read tokens that threads have copied.
    totals = await_sums(multiply_stage(totals, ring, stage, FIRST_ROW, CHUNKS, P), P)
    barrier()  # One thread arrives for the whole warpgroup.
    mbarrier.arrive(emptied.index(stage))
    stage, phase = _next(stage, phase, P)
    return totals, stage, phase


@gluon.jit
def _multiply_tiles(tensors, routes, ring, filled, emptied, HALF: gl.constexpr, P: gl.constexpr):
    rows: gl.constexpr = P.tile_rows // 2
    stage = 0
    phase = 0
    for index in range(gl.program_id(0), count_tiles(routes, P), gl.num_programs(0)):
        totals = start_sums(rows, P)
        for _ in range(P.whole_steps):
            totals, stage, phase = _take_stage(
                totals, ring, filled, emptied, stage, phase, HALF * rows, P.chunks, P
            )
        if P.last_chunks:
            totals, stage, phase = _take_stage(
                totals, ring, filled, emptied, stage, phase, HALF * rows, P.last_chunks, P
            )
        tile = find_tile(index // P.columns, routes, P)
        first_output = index % P.columns * P.tile_outputs + HALF * (P.tile_outputs // 2)
        store_results(totals, tensors, routes, tile, first_output, P)


@gluon.jit
def run_tiles(tensors, routes, P: gl.constexpr):
    ring = allocate_ring(tensors[0], tensors[2], P)
    filled = gl.allocate_shared_memory(gl.int64, [P.stages, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [P.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(P.stages):
        mbarrier.init(filled.index(stage), count=COPIER_THREADS)
        mbarrier.init(emptied.index(stage), count=2)
    await_inputs()
    gl.warp_specialize(
        [
            (_multiply_tiles, (tensors, routes, ring, filled, emptied, gl.constexpr(0), P)),
            (_multiply_tiles, (tensors, routes, ring, filled, emptied, gl.constexpr(1), P)),
            (_copy_tiles, (tensors, routes, ring, filled, emptied, P)),
        ],
        [4, 4],
        [MULTIPLIER_REGISTERS, COPIER_REGISTERS],
    )
