"""The running softmax that the attention kernels share. Scores are in base 2."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
# The starting maximum. It is finite, so that a row with no visible key gives zeros, not NaN.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def load_heads(starts, present, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """[rows, BLOCK] from a pointer to each row, with zeros past `WIDTH` and in absent rows."""
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(starts[:, None] + columns, present[:, None] & (columns < WIDTH), 0.0)


@triton.jit
def store_heads(starts, rows, present, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)[None, :]
    tl.store(starts[:, None] + columns, rows, present[:, None] & (columns < WIDTH))


@triton.jit
def accumulate(scores, values, peak, total, weighted):
    """Fold a block of keys into each row's maximum, softmax denominator and weighted sum."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    weighted = tl.dot(
        weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee"
    )
    return new_peak, total * decay + tl.sum(weights, 1), weighted
