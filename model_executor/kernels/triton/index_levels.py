"""The steps of an exact top-k: find the k-th largest score, and write the keys that reach it."""

import triton
import triton.language as tl

# A level is an int32 that is ordered as its score is. A NaN counts as an infinity.
INFINITY = tl.constexpr(0x7F800000)
ABSENT = tl.constexpr(-INFINITY.value - 1)


@triton.jit
def load_levels(row_ptr, positions, present):
    bits = tl.load(row_ptr + positions, present, 0.0).to(tl.int32, bitcast=True)
    magnitudes = tl.minimum(bits & 0x7FFFFFFF, INFINITY)
    return tl.where(present, tl.where(bits < 0, -magnitudes, magnitudes), ABSENT)


@triton.jit
def score_of(levels):
    """A score that `load_levels` reads as each of `levels`."""
    magnitudes = tl.abs(levels).to(tl.float32, bitcast=True)
    return tl.where(levels < 0, -magnitudes, magnitudes)


@triton.jit
def load_block(row_ptr, start, length, BLOCK: tl.constexpr):
    """A block's levels and positions. The load is masked by whole vectors, to stay vectorised."""
    positions = start + tl.arange(0, BLOCK)
    levels = load_levels(row_ptr, positions, positions < tl.cdiv(length, 4) * 4)
    return tl.where(positions < length, levels, ABSENT), positions


@triton.jit
def bisect(levels, row_ptr, length, low, high, TOP_K: tl.constexpr, ENOUGH: tl.constexpr):
    """Narrow [low, high) around the k-th largest of `levels` and of the row's later blocks.

    At least k levels always reach `low`, and fewer reach `high`. It stops once at most ENOUGH reach
    `low`, or the range holds one level. It also returns how many reach `high`.
    """
    BLOCK: tl.constexpr = levels.shape[0]
    from_low, from_high = ENOUGH + 1, 0
    while (from_low > ENOUGH) & (low + 1 < high):
        middle = (low & high) + ((low ^ high) >> 1)  # Their mean, with no overflow.
        reached = (levels >= middle).to(tl.int32)
        for start in range(BLOCK, length, BLOCK):
            reached += (load_block(row_ptr, start, length, BLOCK)[0] >= middle).to(tl.int32)
        count = tl.sum(reached)
        if count >= TOP_K:
            low, from_low = middle, count
        else:
            high, from_high = middle, count
    return low, high, from_high


@triton.jit
def store_slots(targets, pages_ptr, positions, present, PAGE: tl.constexpr):
    pages = tl.load(pages_ptr + positions // PAGE, present, 0)
    tl.store(targets, pages * PAGE + positions % PAGE, present)


@triton.jit
def sure_or_tied(levels, low, high):
    """1 from `high` up, and 1 << 16 in [low, high), so that one sum counts both kinds."""
    return tl.where(levels >= high, 1, (levels >= low).to(tl.int32) << 16)


@triton.jit
def take_keys(levels, positions, low, high, ties_left, out_ptr, pages_ptr, PAGE: tl.constexpr):
    """Write the keys from `high` up, and the first `ties_left` of those in [low, high).

    Returns the ties that are then left, and where the next key goes.
    """
    flags = sure_or_tied(levels, low, high)
    counts, totals = tl.cumsum(flags, 0), tl.sum(flags)
    places = (counts & 0xFFFF) + tl.minimum(counts >> 16, ties_left) - 1
    is_taken = (flags == 1) | ((flags > 1) & (counts >> 16 <= ties_left))
    store_slots(out_ptr + places, pages_ptr, positions, is_taken, PAGE)
    ties = tl.minimum(totals >> 16, ties_left)
    return ties_left - ties, out_ptr + (totals & 0xFFFF) + ties
