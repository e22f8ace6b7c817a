"""The 4-bit GEMM for any dtype and alignment, and the kernel that unpacks a whole matrix."""

import triton
import triton.language as tl

from model_executor.kernels.triton.expert_tiles import own_tile
from model_executor.kernels.triton.four_bit_tile import (
    CHUNK,
    SYMMETRIC_ZERO,
    finish,
    source_rows,
    spread_pairs,
    widen_e4m3,
)
from model_executor.kernels.triton.launching import await_inputs


@triton.jit
def _float_from(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _load_chunk(
    codes_ptr, scales_ptr, zeros_ptr, matrices, rows, exists, chunk,
    ENCODING: tl.constexpr, GROUP: tl.constexpr, INPUTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The weights of one chunk, without their rows' factors, as float32 [len(rows), CHUNK]."""
    height: tl.constexpr = rows.shape[0]
    all_groups: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    own_groups: tl.constexpr = (CHUNK + GROUP - 1) // GROUP
    firsts = ((matrices * tl.cdiv(INPUTS, CHUNK) + chunk) * ROWS + rows) * 8
    words = tl.load(codes_ptr + firsts[:, None] + tl.arange(0, 8)[None, :], exists[:, None], 0)
    groups = chunk * CHUNK // GROUP + tl.arange(0, own_groups)[None, :]
    places = (matrices[:, None] * all_groups + groups) * ROWS + rows[:, None]
    inside = exists[:, None] & (groups < all_groups)
    scales = tl.load(scales_ptr + places, inside, 0)[:, :, None]
    pairs = spread_pairs(words, ENCODING).reshape(height, own_groups, 32 // own_groups)
    if ENCODING == "int4":  # As a float32, 0x4B000000 | code is 2 ** 23 + code.
        zeros = 2.0**23 + SYMMETRIC_ZERO
        if zeros_ptr is not None:
            zeros = 2.0**23 + tl.load(zeros_ptr + places, inside, 0).to(tl.float32)[:, :, None]
        even = _float_from(pairs & 15 | 0x4B000000) - zeros
        odd = _float_from((pairs >> 16) & 15 | 0x4B000000) - zeros
        scales = scales.to(tl.float32)
    else:
        even, odd = _float_from(pairs << 16), _float_from(pairs & 0xFFFF0000)
        if ENCODING == "mxfp4":
            scales = _float_from((scales.to(tl.uint32) + 126) << 23)
        else:
            scales = widen_e4m3(scales)
            even, odd = even * 2.0**126, odd * 2.0**126
    return tl.join(even * scales, odd * scales).reshape(height, CHUNK)


@triton.jit(do_not_specialize=["token_count"])
def four_bit_gemm(
    x_ptr,  # [tokens, X_STRIDE]. For the experts' down GEMM, it has a row for each pair.
    codes_ptr, scales_ptr, zeros_ptr, factors_ptr,  # A `FourBitMatrix` with ROWS rows.
    bias_ptr,  # [matrices, BIAS_ROWS], or None.
    gain_ptr,  # [EXPERTS], or None.
    out_ptr,  # [tokens or pairs, SPLITS, OUTPUTS]
    counts_ptr, pairs_ptr,  # Of `Routes`. Both are None for a dense matrix.
    token_count,
    ENCODING: tl.constexpr, GROUP: tl.constexpr, X_STRIDE: tl.constexpr, INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr, ROWS: tl.constexpr, BIAS_ROWS: tl.constexpr, GATED: tl.constexpr,
    ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, STAGES: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """Compute one tile. The grid is [tiles of rows, tiles of tokens, SPLITS]."""
    stacked: tl.constexpr = GATED and pairs_ptr is not None
    all_chunks: tl.constexpr = (INPUTS + CHUNK - 1) // CHUNK
    await_inputs()
    if pairs_ptr is None:
        first_matrix = 0
        targets = tl.program_id(1) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
        targets = tl.where(targets < token_count, targets, -1)
    else:
        expert, targets = own_tile(
            counts_ptr, pairs_ptr, token_count, EXPERTS, TOP_K, BLOCK_EXPERTS, BLOCK_K, BLOCK_TOKENS
        )
        if expert < 0:
            return
        first_matrix = expert * (2 if GATED else 1)
        codes_ptr += first_matrix.to(tl.int64) * (all_chunks * ROWS * 8)
        skipped = first_matrix.to(tl.int64) * (tl.cdiv(INPUTS, GROUP) * ROWS)
        scales_ptr += skipped
        if zeros_ptr is not None:
            zeros_ptr += skipped
    present, targets = (targets >= 0)[:, None], tl.maximum(targets, 0).to(tl.int64)[:, None]
    x_ptrs = x_ptr + (targets // TOP_K if stacked else targets) * X_STRIDE

    width: tl.constexpr = BLOCK_ROWS // 2 if GATED else BLOCK_ROWS
    places, first_output = tl.arange(0, BLOCK_ROWS), tl.program_id(0) * width
    matrices, rows, exists = source_rows(places, first_output, OUTPUTS, GATED, stacked)
    total = tl.zeros([BLOCK_ROWS, BLOCK_TOKENS], tl.float32)
    for index in tl.range(all_chunks // SPLITS, num_stages=STAGES):
        chunk = tl.program_id(2) * (all_chunks // SPLITS) + index
        inputs = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
        x = tl.load(x_ptrs + inputs, present & (inputs < INPUTS), 0.0)
        weights = _load_chunk(
            codes_ptr, scales_ptr, zeros_ptr, matrices, rows, exists, chunk,
            ENCODING, GROUP, INPUTS, ROWS,
        )  # fmt: skip
        total = tl.dot(weights.to(x.dtype), tl.trans(x), total, input_precision="ieee")
    result = finish(
        total, factors_ptr, bias_ptr, gain_ptr, first_matrix, matrices, rows, exists,
        ROWS, BIAS_ROWS, GATED, ACTIVATION, LIMIT,
    )  # fmt: skip
    outputs = first_output + tl.arange(0, width)[None, :]
    out_ptrs = out_ptr + (targets * SPLITS + tl.program_id(2)) * OUTPUTS + outputs
    tl.store(out_ptrs, result, present & (outputs < OUTPUTS))


@triton.jit
def unpack_matrix(
    codes_ptr, scales_ptr, zeros_ptr, factors_ptr,
    out_ptr,  # [OUTPUTS, INPUTS]
    ENCODING: tl.constexpr, GROUP: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    """Write one chunk of BLOCK_ROWS rows. The grid is [chunks, tiles of rows]."""
    await_inputs()
    chunk, rows = tl.program_id(0), tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    exists = rows < OUTPUTS
    weights = _load_chunk(
        codes_ptr, scales_ptr, zeros_ptr, 0 * rows, rows, exists, chunk,
        ENCODING, GROUP, INPUTS, ROWS,
    )  # fmt: skip
    if factors_ptr is not None:
        weights *= tl.load(factors_ptr + rows, exists)[:, None]
    inputs = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
    targets = out_ptr + rows.to(tl.int64)[:, None] * INPUTS + inputs
    tl.store(targets, weights, exists[:, None] & (inputs < INPUTS))
