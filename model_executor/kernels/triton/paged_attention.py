"""Paged attention that needs no host planning, for ordinary and latent caches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.attention.short_steps import WIDE_TOKENS
from model_executor.kernels.gpu import current_gpu
from model_executor.kernels.interface import (
    PREFILL_TILE_TOKENS,
    Attend,
    HeadLayout,
    LayerCache,
    Query,
    QueryTiles,
)
from model_executor.kernels.triton import absorbed_attention
from model_executor.kernels.triton.attention_tilings import choose_launch
from model_executor.kernels.triton.blocks import block_for
from model_executor.kernels.triton.fp8_pairs import load_pairs
from model_executor.kernels.triton.launching import await_inputs, launch_options
from model_executor.kernels.triton.softmax import (
    LOG2_E,
    NO_SCORE,
    accumulate,
    load_heads,
    store_heads,
)
from model_executor.kernels.triton.split_merge import merge_splits
from model_executor.kernels.triton.split_plan import ITEM_FIELDS, plan_splits

# Wider causal tiles are prefill, which fills the GPU without splitting its keys.
WIDEST_SPLIT_TILE = WIDE_TOKENS


@triton.jit(do_not_specialize=["tile_count", "table_stride"])
def _attend(
    query_ptr, tail_ptr, bias_ptr, keys_ptr, values_ptr, scales_ptr, out_ptr, partial_ptr,
    log_sum_ptr, items_ptr, first_items_ptr, pages_ptr, tile_count, table_stride, scale, sinks_ptr,
    QUERY_STRIDE: tl.constexpr, TAIL_STRIDE: tl.constexpr, TAIL_HEAD_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, TAIL: tl.constexpr,
    PAGE: tl.constexpr, WINDOW: tl.constexpr, WIDTH: tl.constexpr, EXTENT: tl.constexpr,
    CAUSAL: tl.constexpr, PAIRED: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_TAIL: tl.constexpr, PAGE_STRIDE: tl.constexpr,
):  # fmt: skip
    """Attend BLOCK_ROWS rows of one work item, for one KV head. `split_plan` defines the items.

    The query and `out` are [tokens, heads, DIM], the tail is [tokens, heads, TAIL] and the bias is
    [tokens, heads, EXTENT], where heads is KV_HEADS * GROUP. Keys are
    [pages, KV_HEADS, PAGE, DIM + TAIL]. Values are [pages, KV_HEADS, PAGE, DIM], or in a latent
    cache the keys' first DIM columns. A split tile writes partials, [items, WIDTH * heads, DIM],
    and their log-sum-exps, [items, WIDTH * heads], in place of `out`.
    """
    await_inputs()
    kv_head, row_block = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    item = tl.program_id(1)
    fields = items_ptr + item * ITEM_FIELDS
    first_token, token_count = tl.load(fields), tl.load(fields + 1)
    pages = pages_ptr + tl.load(fields + 2) * table_stride
    first_position = tl.load(fields + 3)
    first_key, end_key = tl.load(fields + 4), tl.load(fields + 5)
    splits = tl.load(fields + 6)
    if (item >= tl.load(first_items_ptr + tile_count)) | (
        row_block * BLOCK_ROWS >= token_count * GROUP
    ):
        return

    rows = row_block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    offsets, heads = rows // GROUP, kv_head * GROUP + rows % GROUP
    present = offsets < token_count
    tokens = (first_token + offsets).to(tl.int64)
    query = load_heads(query_ptr + tokens * QUERY_STRIDE + heads * DIM, present, DIM, BLOCK_DIM)
    if scales_ptr is not None:
        scale *= tl.load(scales_ptr)
        value_scale = tl.load(scales_ptr + (1 if tail_ptr is None else 0))
        if query.dtype == tl.bfloat16:  # One instruction widens two FP8 keys to float16.
            query = query.to(tl.float16)
    if tail_ptr is not None:
        tails = tail_ptr + tokens * TAIL_STRIDE + heads * TAIL_HEAD_STRIDE
        query_tail = load_heads(tails, present, TAIL, BLOCK_TAIL).to(query.dtype)

    peak = tl.full([BLOCK_ROWS], NO_SCORE, tl.float32)
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    if sinks_ptr is not None:  # Each split takes an equal share, so their merge counts a sink once.
        peak = tl.maximum(peak, tl.load(sinks_ptr + heads) * LOG2_E)
        total += 1.0 / splits
    if PAIRED:  # `query`, `keys`, `values` and `weighted` then hold only the even columns.
        query, odd_query = tl.split(query.reshape(BLOCK_ROWS, BLOCK_DIM // 2, 2))
    weighted = tl.zeros(query.shape, tl.float32)
    odd_weighted = tl.zeros_like(weighted)
    if WIDTH > 1 and partial_ptr is None:
        # Align the key blocks, so that a sliding window is summed in one order in any tile.
        first_key -= first_key % BLOCK_KEYS
    for start in range(first_key, end_key, BLOCK_KEYS):
        positions = start + tl.arange(0, BLOCK_KEYS)
        cached = positions < end_key
        if WIDTH > 1 and partial_ptr is None and WINDOW is not None:
            # Pages behind the window may be another request's, and zero times its NaN is NaN.
            cached = cached & (positions > first_position - WINDOW)
        page = tl.load(pages + positions // PAGE, cached, 0).to(tl.int64)
        kv_slots = (page * PAGE_STRIDE + kv_head) * PAGE + positions % PAGE
        cells = kv_slots * (DIM + TAIL)
        if PAIRED:
            first_pairs = kv_slots * ((DIM + TAIL) // 2)
            keys, odd_keys = load_pairs(keys_ptr, first_pairs, cached, DIM, BLOCK_DIM)
        else:
            keys = load_heads(keys_ptr + cells, cached, DIM, BLOCK_DIM).to(query.dtype)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if PAIRED:
            scores = tl.dot(odd_query, tl.trans(odd_keys), scores)
        if tail_ptr is not None:
            key_tail = load_heads(keys_ptr + cells + DIM, cached, TAIL, BLOCK_TAIL).to(query.dtype)
            scores = tl.dot(query_tail, tl.trans(key_tail), scores, input_precision="ieee")
            values, odd_values = keys, odd_keys if PAIRED else keys
        elif PAIRED:
            values, odd_values = load_pairs(values_ptr, first_pairs, cached, DIM, BLOCK_DIM)
        else:
            values = load_heads(values_ptr + cells, cached, DIM, BLOCK_DIM).to(query.dtype)
        scores *= scale
        distance = (first_position + offsets)[:, None] - positions[None, :]
        if bias_ptr is not None:
            biases = bias_ptr + ((tokens * KV_HEADS * GROUP + heads) * EXTENT)[:, None] + distance
            near = present[:, None] & (distance >= 0) & (distance < EXTENT)
            scores += tl.load(biases, near, 0.0).to(tl.float32) * LOG2_E
        visible = cached[None, :]
        if WIDTH > 1:  # A one-token tile needs no mask, as its item holds only visible keys.
            if CAUSAL:
                visible = visible & (distance >= 0)
            if WINDOW is not None:
                visible = visible & (distance < WINDOW)
        scores = tl.where(visible, scores, float("-inf"))
        if PAIRED:
            odd_weighted = accumulate(scores, odd_values, peak, total, odd_weighted)[2]
        peak, total, weighted = accumulate(scores, values, peak, total, weighted)

    if PAIRED:
        weighted = tl.interleave(weighted, odd_weighted)
    total = tl.maximum(total, 1e-30)
    result = weighted / total[:, None]
    if scales_ptr is not None:
        result *= value_scale
    if splits == 1:
        targets = out_ptr + (tokens * KV_HEADS * GROUP + heads) * DIM
        store_heads(targets, result, present, DIM, BLOCK_DIM)
    elif partial_ptr is not None:
        entries = (item * WIDTH + offsets) * KV_HEADS * GROUP + heads
        store_heads(partial_ptr + entries * DIM, result, present, DIM, BLOCK_DIM)
        tl.store(log_sum_ptr + entries, peak + tl.log2(total), present)


def plan_paged_attention(tiles: QueryTiles, heads: HeadLayout, uniform: bool = False) -> Attend:
    """Plan one step's attention, for all the layers that have this head layout.

    The returned function takes a query and fills `out`, both [tokens, query heads, dim]. If
    `uniform`, every tile runs as prefill does, so a token's result does not depend on its tile.
    """
    if uniform:
        tiles = tiles._replace(width=max(tiles.width, PREFILL_TILE_TOKENS))
    elif absorbed_attention.suits(tiles, heads):
        return absorbed_attention.plan_absorbed_attention(tiles, heads)
    tile_count, kv_heads = len(tiles.starts) - 1, heads.cache.heads
    group = heads.query_heads // kv_heads
    launch = choose_launch(current_gpu(), heads, tiles.width * group, tile_count)
    item_programs = kv_heads * ceil_div(tiles.width * group, launch.rows)
    is_prefill = uniform or (tiles.width > WIDEST_SPLIT_TILE and not tiles.bidirectional)
    spare_items = 0 if is_prefill else launch.programs // item_programs
    plan = plan_splits(tiles, heads.window, spare_items)
    tile_rows = tiles.width * heads.query_heads
    # Paired FP8 loads gain nothing at 64 rows, where the dot reads shared memory in any layout.
    may_pair = heads.fp8_cache and heads.dtype.itemsize == 2 and launch.rows < 64

    def attend(query: Query, cache: LayerCache, out: Tensor) -> None:
        dim = out.shape[-1]
        extent = 0 if query.bias is None else query.bias.shape[-1]
        tail = cache.keys.shape[-1] - dim
        tail_strides = (0, 0) if query.tail is None else query.tail.stride()[:2]
        paired = may_pair and dim % 32 == 0 and tail % 2 == 0
        partials = log_sums = None
        if spare_items:
            partials = out.new_empty(len(plan.items), tile_rows, dim, dtype=torch.float32)
            log_sums = partials.new_empty(len(plan.items), tile_rows)
        _attend[(item_programs, len(plan.items))](
            query_ptr=query.main, tail_ptr=query.tail, bias_ptr=query.bias, keys_ptr=cache.keys,
            values_ptr=None if tail else cache.values, scales_ptr=cache.scales, out_ptr=out,
            partial_ptr=partials, log_sum_ptr=log_sums, items_ptr=plan.items,
            first_items_ptr=plan.first_items, pages_ptr=tiles.page_table, tile_count=tile_count,
            table_stride=tiles.page_table.stride(0), scale=heads.scale * LOG2_E.value,
            sinks_ptr=query.sinks,
            QUERY_STRIDE=query.main.stride(0), TAIL_STRIDE=tail_strides[0],
            TAIL_HEAD_STRIDE=tail_strides[1], KV_HEADS=kv_heads, GROUP=group, DIM=dim, TAIL=tail,
            PAGE=cache.keys.shape[2], WINDOW=heads.window, WIDTH=tiles.width, EXTENT=extent,
            CAUSAL=not tiles.bidirectional, PAIRED=paired, BLOCK_ROWS=launch.rows,
            BLOCK_KEYS=launch.keys, BLOCK_DIM=block_for(dim, at_least=16),
            BLOCK_TAIL=block_for(tail, at_least=16), PAGE_STRIDE=cache.page_stride,
            num_warps=launch.warps, num_stages=launch.stages, **launch_options(overlap=True),
        )  # fmt: skip
        if partials is not None and log_sums is not None:
            merge_splits(out, partials, log_sums, tiles, plan.first_items)

    return attend
