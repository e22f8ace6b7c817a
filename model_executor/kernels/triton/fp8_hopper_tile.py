"""What one warpgroup of `fp8_hopper` does for a tile: 64 rows by two blocks of 128 outputs."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from model_executor.kernels.triton.fp8_rows import GROUP, LARGEST, LEAST_PEAK
from model_executor.kernels.triton.gluon_compat import barrier, tma_store

TILE_ROWS = gl.constexpr(128)
OWN_ROWS = gl.constexpr(64)  # One warpgroup's share of a tile.
STAGES = gl.constexpr(4)  # With the results' buffers, these fill a multiprocessor's shared memory.
PART = gl.constexpr(64)  # The outputs of one product: half of a block.
PART_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 32]))
BLOCK_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))


@gluon.jit
def next_stage(stage, phase):
    stage += 1
    if stage == STAGES:
        stage = 0
        phase ^= 1
    return stage, phase


@gluon.jit
def _start_product(x, block, START: gl.constexpr, registers, never):
    """`never` is false, but ptxas cannot tell. So it writes the result to `registers`, and does
    not spill to make room for a third one."""
    weights = block.slice(START, PART).permute((1, 0))
    return warpgroup_mma(x, weights, registers, use_acc=never, is_async=True)


@gluon.jit
def _add_now(total, product, scales):
    """The empty assembly keeps LLVM from moving the sum below the next product."""
    return gl.inline_asm_elementwise("", "=f,0", [total + product * scales], gl.float32, False, 1)


@gluon.jit
def _side_by_side(left, right):
    block = gl.join(left, right).permute((0, 2, 1)).reshape([OWN_ROWS, GROUP])
    return gl.convert_layout(block, BLOCK_LAYOUT, assert_trivial=True)


@gluon.jit
def multiply_groups(ring, stage, phase, never, FIRST_ROW: gl.constexpr, GROUPS: gl.constexpr):
    """Two float32 [OWN_ROWS, 128] results over the next `GROUPS` stages, and the stage after.

    Each group of inputs has its own scales, so its products are scaled and added apart from the
    tensor cores. They come in four parts, so that one is multiplied while another is added.
    """
    x_stages, x_scale_stages, weight_stages, scale_stages, filled, emptied = ring
    BY_ROW: gl.constexpr = gl.SliceLayout(1, PART_LAYOUT)
    zeros = gl.zeros([OWN_ROWS, PART], gl.float32, PART_LAYOUT)
    first_left, first_right, second_left, second_right = zeros, zeros, zeros, zeros
    left, right = zeros, zeros
    for _ in range(GROUPS):
        mbarrier.wait(filled.index(stage), phase)
        # All four parts read these rows, so they go to registers and spare shared memory.
        x = x_stages.index(stage).slice(FIRST_ROW, OWN_ROWS)
        x = x.load(gl.DotOperandLayout(0, PART_LAYOUT, 4))
        first, second = weight_stages.index(2 * stage), weight_stages.index(2 * stage + 1)
        pending_left = _start_product(x, first, 0, left, never)
        pending_right = _start_product(x, first, PART, right, never)
        x_scales = x_scale_stages.index(stage).slice(FIRST_ROW, OWN_ROWS).load(BY_ROW)
        first_scales = (x_scales * scale_stages.index(stage).slice(0, 1).load(BY_ROW))[:, None]
        second_scales = (x_scales * scale_stages.index(stage).slice(1, 1).load(BY_ROW))[:, None]

        left = warpgroup_mma_wait(1, deps=[pending_left])
        first_left = _add_now(first_left, left, first_scales)
        pending_left = _start_product(x, second, 0, left, never)
        right = warpgroup_mma_wait(1, deps=[pending_right])
        first_right = _add_now(first_right, right, first_scales)
        pending_right = _start_product(x, second, PART, right, never)
        left = warpgroup_mma_wait(1, deps=[pending_left])
        second_left = _add_now(second_left, left, second_scales)
        right = warpgroup_mma_wait(0, deps=[pending_right])
        mbarrier.arrive(emptied.index(stage))
        second_right += right * second_scales
        stage, phase = next_stage(stage, phase)
    return (
        _side_by_side(first_left, first_right),
        _side_by_side(second_left, second_right),
        stage,
        phase,
    )


@gluon.jit
def skip_groups(ring, stage, phase, GROUPS: gl.constexpr):
    """Release the next `GROUPS` stages unread."""
    _, _, _, _, filled, emptied = ring
    for _group in range(GROUPS):
        mbarrier.wait(filled.index(stage), phase)
        mbarrier.arrive(emptied.index(stage))
        stage, phase = next_stage(stage, phase)
    return stage, phase


@gluon.jit
def scale_outputs(block, scales_ptr, first, OUTPUTS: gl.constexpr):
    """`block`, [OWN_ROWS, 128], times the scales of the outputs from `first` on."""
    outputs = first + gl.arange(0, GROUP, gl.SliceLayout(0, BLOCK_LAYOUT))
    return block * gl.load(scales_ptr + outputs, outputs < OUTPUTS, 0.0)[None, :]


@gluon.jit
def activate(gate, up):
    """silu(gate) * up in FP8, and each row's scale."""
    # A sigmoid takes two special functions and this form one. Its error is far below FP8's.
    half = gate * 0.5
    tanh = gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], gl.float32, True, 1)
    result = (half + half * tanh) * up
    scales = gl.maximum(gl.max(gl.abs(result), 1), LEAST_PEAK) * (1 / LARGEST)
    return (result * (1 / scales)[:, None]).to(gl.float8e4nv), scales


@gluon.jit
def store_block(block, out, buffer, start, count, column, SORTED: gl.constexpr):
    """Start writing the first `count` rows of `block`, [OWN_ROWS, 128], from row `start`."""
    tma.store_wait(0)
    barrier()
    buffer.reshape([OWN_ROWS, GROUP]).store(block)
    fence_async_shared()
    barrier()
    if SORTED:  # Through the window that ends at the last row, which cuts off the rest.
        tma_store(out, [start + count - OWN_ROWS, OWN_ROWS - count, column], buffer)
    else:
        tma_store(out, [0, start, column], buffer)
