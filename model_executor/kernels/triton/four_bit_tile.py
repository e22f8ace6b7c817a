"""What the two 4-bit GEMMs share: where a tile's rows lie, their codes, and the work after the sum.

A tile is BLOCK_ROWS rows of the matrix by BLOCK_TOKENS tokens. The weights are the left operand,
which Hopper can take from registers.
"""

import triton
import triton.language as tl

from model_executor.kernels import four_bit_matrix
from model_executor.kernels.triton.activation import gated_product
from model_executor.weights.formats import four_bit_spec

CHUNK = tl.constexpr(four_bit_spec.CHUNK)
SYMMETRIC_ZERO = tl.constexpr(four_bit_matrix.SYMMETRIC_ZERO)


@triton.jit
def source_rows(
    places, first_output, OUTPUTS: tl.constexpr, GATED: tl.constexpr, STACKED: tl.constexpr
):
    """The matrix (0 or 1) and the row that each of a tile's `places` reads, and if there is one.

    A gated tile has eight gate rows and then their up rows, in turn, so that one thread holds both
    sums of an output. The up rows are a second matrix if STACKED, and otherwise follow the gate's.
    """
    if GATED:
        is_up, outputs = places // 8 % 2, first_output + places // 16 * 8 + places % 8
    else:
        is_up, outputs = places * 0, first_output + places
    exists = outputs < (OUTPUTS + 7) // 8 * 8
    return is_up * STACKED, outputs + is_up * (0 if STACKED else OUTPUTS), exists


@triton.jit
def spread_pairs(words, ENCODING: tl.constexpr):
    """From a chunk's words, [rows, 8], to an int32 for each two adjacent inputs, [rows, 32].

    Each half of an int32 is an INT4 code in its low four bits, with other codes above it, or else
    the bfloat16 of an E2M1 value / 2 ** 126.
    """
    words = words.to(tl.uint32)
    if ENCODING == "int4":
        first, second, third, fourth = words, words >> 4, words >> 8, words >> 12
    else:
        first = words & 0x81C081C0
        second = (words << 3) & 0x81C081C0
        third = (words << 6) & 0x81C081C0
        fourth = (words << 1) & 0x80008000 | (words >> 5) & 0x01000100 | (words >> 4) & 0x00C000C0
    rows: tl.constexpr = words.shape[0]
    pairs = tl.join(tl.join(first, third), tl.join(second, fourth)).reshape(rows, 4, 2, 4)
    return pairs.permute(0, 2, 3, 1).reshape(rows, 32)


@triton.jit
def widen_e4m3(scales):
    """From bytes to float32, with no FP8 units. Shifted, a byte is its value / 2 ** 120."""
    return (scales.to(tl.uint32) << 20).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def finish(
    total, factors_ptr, bias_ptr, gain_ptr, first_matrix, matrices, rows, exists,
    ROWS: tl.constexpr, BIAS_ROWS: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
):  # fmt: skip
    """From the sums, [BLOCK_ROWS, BLOCK_TOKENS], to the results, [BLOCK_TOKENS, outputs]."""
    matrices += first_matrix
    if factors_ptr is not None:
        total *= tl.load(factors_ptr + matrices * ROWS + rows, exists, 0.0)[:, None]
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + matrices * BIAS_ROWS + rows, exists & (rows < BIAS_ROWS), 0.0)
        total += bias.to(tl.float32)[:, None]
    if GATED:
        outputs: tl.constexpr = total.shape[0] // 2
        tokens: tl.constexpr = total.shape[1]
        gate, up = total.reshape(outputs // 8, 2, 8, tokens).permute(0, 2, 3, 1).split()
        total = gated_product(gate, up, ACTIVATION, LIMIT).reshape(outputs, tokens)
    if gain_ptr is not None:
        total *= tl.load(gain_ptr + first_matrix // (2 if GATED else 1))
    return total.permute(1, 0)
