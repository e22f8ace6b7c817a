"""Absorbed MLA on Hopper, for a rank with so many heads that arithmetic rivals reading the cache.

One program fills a multiprocessor. It attends for 64 heads of one token of a tile, over one share
of the step's keys. A share's programs read the same keys at once, so most find them in L2.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from model_executor.kernels.gpu import current_gpu
from model_executor.kernels.interface import Attend, HeadLayout, LayerCache, Query, QueryTiles
from model_executor.kernels.triton.absorbed_ring import (
    BOX,
    HALF,
    LATENT,
    LEFT,
    RIGHT,
    ROPE,
    ROWS,
    STRIP,
    make_ring,
)
from model_executor.kernels.triton.absorbed_warps import load_items, mix_items, weigh_items
from model_executor.kernels.triton.launching import await_inputs, launch_options
from model_executor.kernels.triton.share_merge import merge_shares
from model_executor.kernels.triton.share_plan import BLOCK_KEYS, plan_shares
from model_executor.kernels.triton.softmax import LOG2_E

SHORTEST_PIECE = 16  # Keys that one copy takes from a page.
# Wider tiles are often part empty, and their programs would divide the multiprocessors badly.
WIDEST_TILE = 8
# Registers a thread. The warpgroup that weighs gets what is left of four times the first figure.
STARTING_REGISTERS, MIXING_REGISTERS, LOADING_REGISTERS = 128, gl.constexpr(160), gl.constexpr(24)


@gluon.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["positions_ptr"])
def _attend_absorbed(
    query,  # [tokens, HEADS, LATENT]
    tail,  # [tokens, HEADS, ROPE]
    keys,  # [pages, PAGE, LATENT + ROPE]
    out,  # [tokens, HEADS, LATENT]
    partials,  # [shares * 2, tile rows, LATENT]
    log_sums_ptr,  # [shares * 2, tile rows]
    items_ptr,
    spans_ptr,
    positions_ptr,  # [tokens]
    table_ptr,  # [request indices, pages]
    table_stride,
    scale,
    HEADS: gl.constexpr,
    PAGE: gl.constexpr,
):
    ring = make_ring(keys.dtype)
    await_inputs()
    span = spans_ptr + gl.program_id(1) * 2
    share = items_ptr, gl.load(span), gl.load(span + 1)
    PIECE: gl.constexpr = keys.block_shape[1]
    gl.warp_specialize(
        [
            (weigh_items, (ring, share, positions_ptr, log_sums_ptr, scale, HEADS, PIECE)),
            (mix_items, (ring, share, out, partials, HEADS, LEFT)),
            (mix_items, (ring, share, out, partials, HEADS, RIGHT)),
            (load_items, (ring, share, query, tail, keys, table_ptr, table_stride, HEADS, PAGE)),
        ],
        worker_num_warps=[4, 4, 1],
        worker_num_regs=[MIXING_REGISTERS, MIXING_REGISTERS, LOADING_REGISTERS],
    )


def suits(tiles: QueryTiles, heads: HeadLayout) -> bool:
    return heads.page_size % SHORTEST_PIECE == 0 and suits_any_pages(tiles, heads)


def suits_any_pages(tiles: QueryTiles, heads: HeadLayout) -> bool:
    """Whether the warps that weigh and mix can serve, given a loader for the pages."""
    return (
        (heads.cache.key_dim, heads.tail_dim) == (LATENT.value + ROPE.value, ROPE.value)
        and heads.query_heads % ROWS.value == 0
        and heads.dtype.itemsize == 2
        and not (heads.fp8_cache or heads.window or tiles.bidirectional)
        and tiles.starts.is_cuda  # Triton cannot interpret Gluon.
        and current_gpu().capability == (9, 0)
    )


def plan_absorbed_attention(tiles: QueryTiles, heads: HeadLayout) -> Attend:
    if tiles.width > WIDEST_TILE:
        tiles = _one_token_each(tiles)
    piece = math.gcd(heads.page_size, BLOCK_KEYS.value)

    def inputs(query: Query, cache: LayerCache) -> dict[str, Any]:
        assert query.tail is not None and query.bias is None
        return {
            "query": _boxes(query.main, ROWS.value, HALF.value),
            "tail": _boxes(query.tail, ROWS.value, ROPE.value),
            "keys": _boxes(cache.keys.squeeze(1), piece, STRIP.value),
            "table_ptr": tiles.page_table,
            "table_stride": tiles.page_table.stride(0),
            "PAGE": heads.page_size,
        }

    return plan_launch(_attend_absorbed, inputs, tiles, heads)


def plan_launch(
    kernel: Any,
    inputs: Callable[[Query, LayerCache], dict[str, Any]],
    tiles: QueryTiles,
    heads: HeadLayout,
) -> Attend:
    """`inputs` gives the arguments that only `kernel`'s loader reads."""
    tile_count, tile_rows = len(tiles.starts) - 1, tiles.width * heads.query_heads
    share_programs = tile_rows // ROWS.value
    shares = max(current_gpu().multiprocessors // share_programs, 1)
    plan = plan_shares(tiles, shares)

    def attend(query: Query, cache: LayerCache, out: Tensor) -> None:
        partials = out.new_empty(shares * 2, tile_rows, LATENT.value)
        log_sums = out.new_empty(shares * 2, tile_rows, dtype=torch.float32)
        kernel[(share_programs, shares)](
            **inputs(query, cache),
            out=_boxes(out, ROWS.value, HALF.value),
            partials=_boxes(partials, ROWS.value, HALF.value),
            log_sums_ptr=log_sums,
            items_ptr=plan.items,
            spans_ptr=plan.spans,
            positions_ptr=tiles.positions,
            scale=heads.scale * LOG2_E.value,
            HEADS=heads.query_heads,
            num_warps=4,
            maxnreg=STARTING_REGISTERS,
            **launch_options(overlap=True),
        )
        merge_shares(out, partials, log_sums, plan.cuts, tile_count)

    return attend


def _one_token_each(tiles: QueryTiles) -> QueryTiles:
    first, end = tiles.starts[0], tiles.starts[-1]
    most = min((len(tiles.starts) - 1) * tiles.width, len(tiles.positions))
    offsets = torch.arange(most + 1, dtype=first.dtype, device=first.device)
    return tiles._replace(starts=torch.minimum(first + offsets, end), width=1)


def _boxes(tensor: Tensor, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor, [1, rows, columns], BOX.value)
