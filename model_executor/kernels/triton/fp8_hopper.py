"""Block-FP8 GEMMs of many rows on Hopper, for dense layers and experts alike.

One program stays on each multiprocessor and takes tile after tile. A tile is 128 rows by two
blocks of outputs: neighbours, or a gate's block and its up block. One warp copies each group of
inputs into a ring of stages, and two warpgroups multiply 64 of the rows each.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from distributed.topology import ceil_div
from model_executor.kernels.fp8_matrix import Fp8Matrix
from model_executor.kernels.gpu import current_gpu
from model_executor.kernels.triton.fp8_hopper_tile import (
    OWN_ROWS,
    STAGES,
    TILE_ROWS,
    activate,
    multiply_groups,
    next_stage,
    scale_outputs,
    skip_groups,
    store_block,
)
from model_executor.kernels.triton.fp8_rows import GROUP, Fp8Rows
from model_executor.kernels.triton.gluon_compat import tma_load
from model_executor.kernels.triton.launching import await_inputs, launch_options
from model_executor.weights.formats.fp8_spec import FP8_BLOCK

# A table of row tiles is int32 [1 + tiles, TILE_FIELDS]. Its first value is the number of tiles.
# Each later row has a tile's expert, its first row and its row count.
TILE_FIELDS = gl.constexpr(3)
STAGE_BYTES = gl.constexpr(3 * 128 * 128 + 4 * 128)  # Rows, two blocks, and the rows' scales.
STAYS_IN_L2 = 16 << 20  # Bytes of a matrix that every row tile can read in turn.
BAND = 16  # Row tiles that take a larger matrix together, block by block.
# Registers a thread: of the launch's three warpgroups, then of a multiplying and a loading one.
REGISTERS, MULTIPLIER_REGISTERS, LOADER_REGISTERS = 168, gl.constexpr(232), gl.constexpr(40)
FP8_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8)
SCALES_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=1)
OUT_LAYOUTS = {
    size: gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * size, rank=3)
    for size in (1, 2)
}


@gluon.jit
def _find_tile(tile, work, COLUMNS: gl.constexpr, BAND: gl.constexpr, SORTED: gl.constexpr):
    """Its expert, first row, row count and column. Tiles are numbered down each band's columns."""
    tiles_ptr, row_tiles, row_count = work
    if BAND == 1:
        row_tile, column = tile // COLUMNS, tile % COLUMNS
    else:
        top, within = tile // (BAND * COLUMNS) * BAND, tile % (BAND * COLUMNS)
        height = gl.minimum(row_tiles - top, BAND)
        row_tile, column = top + within % height, within // height
    if SORTED:
        fields = tiles_ptr + (1 + row_tile) * TILE_FIELDS
        expert, start, count = gl.load(fields), gl.load(fields + 1), gl.load(fields + 2)
    else:
        expert, start, count = 0, row_tile * TILE_ROWS, row_count - row_tile * TILE_ROWS
    return expert, start, count, column


@gluon.jit
def _load_tiles(
    x, x_scales, weights, scales_ptr, ring, work,
    BLOCKS: gl.constexpr, GROUPS: gl.constexpr, COLUMNS: gl.constexpr, BAND: gl.constexpr,
    GATED: gl.constexpr, SORTED: gl.constexpr, BY_ROW: gl.constexpr,
):  # fmt: skip
    x_stages, x_scale_stages, weight_stages, scale_stages, filled, emptied = ring
    is_first = gl.arange(0, 2, gl.BlockedLayout([1], [32], [1], [0])) == 0
    scale_stride = x_scales.shape[0] // GROUPS
    stage = 0
    phase = 1  # A new barrier counts as having finished this phase, so every stage starts empty.
    for tile in range(gl.program_id(0), work[1] * COLUMNS, gl.num_programs(0)):
        expert, start, _, column = _find_tile(tile, work, COLUMNS, BAND, SORTED)
        if GATED:
            first = expert * 2 * BLOCKS + column
            second = first + BLOCKS
        else:
            first = expert * BLOCKS + 2 * column
            second = expert * BLOCKS + gl.minimum(2 * column + 1, BLOCKS - 1)
        scale_ptrs = scales_ptr + gl.where(is_first, first, second) * GROUPS
        scales = (
            gl.full([2], 1, gl.float32, is_first.type.layout) if BY_ROW else gl.load(scale_ptrs)
        )
        for group in range(GROUPS):
            mbarrier.wait(emptied.index(stage), phase)
            scale_stages.index(stage).store(scales)
            done, inputs = filled.index(stage), group * GROUP
            mbarrier.expect(done, STAGE_BYTES)
            tma_load(weights, [first * GROUP, inputs], done, weight_stages.index(2 * stage))
            tma_load(weights, [second * GROUP, inputs], done, weight_stages.index(2 * stage + 1))
            tma_load(x, [start, inputs], done, x_stages.index(stage))
            tma_load(x_scales, [group * scale_stride + start], done, x_scale_stages.index(stage))
            if not BY_ROW:
                scales = gl.load(scale_ptrs + gl.minimum(group + 1, GROUPS - 1))
            stage, phase = next_stage(stage, phase)


@gluon.jit
def _multiply_tiles(
    out, out_scales_ptr, out_scale_stride, scales_ptr, buffers, ring, work,
    HALF: gl.constexpr, GROUPS: gl.constexpr, COLUMNS: gl.constexpr, BAND: gl.constexpr,
    GATED: gl.constexpr, SORTED: gl.constexpr, BY_ROW: gl.constexpr, OUTPUTS: gl.constexpr,
):  # fmt: skip
    buffer, never = buffers.index(HALF), out_scale_stride < 0
    stage = 0
    phase = 0
    for tile in range(gl.program_id(0), work[1] * COLUMNS, gl.num_programs(0)):
        expert, start, count, column = _find_tile(tile, work, COLUMNS, BAND, SORTED)
        start, count = start + HALF * OWN_ROWS, gl.minimum(count - HALF * OWN_ROWS, OWN_ROWS)
        if HALF == 0 or count > 0:
            first, second, stage, phase = multiply_groups(
                ring, stage, phase, never, HALF * OWN_ROWS, GROUPS
            )
            if BY_ROW:
                own = scales_ptr + expert * (2 if GATED else 1) * OUTPUTS
                top = column * GROUP * (1 if GATED else 2)
                first = scale_outputs(first, own, top, OUTPUTS)
                if GATED:
                    second = scale_outputs(second, own + OUTPUTS, top, OUTPUTS)
                else:
                    second = scale_outputs(second, own, top + GROUP, OUTPUTS)
            if GATED:
                values, scales = activate(first, second)
                rows = gl.arange(0, OWN_ROWS, scales.type.layout)
                targets = out_scales_ptr + column * out_scale_stride + start + rows
                gl.store(targets, scales, rows < count)
                store_block(values, out, buffer, start, count, column * GROUP, SORTED)
            else:
                left = 2 * column * GROUP
                store_block(first.to(out.dtype), out, buffer, start, count, left, SORTED)
                store_block(second.to(out.dtype), out, buffer, start, count, left + GROUP, SORTED)
        else:
            stage, phase = skip_groups(ring, stage, phase, GROUPS)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["row_count", "out_scale_stride"])
def _fp8_hopper_gemm(
    x,  # Descriptor of [rows, inputs].
    x_scales,  # Descriptor of [groups * rows].
    weights,  # Descriptor of [experts * (2 if GATED) * outputs, inputs].
    scales_ptr,  # [experts, 2 if GATED], by OUTPUTS if BY_ROW and otherwise by [BLOCKS, GROUPS].
    out,  # Descriptor from `_describe_out`.
    out_scales_ptr,  # [BLOCKS, out_scale_stride], if GATED.
    tiles_ptr,  # The table of row tiles, if SORTED.
    row_count,
    out_scale_stride,
    BLOCKS: gl.constexpr,
    GROUPS: gl.constexpr,
    BAND: gl.constexpr,
    GATED: gl.constexpr,
    SORTED: gl.constexpr,
    BY_ROW: gl.constexpr,
    OUTPUTS: gl.constexpr,
):
    COLUMNS: gl.constexpr = BLOCKS if GATED else (BLOCKS + 1) // 2
    x_stages = gl.allocate_shared_memory(x.dtype, [STAGES, TILE_ROWS, GROUP], x.layout)
    weight_stages = gl.allocate_shared_memory(x.dtype, [2 * STAGES, GROUP, GROUP], weights.layout)
    buffers = gl.allocate_shared_memory(out.dtype, [2, 1, OWN_ROWS, GROUP], out.layout)
    x_scale_stages = gl.allocate_shared_memory(gl.float32, [STAGES, TILE_ROWS], x_scales.layout)
    scale_stages = gl.allocate_shared_memory(
        gl.float32, [STAGES, 2], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(emptied.index(stage), count=2)
    fence_async_shared()
    ring = (x_stages, x_scale_stages, weight_stages, scale_stages, filled, emptied)

    await_inputs()
    row_tiles = gl.load(tiles_ptr) if SORTED else (row_count + TILE_ROWS - 1) // TILE_ROWS
    work = (tiles_ptr, row_tiles, row_count)
    gl.warp_specialize(
        [
            (_multiply_tiles, (out, out_scales_ptr, out_scale_stride, scales_ptr, buffers, ring,
                               work, gl.constexpr(0), GROUPS, COLUMNS, BAND, GATED, SORTED, BY_ROW,
                               OUTPUTS)),
            (_multiply_tiles, (out, out_scales_ptr, out_scale_stride, scales_ptr, buffers, ring,
                               work, gl.constexpr(1), GROUPS, COLUMNS, BAND, GATED, SORTED, BY_ROW,
                               OUTPUTS)),
            (_load_tiles, (x, x_scales, weights, scales_ptr, ring, work,
                           BLOCKS, GROUPS, COLUMNS, BAND, GATED, SORTED, BY_ROW)),
        ],
        [4, 1],
        [MULTIPLIER_REGISTERS, LOADER_REGISTERS],
    )  # fmt: skip


def _describe_out(out: Tensor, is_sorted: bool) -> TensorDescriptor:
    """[windows, rows, outputs]. A store is cut off at its window's end.

    Sorted rows have a window of OWN_ROWS from every row, so that a store can stop before the next
    expert's rows. Other rows are one window.
    """
    (rows, outputs), stride, own_rows = out.shape, out.stride(0), OWN_ROWS.value
    return TensorDescriptor(
        out,
        shape=[rows, own_rows, outputs] if is_sorted else [1, rows, outputs],
        strides=[stride if is_sorted else rows * stride, stride, 1],
        block_shape=[1, own_rows, FP8_BLOCK],
        layout=OUT_LAYOUTS[out.element_size()],
    )


def hopper_gemm(
    x: Fp8Rows, weight: Fp8Matrix, out: Tensor | Fp8Rows, tiles: Tensor | None = None
) -> None:
    """Into `Fp8Rows` the GEMM is gated, and each gate matrix is followed by its up matrix.

    With a table of row `tiles`, `weight` has a matrix for each expert. Tiles must then start at
    multiples of 4, from row OWN_ROWS on. The inputs must be whole groups, and the outputs whole
    blocks unless there is only one matrix.
    """
    gated = isinstance(out, Fp8Rows)
    values, out_scales = (out.values, out.scales) if isinstance(out, Fp8Rows) else (out, x.scales)
    outputs, inputs = values.shape[1], weight.shape[-1]
    block = [FP8_BLOCK, FP8_BLOCK]
    _fp8_hopper_gemm[(current_gpu().multiprocessors,)](
        x=TensorDescriptor.from_tensor(x.values, block, FP8_LAYOUT),
        x_scales=TensorDescriptor.from_tensor(x.scales.view(-1), [TILE_ROWS.value], SCALES_LAYOUT),
        weights=TensorDescriptor.from_tensor(weight.values.view(-1, inputs), block, FP8_LAYOUT),
        scales_ptr=weight.scales,
        out=_describe_out(values, tiles is not None),
        # A warp's arguments cannot be None, so any tensor stands in for one that is not read.
        out_scales_ptr=out_scales,
        tiles_ptr=x.scales if tiles is None else tiles,
        row_count=x.rows,
        out_scale_stride=len(values),
        BLOCKS=ceil_div(outputs, FP8_BLOCK),
        GROUPS=inputs // FP8_BLOCK,
        BAND=1 if (1 + gated) * outputs * inputs <= STAYS_IN_L2 else BAND,
        GATED=gated,
        SORTED=tiles is not None,
        BY_ROW=weight.by_row,
        OUTPUTS=outputs,
        num_warps=4,
        maxnreg=REGISTERS,
        **launch_options(overlap=True),
    )
