"""Attention to a window and to compressed entries. Each token has its own keys, for all its heads.

The query's norm and rotation, the sink, and the result's rotation are fused in. A batch too small
to fill the GPU splits each token's keys evenly, and a second launch merges the splits.
"""

import triton
import triton.language as tl
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.kernels.compressed import Entries, Recent, WindowHeads
from model_executor.kernels.gpu import current_gpu
from model_executor.kernels.interface import HeadLayout
from model_executor.kernels.triton.attention_tilings import choose_launch
from model_executor.kernels.triton.blocks import block_for
from model_executor.kernels.triton.compressor import turn_last
from model_executor.kernels.triton.launching import await_inputs, launch_options
from model_executor.kernels.triton.recent_rows import find_recent, recent_arguments, rows_back
from model_executor.kernels.triton.softmax import (
    LOG2_E,
    NO_SCORE,
    accumulate,
    load_heads,
    store_heads,
)
from model_executor.specs.block import PagedState

MOST_SPLITS = 16
# A small batch leaves the GPU idle, so each program takes fewer heads, though keys are then read
# more often. A batch is small if the GPU has room for this many programs a token.
SPARE_PROGRAMS = 4


@triton.jit
def _take_keys(query, scales, starts, present, peak, total, weighted, DIM: tl.constexpr):
    keys = load_heads(starts, present, DIM, query.shape[1]).to(query.dtype)
    scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scales[:, None]
    return accumulate(
        tl.where(present[None, :], scores, float("-inf")), keys, peak, total, weighted
    )


@triton.jit(do_not_specialize=["table_stride"])
def _attend_compressed(
    query_ptr, rows_ptr, ring_ptr, request_indices_ptr, positions_ptr, keys_ptr, table_ptr,
    table_rows_ptr, counts_ptr, sinks_ptr, cos_sin_ptr, out_ptr, log_sums_ptr, table_stride, eps,
    ROW_STRIDE: tl.constexpr, RING_STRIDE: tl.constexpr, RING: tl.constexpr,
    BLOCK_HISTORY: tl.constexpr, QUERY_STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    HALF: tl.constexpr, WINDOW: tl.constexpr, PAGE: tl.constexpr, BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """Attend for some heads of one token, over one split of its window's and entries' blocks.

    With `log_sums`, [tokens, splits, HEADS], `out` takes partials, [tokens, splits, HEADS, DIM].
    """
    await_inputs()
    token, split = tl.program_id(0), tl.program_id(2)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    position = tl.load(positions_ptr + token)
    angles_ptr = cos_sin_ptr + position * 2 * HALF
    starts = query_ptr + token.to(tl.int64) * QUERY_STRIDE + heads * DIM
    wide = load_heads(starts, heads < HEADS, DIM, BLOCK_DIM).to(tl.float32)
    # Each head's norm is folded into its scores' scale, which is one over the root of DIM.
    scales = tl.rsqrt(tl.sum(wide * wide, 1) + eps * DIM) * LOG2_E
    query = turn_last(wide, angles_ptr, DIM, HALF, 1).to(query_ptr.dtype.element_ty)

    recent = find_recent(
        rows_ptr, ring_ptr, request_indices_ptr, token, position,
        ROW_STRIDE, RING_STRIDE, RING, BLOCK_HISTORY,
    )  # fmt: skip
    near = tl.minimum(position + 1, WINDOW)
    far = 0 if keys_ptr is None else tl.load(counts_ptr + token)
    first_entry = tl.cdiv(near, BLOCK_KEYS) * BLOCK_KEYS
    share = tl.cdiv(first_entry + far, tl.num_programs(2) * BLOCK_KEYS) * BLOCK_KEYS
    first, end = split * share, (split + 1) * share
    peak = tl.full([BLOCK_HEADS], NO_SCORE, tl.float32)
    total, weighted = tl.zeros_like(peak), tl.zeros_like(wide)
    for start in range(first, tl.minimum(end, near), BLOCK_KEYS):
        backs = start + tl.arange(0, BLOCK_KEYS)
        rows = rows_back(recent, backs, ROW_STRIDE, RING_STRIDE, RING)
        peak, total, weighted = _take_keys(
            query, scales, rows, backs < near, peak, total, weighted, DIM
        )
    if keys_ptr is not None:
        pages_ptr = table_ptr + tl.load(table_rows_ptr + token).to(tl.int64) * table_stride
        for start in range(
            tl.maximum(first - first_entry, 0), tl.minimum(end - first_entry, far), BLOCK_KEYS
        ):
            entries = start + tl.arange(0, BLOCK_KEYS)
            pages = tl.load(pages_ptr + entries // PAGE, entries < far, 0).to(tl.int64)
            keys = keys_ptr + (pages * PAGE + entries % PAGE) * DIM
            peak, total, weighted = _take_keys(
                query, scales, keys, entries < far, peak, total, weighted, DIM
            )

    targets = (token.to(tl.int64) * tl.num_programs(2) + split) * HEADS + heads
    if log_sums_ptr is None:
        total += tl.exp2(tl.load(sinks_ptr + heads, heads < HEADS, 0.0) * LOG2_E - peak)
        result = turn_last(weighted * (1 / total)[:, None], angles_ptr, DIM, HALF, -1)
    else:
        total = tl.maximum(total, 1e-30)
        result = weighted * (1 / total)[:, None]
        tl.store(log_sums_ptr + targets, peak + tl.log2(total), heads < HEADS)
    store_heads(out_ptr + targets * DIM, result, heads < HEADS, DIM, BLOCK_DIM)


@triton.jit(do_not_specialize=["split_count"])
def _merge_compressed(
    partials_ptr, log_sums_ptr, positions_ptr, sinks_ptr, cos_sin_ptr, out_ptr, split_count,
    HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    await_inputs()
    token, head, splits = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_SPLITS)
    sources = (token * split_count + splits) * HEADS + head
    log_sums = tl.load(log_sums_ptr + sources, splits < split_count, NO_SCORE)
    partials = load_heads(partials_ptr + sources * DIM, splits < split_count, DIM, BLOCK_DIM)
    peak = tl.max(log_sums)
    weights = tl.exp2(log_sums - peak)
    total = tl.sum(weights) + tl.exp2(tl.load(sinks_ptr + head) * LOG2_E - peak)
    merged = tl.sum(partials.to(tl.float32) * weights[:, None], 0, keep_dims=True) / total
    merged = turn_last(
        merged, cos_sin_ptr + tl.load(positions_ptr + token) * 2 * HALF, DIM, HALF, -1
    )
    columns = tl.arange(0, BLOCK_DIM)[None, :]
    tl.store(out_ptr + (token * HEADS + head) * DIM + columns, merged, columns < DIM)


def attend_compressed(
    query: Tensor,
    window: Recent,
    entries: Entries | None,
    heads: WindowHeads,
    out: Tensor,
    uniform: bool = False,
) -> None:
    """If `uniform`, no token's keys are split, so its result does not depend on its batch."""
    (tokens, head_count, dim), half = query.shape, heads.cos_sin.shape[1] // 2
    keys, table, table_rows, counts = entries or (None, None, None, None)
    page, pages = (entries.keys.shape[1], entries.table.shape[1]) if entries else (1, 0)
    fp8 = keys is not None and keys.element_size() == 1
    layout = HeadLayout(head_count, PagedState(1, dim, 0), query.dtype, 1.0, None, fp8)
    launch = choose_launch(current_gpu(), layout, head_count, tokens)
    if not current_gpu().has_full_shared_memory:
        launch = launch._replace(keys=min(launch.keys, 32))
    if not uniform and SPARE_PROGRAMS * tokens <= launch.programs:
        launch = launch._replace(rows=min(launch.rows, 32))
    grid = tokens, ceil_div(head_count, launch.rows)
    most_blocks = ceil_div(heads.window + pages * page, launch.keys)
    most_splits = 1 if uniform else min(most_blocks, MOST_SPLITS)
    splits = max(min(launch.programs // (tokens * grid[1]), most_splits), 1)
    target, log_sums = out, None
    if splits > 1:
        target = out.new_empty(tokens, splits, head_count, dim)
        log_sums = heads.sinks.new_empty(tokens, splits, head_count)
    _attend_compressed[(*grid, splits)](
        **recent_arguments(window, heads.window), query_ptr=query, keys_ptr=keys, table_ptr=table,
        table_rows_ptr=table_rows, counts_ptr=counts, sinks_ptr=heads.sinks,
        cos_sin_ptr=heads.cos_sin, out_ptr=target, log_sums_ptr=log_sums,
        table_stride=0 if table is None else table.stride(0), eps=heads.eps,
        QUERY_STRIDE=query.stride(0), HEADS=head_count, DIM=dim, HALF=half, WINDOW=heads.window,
        PAGE=page, BLOCK_HEADS=launch.rows, BLOCK_KEYS=launch.keys,
        BLOCK_DIM=block_for(dim, at_least=16),
        num_warps=launch.warps, num_stages=launch.stages, **launch_options(overlap=True),
    )  # fmt: skip
    if splits > 1:
        _merge_compressed[(tokens, head_count)](
            partials_ptr=target, log_sums_ptr=log_sums, positions_ptr=window.positions,
            sinks_ptr=heads.sinks, cos_sin_ptr=heads.cos_sin, out_ptr=out, split_count=splits,
            HEADS=head_count, DIM=dim, HALF=half, BLOCK_SPLITS=MOST_SPLITS,
            BLOCK_DIM=block_for(dim), num_warps=2, **launch_options(overlap=True),
        )  # fmt: skip
