"""Absorbed MLA on Hopper over keys that are chosen one by one, and so lie anywhere in the cache.

The warps that weigh and mix are those of `absorbed_attention`. Only the loader differs: the copy
engine cannot gather rows, so a whole warpgroup copies them, 16 bytes a thread at a time.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from model_executor.kernels.interface import Attend, HeadLayout, LayerCache, Query, QueryTiles
from model_executor.kernels.triton import absorbed_attention, paged_attention
from model_executor.kernels.triton.absorbed_attention import LOADING_REGISTERS, MIXING_REGISTERS
from model_executor.kernels.triton.absorbed_ring import (
    HALF,
    LATENT,
    LEFT,
    RIGHT,
    ROPE,
    ROWS,
    await_place,
    make_ring,
    place_of,
    stage_of,
)
from model_executor.kernels.triton.absorbed_warps import mix_items, own_rows, weigh_items
from model_executor.kernels.triton.gluon_compat import async_load, barrier
from model_executor.kernels.triton.launching import await_inputs
from model_executor.kernels.triton.share_plan import (
    BLOCK_KEYS,
    END_KEY,
    FIRST_KEY,
    FIRST_TOKEN,
    ITEM_FIELDS,
    TOKENS,
)

# Eight threads copy 128 adjacent bytes, and each thread serves four rows.
COPYING = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def _copy_columns(target, rows):
    columns = gl.arange(0, target.shape[1], gl.SliceLayout(0, COPYING))
    async_load(target, rows[:, None] + columns[None, :], cache_modifier=".cg")


@gluon.jit
def _signal_when_copied(loaded):
    """Each thread first adds an arrival to what the barrier expects, which its copies then make."""
    async_copy.mbarrier_arrive(loaded, increment_count=True)
    barrier()
    mbarrier.arrive(loaded)


@gluon.jit
def _copy_turn(ring, turn, latents, ropes):
    """`latents` and `ropes` point to each row's two parts."""
    await_place(ring, turn, LEFT)
    _copy_columns(ring.halves.index(place_of(turn, LEFT)), latents)
    _signal_when_copied(ring.left_loaded.index(stage_of(turn)))
    await_place(ring, turn, RIGHT)
    _copy_columns(ring.halves.index(place_of(turn, RIGHT)), latents + HALF)
    _copy_columns(ring.ropes.index(stage_of(turn)), ropes)
    _signal_when_copied(ring.right_loaded.index(stage_of(turn)))


@gluon.jit
def _gather_items(
    ring, share, query_ptr, tail_ptr, keys_ptr, chosen_ptr,
    HEADS: gl.constexpr, TOP_K: gl.constexpr, TOKEN_STRIDE: gl.constexpr, HEAD_STRIDE: gl.constexpr,
):  # fmt: skip
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, COPYING))
    items_ptr, first_item, end_item = share
    turn = 0
    for index in range(first_item, end_item):
        item = items_ptr + index * ITEM_FIELDS
        if gl.load(item + TOKENS) > 0:
            token, heads = gl.load(item + FIRST_TOKEN), own_rows(HEADS)[1] + rows
            tails = tail_ptr + (token * TOKEN_STRIDE + heads * HEAD_STRIDE)
            _copy_turn(ring, turn, query_ptr + (token * HEADS + heads) * LATENT, tails)
            turn += 1
            end = token * TOP_K + gl.load(item + END_KEY)
            for start in range(token * TOP_K + gl.load(item + FIRST_KEY), end, BLOCK_KEYS):
                # The last key fills out a block, since any other slot may hold NaN.
                slots = gl.load(chosen_ptr + gl.minimum(start + rows, end - 1))
                entries = keys_ptr + slots.to(gl.int64) * (LATENT + ROPE)
                _copy_turn(ring, turn, entries, entries + LATENT)
                turn += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit(do_not_specialize_on_alignment=["positions_ptr", "chosen_ptr"])
def _attend_gathered(
    query_ptr,  # [tokens, HEADS, LATENT]
    tail_ptr,  # [tokens, HEADS, ROPE]
    keys_ptr,  # [KV slots, LATENT + ROPE]
    chosen_ptr,  # [tokens, TOP_K]
    out,  # From here on, as in `absorbed_attention`.
    partials,
    log_sums_ptr,
    items_ptr,
    spans_ptr,
    positions_ptr,
    scale,
    HEADS: gl.constexpr,
    TOP_K: gl.constexpr,
    TOKEN_STRIDE: gl.constexpr,  # The tail's two strides.
    HEAD_STRIDE: gl.constexpr,
):
    ring = make_ring(out.dtype)
    await_inputs()
    span = spans_ptr + gl.program_id(1) * 2
    share = items_ptr, gl.load(span), gl.load(span + 1)
    PIECE: gl.constexpr = 1
    gl.warp_specialize(
        [
            (weigh_items, (ring, share, positions_ptr, log_sums_ptr, scale, HEADS, PIECE)),
            (mix_items, (ring, share, out, partials, HEADS, LEFT)),
            (mix_items, (ring, share, out, partials, HEADS, RIGHT)),
            (_gather_items, (ring, share, query_ptr, tail_ptr, keys_ptr, chosen_ptr,
                             HEADS, TOP_K, TOKEN_STRIDE, HEAD_STRIDE)),
        ],
        worker_num_warps=[4, 4, 4],
        worker_num_regs=[MIXING_REGISTERS, MIXING_REGISTERS, LOADING_REGISTERS],
    )  # fmt: skip


def plan_chosen_attention(tiles: QueryTiles, heads: HeadLayout) -> Attend:
    if not absorbed_attention.suits_any_pages(tiles, heads):
        return paged_attention.plan_paged_attention(tiles, heads)
    return plan_gathered_attention(tiles, heads)


def plan_gathered_attention(tiles: QueryTiles, heads: HeadLayout) -> Attend:
    def inputs(query: Query, cache: LayerCache) -> dict[str, Any]:
        assert query.tail is not None and query.main.is_contiguous()
        return {
            "query_ptr": query.main,
            "tail_ptr": query.tail,
            "keys_ptr": cache.keys,
            "chosen_ptr": tiles.page_table,
            "TOP_K": tiles.page_table.stride(0),
            "TOKEN_STRIDE": query.tail.stride(0),
            "HEAD_STRIDE": query.tail.stride(1),
        }

    return absorbed_attention.plan_launch(_attend_gathered, inputs, tiles, heads)
