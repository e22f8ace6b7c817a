"""The top-k of a few long rows, each split into parts so that the whole GPU works on them.

A level is a score as an ordered integer, which `index_levels` defines.

1. A row is dealt into interleaved samples, and each sample finds a level that its share of k
   scores reach. At least k scores then reach the lowest of those levels, and seldom twice as many.
2. Each part adds its scores that reach that level to the row's shortlist, in no fixed order.
3. Each part finds the k-th largest of the shortlist, counts the keys that earlier parts take, and
   writes its own after them. If the shortlist overflowed, the whole row stands in for it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_executor.kernels.gpu import current_gpu
from model_executor.kernels.triton.blocks import block_for
from model_executor.kernels.triton.index_levels import (
    ABSENT,
    INFINITY,
    bisect,
    load_block,
    load_levels,
    score_of,
    store_slots,
    sure_or_tied,
    take_keys,
)
from model_executor.kernels.triton.launching import await_inputs, launch_options

CHOICES_PER_SAMPLE = 64
SAMPLED_RUN = 8  # A sample takes this many adjacent scores, which fill a sector of the cache.
SAMPLED_ROWS = 4  # How many loads of a sample are in flight.
LISTED_PER_CHOICE = 4
PART_BLOCK, WARPS, PROGRAMS_PER_MULTIPROCESSOR, MOST_PARTS = 2048, 8, 2, 64


@triton.jit(do_not_specialize=["row_vectors"], do_not_specialize_on_alignment=["positions_ptr"])
def _bound_choice(
    scores_ptr, positions_ptr, bounds_ptr, counts_ptr, row_vectors,
    TOP_K: tl.constexpr, SAMPLES: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr,
    LANES: tl.constexpr,
):  # fmt: skip
    """Write one sample's level range to `bounds`, [tokens, 2, SAMPLES], and empty the shortlist."""
    await_inputs()
    sample, token = tl.program_id(0), tl.program_id(1).to(tl.int64)
    length = tl.load(positions_ptr + token) + 1
    if length <= TOP_K:
        return
    row_ptr, lanes = scores_ptr + token * row_vectors * 4, tl.arange(0, LANES)
    columns = (lanes // RUN * SAMPLES + sample) * RUN + lanes % RUN
    offsets = tl.arange(0, ROWS)[:, None] * (SAMPLES * LANES) + columns[None, :]
    # Only each lane's largest score is kept. A level that SHARE of those reach is still a bound.
    maxima = tl.full([LANES], ABSENT, tl.int32)
    for start in range(0, length, ROWS * SAMPLES * LANES):
        positions = start + offsets
        levels = load_levels(row_ptr, positions, positions < tl.cdiv(length, 4) * 4)
        maxima = tl.maximum(maxima, tl.max(tl.where(positions < length, levels, ABSENT), 0))
    SHARE: tl.constexpr = (TOP_K + SAMPLES - 1) // SAMPLES
    high = tl.max(maxima) + 1
    low = bisect(maxima, row_ptr, 0, tl.cast(-INFINITY, tl.int32), high, SHARE, SHARE)[0]
    tl.store(bounds_ptr + token * 2 * SAMPLES + sample, low)
    tl.store(bounds_ptr + (token * 2 + 1) * SAMPLES + sample, high)
    tl.store(counts_ptr + token, 0, sample == 0)


@triton.jit
def _row_bounds(bounds_ptr, token, SAMPLES: tl.constexpr):
    lows = bounds_ptr + token * 2 * SAMPLES + tl.arange(0, SAMPLES)
    return tl.min(tl.load(lows)), tl.max(tl.load(lows + SAMPLES))


@triton.jit
def _own_part(length):
    """This program's first and end positions. The first starts a vector of four."""
    size = tl.cdiv(length, 4 * tl.num_programs(0)) * 4
    first = tl.program_id(0) * size
    return first, tl.minimum(first + size, length)


@triton.jit(do_not_specialize=["row_vectors"], do_not_specialize_on_alignment=["positions_ptr"])
def _list_choice(
    scores_ptr, positions_ptr, bounds_ptr, counts_ptr, listed_scores_ptr, listed_positions_ptr,
    row_vectors,
    TOP_K: tl.constexpr, SAMPLES: tl.constexpr, ROOM: tl.constexpr, PART_BLOCK: tl.constexpr,
):  # fmt: skip
    """Add one part to the two lists, [tokens, ROOM]. `counts` also counts what does not fit."""
    await_inputs()
    token = tl.program_id(1).to(tl.int64)
    length = tl.load(positions_ptr + token) + 1
    if length <= TOP_K:
        return
    row_ptr = scores_ptr + token * row_vectors * 4
    low = _row_bounds(bounds_ptr, token, SAMPLES)[0]
    first, end = _own_part(length)
    for start in range(first, end, PART_BLOCK):
        levels, positions = load_block(row_ptr, start, end, PART_BLOCK)
        listed = (levels >= low).to(tl.int32)
        earlier = tl.atomic_add(counts_ptr + token, tl.sum(listed), sem="relaxed")
        places = earlier + tl.cumsum(listed, 0) - 1
        fits = (listed > 0) & (places < ROOM)
        tl.store(listed_scores_ptr + token * ROOM + places, score_of(levels), fits)
        tl.store(listed_positions_ptr + token * ROOM + places, positions, fits)


@triton.jit(
    do_not_specialize=["table_stride", "row_vectors"],
    do_not_specialize_on_alignment=["request_indices_ptr", "positions_ptr", "out_ptr"],
)
def _take_choice(
    scores_ptr, request_indices_ptr, positions_ptr, table_ptr, bounds_ptr, counts_ptr,
    listed_scores_ptr, listed_positions_ptr, out_ptr, table_stride, row_vectors,
    TOP_K: tl.constexpr, PAGE: tl.constexpr, SAMPLES: tl.constexpr, ROOM: tl.constexpr,
    PART_BLOCK: tl.constexpr, LIST_BLOCK: tl.constexpr,
):  # fmt: skip
    """Write the KV slots of one part's chosen keys to their places in `out`, [tokens, TOP_K]."""
    await_inputs()
    token = tl.program_id(1).to(tl.int64)
    length = tl.load(positions_ptr + token) + 1
    pages_ptr = table_ptr + tl.load(request_indices_ptr + token) * table_stride
    row_ptr, out_ptr = scores_ptr + token * row_vectors * 4, out_ptr + token * TOP_K
    first, end = _own_part(length)
    if length <= TOP_K:
        for start in range(first, end, PART_BLOCK):
            own = start + tl.arange(0, PART_BLOCK)
            store_slots(out_ptr + own, pages_ptr, own, own < end, PAGE)
        return

    count = tl.load(counts_ptr + token)
    low, high = _row_bounds(bounds_ptr, token, SAMPLES)
    is_listed = count <= ROOM
    list_ptr = listed_scores_ptr + token * ROOM if is_listed else row_ptr
    count = count if is_listed else length
    levels = load_block(list_ptr, 0, count, LIST_BLOCK)[0]
    low, high, sure = bisect(levels, list_ptr, count, low, high, TOP_K, TOP_K)

    # The keys that earlier parts write say where this part's keys go, and how many ties are left.
    sure_before, ties_before = 0, 0
    for start in range(0, count if is_listed else first, LIST_BLOCK):
        listed, places = load_block(list_ptr, start, count, LIST_BLOCK)
        if is_listed:  # LIST_BLOCK divides ROOM, so the load needs no mask.
            places = tl.load(listed_positions_ptr + token * ROOM + places)
        flags = sure_or_tied(listed, low, high)
        totals = tl.sum(tl.where(places < first, flags, 0))
        sure_before, ties_before = sure_before + (totals & 0xFFFF), ties_before + (totals >> 16)
    ties_before = tl.minimum(ties_before, TOP_K - sure)
    ties_left, out_ptr = TOP_K - sure - ties_before, out_ptr + sure_before + ties_before
    for start in range(first, end, PART_BLOCK):
        own_levels, positions = load_block(row_ptr, start, end, PART_BLOCK)
        ties_left, out_ptr = take_keys(
            own_levels, positions, low, high, ties_left, out_ptr, pages_ptr, PAGE
        )


def choose_in_parts(
    scores: Tensor,
    request_indices: Tensor,
    positions: Tensor,
    page_table: Tensor,
    page_size: int,
    out: Tensor,
) -> None:
    count, top_k = out.shape
    choices = block_for(top_k)
    samples, room = max(choices // CHOICES_PER_SAMPLE, 2), LISTED_PER_CHOICE * choices
    lanes = room // samples
    parts = min(PROGRAMS_PER_MULTIPROCESSOR * current_gpu().wave // count, MOST_PARTS)
    rows = {
        "scores_ptr": scores, "positions_ptr": positions, "row_vectors": scores.shape[1] // 4,
        "bounds_ptr": out.new_empty(count, 2, samples), "counts_ptr": out.new_empty(count),
        "TOP_K": top_k, "SAMPLES": samples, **launch_options(overlap=True),
    }  # fmt: skip
    lists = {
        "listed_scores_ptr": out.new_empty(count, room, dtype=torch.float32),
        "listed_positions_ptr": out.new_empty(count, room),
        "ROOM": room, "PART_BLOCK": min(PART_BLOCK, room), "num_warps": WARPS,
    }  # fmt: skip
    _bound_choice[(samples, count)](
        **rows, RUN=min(SAMPLED_RUN, lanes), ROWS=SAMPLED_ROWS, LANES=lanes, num_warps=1
    )
    _list_choice[(parts, count)](**rows, **lists)
    _take_choice[(parts, count)](
        **rows, **lists, request_indices_ptr=request_indices, table_ptr=page_table, out_ptr=out,
        table_stride=page_table.stride(0), PAGE=page_size, LIST_BLOCK=room // 2,
    )  # fmt: skip
