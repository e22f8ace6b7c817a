"""The ring of stages in `four_bit_gluon`: copies into it, and products from it.

A stage holds a few chunks of the tile's codes and tokens, and their groups' scales and zeros. The
weights are unpacked in registers, two to an instruction, and go from there to the tensor cores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from model_executor.kernels.triton.four_bit_tile import (
    CHUNK,
    SYMMETRIC_ZERO,
    spread_pairs,
    widen_e4m3,
)
from model_executor.kernels.triton.gluon_compat import async_load

# PTX from a pair of codes ($2), its scale ($3) and any offset ($4) to two weights. A code ORed into
# `magic`, a float of 128 or 1,024, adds itself to it, and the offset is minus `magic` and the zero.
# Before Hopper, bfloat16 pairs have only fma, so `unit` is a factor of 1 or an addend of -0.
_SCALE = (
    "{{.reg .b32 pair, both, unit; {} mov.b32 both, {{$3, $3}}; mov.b32 unit, 0x80008000; "
    "fma.rn.{}x2 pair, pair, both, unit; mov.b32 {{$0, $1}}, pair;}}"
)
_CENTER = (
    "lop3.b32 pair, $2, 0x000F000F, {magic}, 0xEA; mov.b32 both, {{$4, $4}}; "
    "mov.b32 unit, {one}; fma.rn.{kind}x2 pair, pair, unit, both;"
)
_CENTER_BF16 = _CENTER.format(magic="0x43004300", one="0x3F803F80", kind="bf16")
_CENTER_FP16 = _CENTER.format(magic="0x64006400", one="0x3C003C00", kind="f16")
E2M1 = gl.constexpr(_SCALE.format("mov.b32 pair, $2;", "bf16"))
INT4_BF16 = gl.constexpr(_SCALE.format(_CENTER_BF16, "bf16"))
INT4_FP16 = gl.constexpr(_SCALE.format(_CENTER_FP16, "f16"))
# An NVFP4 scale times 2 ** 126 would overflow, so the sums come out this many times too small.
NVFP4_SHORTFALL = gl.constexpr(256.0)
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
X_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))


@gluon.constexpr_function
def _words_layout(warps):
    """A chunk's words, [16 * warps, 8], each in the thread whose operands it holds."""
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [8, 0]],
        lane_bases=[[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16 << bit, 0] for bit in range(warps.bit_length() - 1)],
        block_bases=[],
        shape=[16 * warps, 8],
    )


@gluon.constexpr_function
def _sums_layout(warps, tokens, by_warpgroup):
    version, instruction = ([3, 0], [16, tokens, 16]) if by_warpgroup else ([2, 0], [16, 8])
    return gl.NVMMADistributedLayout(version, [warps, 1], instruction)


@gluon.jit
def allocate_ring(x_ptr, scales_ptr, P: gl.constexpr):
    x_shape: gl.constexpr = [P.stages, P.chunks * P.tile_tokens, CHUNK]
    scale_shape: gl.constexpr = [P.stages, P.step_groups, P.tile_rows]
    x = gl.allocate_shared_memory(x_ptr.dtype.element_ty, x_shape, X_LAYOUT)
    codes = gl.allocate_shared_memory(gl.int32, [P.stages, P.chunks * P.tile_rows, 8], PLAIN)
    scales = gl.allocate_shared_memory(scales_ptr.dtype.element_ty, scale_shape, PLAIN)
    zeros = gl.allocate_shared_memory(gl.uint8, scale_shape, PLAIN) if P.has_zeros else scales
    return x, codes, scales, zeros


@gluon.jit
def _copy(target, source, step):
    """An element is read until the step that `ends` gives it, and is zero from then on."""
    pointer, offsets, stride, ends = source
    async_load(target, pointer + step * stride + offsets, step < ends)


@gluon.jit
def copy_weights(ring, stage, sources, step, P: gl.constexpr):
    _copy(ring[1].index(stage), sources[0], step)
    _copy(ring[2].index(stage), sources[1], step)
    if P.has_zeros:
        _copy(ring[3].index(stage), sources[2], step)


@gluon.jit
def copy_tokens(ring, stage, source, step):
    _copy(ring[0].index(stage), source, step)


@gluon.jit
def _unpack(words, scales, zeros, P: gl.constexpr):
    """[rows, CHUNK] weights, from `words`, [rows, 8], and shared [groups, rows] of the others."""
    rows: gl.constexpr = words.shape[0]
    groups: gl.constexpr = scales.shape[0]
    pairs = spread_pairs(words, P.encoding)
    pairs = pairs.reshape(rows, groups, 32 // groups).permute(1, 0, 2)
    by_group: gl.constexpr = gl.SliceLayout(2, pairs.type.layout)
    factors = scales.load(by_group)[:, :, None]
    # The assembly is marked impure, so that it stays after the wait that frees its registers.
    if P.encoding == "int4":
        is_half: gl.constexpr = factors.dtype == gl.float16
        offsets = gl.full(factors.shape, SYMMETRIC_ZERO, gl.uint16, factors.type.layout)
        if P.has_zeros:
            offsets = zeros.load(by_group).to(gl.uint16)[:, :, None]
        # Minus `magic` is 0xE400 in float16 and 0xC300 in bfloat16.
        even, odd = gl.inline_asm_elementwise(
            INT4_FP16 if is_half else INT4_BF16, "=h,=h,r,h,h",
            [pairs, factors, offsets + (0xE400 if is_half else 0xC300)],
            (factors.dtype, factors.dtype), False, 1,
        )  # fmt: skip
    else:
        if P.encoding == "mxfp4":
            factors = factors.to(gl.uint16) * 128 + 126 * 128  # The scale times 2**126, in bf16.
        else:
            factors = widen_e4m3(factors)
            factors = (factors * (2.0**126 / NVFP4_SHORTFALL)).to(gl.bfloat16)
        even, odd = gl.inline_asm_elementwise(
            E2M1, "=h,=h,r,h", [pairs, factors], (gl.bfloat16, gl.bfloat16), False, 1
        )
    return gl.join(even, odd).permute(1, 0, 2, 3).reshape(rows, CHUNK)


@gluon.jit
def start_sums(ROWS: gl.constexpr, P: gl.constexpr):
    """A tuple of sums, each of 16 rows a warp. Few rows at a time need few operand registers."""
    warps: gl.constexpr = gl.num_warps()
    layout: gl.constexpr = _sums_layout(warps, P.tile_tokens, P.by_warpgroup)
    totals = ()
    for _ in gl.static_range(ROWS // (16 * warps)):
        totals += (gl.zeros([16 * warps, P.tile_tokens], gl.float32, layout),)
    return totals


@gluon.jit
def _multiply(total, ring, stage, FIRST: gl.constexpr, PLACE: gl.constexpr, P: gl.constexpr):
    """Start the product of the chunk at PLACE, from row FIRST, and finish the one before it."""
    x_stages, code_stages, scale_stages, zero_stages = ring
    rows: gl.constexpr = total.shape[0]
    groups: gl.constexpr = (CHUNK + P.group - 1) // P.group
    codes = code_stages.index(stage).slice(PLACE * P.tile_rows + FIRST, rows)
    scales = scale_stages.index(stage).slice(PLACE * CHUNK // P.group, groups)
    zeros = zero_stages.index(stage).slice(PLACE * CHUNK // P.group, groups)
    weights = _unpack(
        codes.load(_words_layout(gl.num_warps())),
        scales.slice(FIRST, rows, dim=1), zeros.slice(FIRST, rows, dim=1), P,
    )  # fmt: skip
    operand: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, 2)
    weights = gl.convert_layout(weights, operand, assert_trivial=True)
    x = x_stages.index(stage).slice(PLACE * P.tile_tokens, P.tile_tokens).permute((1, 0))
    if P.by_warpgroup:
        total = warpgroup_mma_wait(1, deps=[warpgroup_mma(weights, x, total, is_async=True)])
    else:
        total = mma_v2(weights, x.load(gl.DotOperandLayout(1, total.type.layout, 2)), total)
    return total


@gluon.jit
def multiply_stage(
    totals, ring, stage, FIRST_ROW: gl.constexpr, CHUNKS: gl.constexpr, P: gl.constexpr
):
    """Add the products of a stage's first CHUNKS chunks to `totals`. The last may still run."""
    rows: gl.constexpr = totals[0].shape[0]
    for chunk in gl.static_range(CHUNKS):
        sums = ()
        for part in gl.static_range(len(totals)):
            sums += (_multiply(totals[part], ring, stage, FIRST_ROW + part * rows, chunk, P),)
        totals = sums
    return totals


@gluon.jit
def await_sums(totals, P: gl.constexpr):
    sums = ()
    for part in gl.static_range(len(totals)):
        sums += (warpgroup_mma_wait(0, deps=[totals[part]]) if P.by_warpgroup else totals[part],)
    return sums
