"""Each token's k best keys, exactly, with no sort and with lengths that only the device knows.

One program serves a token. It bisects on the value of a score until k scores lie above, and then
writes those out in order. Each probe counts a block of scores that it holds in registers.

A longer row is first cut to a shortlist. The k-th largest of the maxima of a block's lanes is at
most the row's k-th largest, and with four lanes for each choice, few other scores reach it. If too
many do, as when most are equal, every probe reads the whole row.

Too few tokens to fill the GPU go to `index_choice_split`, which gives the same result.
"""

import triton
import triton.language as tl
from torch import Tensor

from model_executor.kernels.gpu import current_gpu
from model_executor.kernels.triton.blocks import block_for
from model_executor.kernels.triton.index_choice_split import choose_in_parts
from model_executor.kernels.triton.index_levels import (
    ABSENT,
    INFINITY,
    bisect,
    load_block,
    load_levels,
    store_slots,
    take_keys,
)
from model_executor.kernels.triton.launching import await_inputs, launch_options

LANES_PER_CHOICE, LANES_PER_WARP, MOST_WARPS = 4, 512, 16
FEWEST_PARTS = 4  # With fewer multiprocessors for each token, splitting gains nothing.


@triton.jit
def _shortlist(row_ptr, length, list_ptr, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """List the positions that may be chosen, if they fit. Returns their count and level range."""
    maxima = tl.full([BLOCK], ABSENT, tl.int32)
    for start in tl.range(0, length, BLOCK, loop_unroll_factor=2):
        maxima = tl.maximum(maxima, load_block(row_ptr, start, length, BLOCK)[0])
    high = tl.max(maxima) + 1
    low = bisect(maxima, row_ptr, 0, tl.cast(-INFINITY, tl.int32), high, TOP_K, TOP_K * 3 // 2)[0]
    count = 0
    for start in range(0, length, BLOCK):
        levels, positions = load_block(row_ptr, start, length, BLOCK)
        listed = (levels >= low).to(tl.int32)
        places = count + tl.cumsum(listed, 0) - 1
        tl.store(list_ptr + places, positions, (listed > 0) & (places < BLOCK))
        count += tl.sum(listed)
    tl.debug_barrier()  # Other threads read the list.
    return count, low, high


@triton.jit(
    do_not_specialize=["table_stride", "row_vectors"],
    do_not_specialize_on_alignment=["request_indices_ptr", "positions_ptr", "out_ptr"],
)
def _choose_keys(
    scores_ptr, request_indices_ptr, positions_ptr, table_ptr, lists_ptr, out_ptr,
    table_stride, row_vectors,
    TOP_K: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    length = tl.load(positions_ptr + token) + 1
    pages_ptr = table_ptr + tl.load(request_indices_ptr + token) * table_stride
    row_ptr, list_ptr = scores_ptr + token * row_vectors * 4, lists_ptr + token * BLOCK
    out_ptr += token * TOP_K
    lanes = tl.arange(0, BLOCK)
    if length <= TOP_K:
        store_slots(out_ptr + lanes, pages_ptr, lanes, lanes < length, PAGE)
        return

    listed, low, high = BLOCK + 1, tl.cast(-INFINITY, tl.int32), tl.cast(INFINITY + 1, tl.int32)
    if length > BLOCK:
        listed, low, high = _shortlist(row_ptr, length, list_ptr, TOP_K, BLOCK)
    if listed <= BLOCK:
        positions = tl.load(list_ptr + lanes, lanes < listed, 0)
        levels = load_levels(row_ptr, positions, lanes < listed)
        length = 0  # No later block is needed.
    else:
        levels, positions = load_block(row_ptr, 0, length, BLOCK)
    low, high, sure = bisect(levels, row_ptr, length, low, high, TOP_K, TOP_K)
    ties_left, out_ptr = take_keys(
        levels, positions, low, high, TOP_K - sure, out_ptr, pages_ptr, PAGE
    )
    for start in range(BLOCK, length, BLOCK):
        levels, positions = load_block(row_ptr, start, length, BLOCK)
        ties_left, out_ptr = take_keys(
            levels, positions, low, high, ties_left, out_ptr, pages_ptr, PAGE
        )


def choose_keys(
    scores: Tensor,
    request_indices: Tensor,
    positions: Tensor,
    page_table: Tensor,
    page_size: int,
    out: Tensor,
) -> None:
    """The rows of `scores` must be whole vectors of four."""
    count, top_k = out.shape
    block = LANES_PER_CHOICE * block_for(top_k)
    assert scores.shape[1] % 4 == 0 and scores.is_contiguous()
    if scores.shape[1] > block and FEWEST_PARTS * count <= current_gpu().wave:
        choose_in_parts(scores, request_indices, positions, page_table, page_size, out)
        return
    _choose_keys[(count,)](
        scores_ptr=scores, request_indices_ptr=request_indices, positions_ptr=positions,
        table_ptr=page_table, lists_ptr=out.new_empty(count, block), out_ptr=out,
        table_stride=page_table.stride(0), row_vectors=scores.shape[1] // 4,
        TOP_K=top_k, PAGE=page_size, BLOCK=block,
        num_warps=min(max(block // LANES_PER_WARP, 1), MOST_WARPS), **launch_options(overlap=True),
    )  # fmt: skip
