"""Makes the keys of compressed attention: each token's own, and an entry for each group."""

import triton
import triton.language as tl
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.kernels.compressed import Compressor, Recent
from model_executor.kernels.triton.blocks import block_for
from model_executor.kernels.triton.launching import await_inputs, launch_options
from model_executor.kernels.triton.recent_rows import find_recent, recent_arguments, rows_back
from model_executor.kernels.triton.softmax import NO_SCORE, load_heads, store_heads

TURNED_VALUES, POOLED_ROWS = 4096, 16  # What a program takes at a time.


@triton.jit
def turn_last(x, angles_ptr, DIM: tl.constexpr, HALF: tl.constexpr, SIGN: tl.constexpr):
    """Turn the last HALF pairs among the first DIM columns of the float32 `x`, [rows, block]."""
    ROWS: tl.constexpr = x.shape[0]
    PAIRS: tl.constexpr = x.shape[1] // 2
    pairs = (tl.arange(0, PAIRS) - (DIM // 2 - HALF))[None, :]
    turns = (pairs >= 0) & (pairs < HALF)
    cos, sin = (
        tl.load(angles_ptr + pairs, turns, 1.0),
        tl.load(angles_ptr + HALF + pairs, turns, 0.0),
    )
    even, odd = tl.split(x.reshape(ROWS, PAIRS, 2))
    return tl.interleave(even * cos - odd * (SIGN * sin), odd * cos + even * (SIGN * sin))


@triton.jit
def _normed(x, norm_ptr, eps, DIM: tl.constexpr):
    columns = tl.arange(0, x.shape[1])[None, :]
    gain = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
    return x * gain * tl.load(norm_ptr + columns, columns < DIM, 0.0).to(tl.float32)


@triton.jit
def _norm_and_turn(
    x_ptr, positions_ptr, cos_sin_ptr, norm_ptr, eps,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    starts = x_ptr + token * STRIDE + heads * DIM
    x = load_heads(starts, heads < HEADS, DIM, BLOCK).to(tl.float32)
    if norm_ptr is not None:
        x = _normed(x, norm_ptr, eps, DIM)
    x = turn_last(x, cos_sin_ptr + tl.load(positions_ptr + token) * 2 * HALF, DIM, HALF, 1)
    store_heads(starts, x, heads < HEADS, DIM, BLOCK)


def norm_and_turn(
    x: Tensor, positions: Tensor, cos_sin: Tensor, norm: Tensor | None, eps: float
) -> None:
    count, heads, dim = x.shape
    block_heads = min(block_for(heads), max(TURNED_VALUES // block_for(dim), 1))
    _norm_and_turn[(count, ceil_div(heads, block_heads))](
        x_ptr=x, positions_ptr=positions, cos_sin_ptr=cos_sin, norm_ptr=norm, eps=eps,
        STRIDE=x.stride(0), HEADS=heads, DIM=dim, HALF=cos_sin.shape[1] // 2,
        BLOCK_HEADS=block_heads, BLOCK=block_for(dim), **launch_options(overlap=True),
    )  # fmt: skip


@triton.jit
def _compress(
    rows_ptr, ring_ptr, request_indices_ptr, positions_ptr, kv_slots_ptr, bias_ptr, norm_ptr,
    cos_sin_ptr, entries_ptr, eps,
    ROW_STRIDE: tl.constexpr, RING_STRIDE: tl.constexpr, RING: tl.constexpr,
    BLOCK_HISTORY: tl.constexpr, RATIO: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr,
    HALF: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """If the token ends a group, pool that, with a running softmax for each channel."""
    await_inputs()
    token = tl.program_id(0)
    position = tl.load(positions_ptr + token)
    if (position + 1) % RATIO != 0:
        return
    recent = find_recent(
        rows_ptr, ring_ptr, request_indices_ptr, token, position,
        ROW_STRIDE, RING_STRIDE, RING, BLOCK_HISTORY,
    )  # fmt: skip
    peak = tl.full([1, BLOCK], NO_SCORE, tl.float32)
    total, pooled = tl.zeros_like(peak), tl.zeros_like(peak)
    for start in range(0, RATIO * WIDTH // DIM, BLOCK_ROWS):
        backs = start + tl.arange(0, BLOCK_ROWS)
        present = (backs < RATIO * WIDTH // DIM) & (backs <= position)
        half = (backs < RATIO).to(tl.int32) * (WIDTH - DIM)
        rows = rows_back(recent, backs, ROW_STRIDE, RING_STRIDE, RING) + half
        gates = load_heads(
            bias_ptr + (RATIO - 1 - backs % RATIO) * WIDTH + half, present, DIM, BLOCK
        )
        gates += load_heads(rows + WIDTH, present, DIM, BLOCK).to(tl.float32)
        gates = tl.where(present[:, None], gates, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(gates, 0, keep_dims=True))
        weights, decay = tl.exp(gates - new_peak), tl.exp(peak - new_peak)
        values = load_heads(rows, present, DIM, BLOCK).to(tl.float32)
        pooled = pooled * decay + tl.sum(weights * values, 0, keep_dims=True)
        peak, total = new_peak, total * decay + tl.sum(weights, 0, keep_dims=True)
    entry = _normed(pooled / total, norm_ptr, eps, DIM)
    entry = turn_last(entry, cos_sin_ptr + (position + 1 - RATIO) * 2 * HALF, DIM, HALF, 1)
    columns = tl.arange(0, BLOCK)[None, :]
    slot = tl.load(kv_slots_ptr + token).to(tl.int64) // RATIO
    tl.store(entries_ptr + slot * DIM + columns, entry, columns < DIM)


def compress(projected: Recent, kv_slots: Tensor, compressor: Compressor, entries: Tensor) -> None:
    bias, norm, eps, cos_sin = compressor
    (ratio, width), dim = bias.shape, len(norm)
    span = ratio * width // dim
    _compress[(len(kv_slots),)](
        **recent_arguments(projected, span), kv_slots_ptr=kv_slots, bias_ptr=bias, norm_ptr=norm,
        cos_sin_ptr=cos_sin, entries_ptr=entries, eps=eps,
        RATIO=ratio, WIDTH=width, DIM=dim, HALF=cos_sin.shape[1] // 2,
        BLOCK_ROWS=min(block_for(span), POOLED_ROWS), BLOCK=block_for(dim),
        num_warps=4, num_stages=1, **launch_options(overlap=True),
    )  # fmt: skip
