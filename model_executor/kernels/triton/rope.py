"""Rotary embedding, fused with the norms before it and the cache store after it."""

import triton
import triton.language as tl
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.kernels.interface import LayerCache, Tokens
from model_executor.kernels.triton.blocks import block_for
from model_executor.kernels.triton.launching import await_inputs, launch_options

HEAD_BLOCK = 16


@triton.jit
def load_angles(cos_sin_ptr, position, HALF: tl.constexpr, BLOCK: tl.constexpr):
    """One position's cosines and sines, each [1, BLOCK]."""
    pairs = tl.arange(0, BLOCK)
    cos = cos_sin_ptr + position * 2 * HALF + pairs
    return tl.load(cos, pairs < HALF)[None, :], tl.load(cos + HALF, pairs < HALF)[None, :]


@triton.jit
def _rope_and_store(
    qkv_ptr, positions_ptr, kv_slots_ptr, cos_sin_ptr, keys_ptr, values_ptr, scales_ptr,
    norm_ptr, eps,
    QUERY_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, ROW_HEADS: tl.constexpr, TURNED: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Process HEAD_BLOCK heads of one token. A head has HALF pairs of columns.

    Its first 2 * TURNED columns form the pairs that are rotated.
    """
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
    pairs = tl.arange(0, BLOCK)[None, :]
    is_query = heads < QUERY_HEADS
    is_value = heads >= QUERY_HEADS + KV_HEADS
    inside = (heads < QUERY_HEADS + 2 * KV_HEADS) & (pairs < HALF)
    kv_slot = tl.load(kv_slots_ptr + token).to(tl.int64)
    cos, sin = 1.0, 0.0
    if cos_sin_ptr is not None:
        cos, sin = load_angles(cos_sin_ptr, tl.load(positions_ptr + token), TURNED, BLOCK)
    columns, gap = pairs, HALF  # Each pair's first column, and the distance to its second.
    if TURNED < HALF:  # The other columns are paired among themselves, and turned by no angle.
        turns = pairs < TURNED
        cos, sin = tl.where(turns, cos, 1.0), tl.where(turns, sin, 0.0)
        # Not `tl.where`: Triton would no longer see runs of columns, and load them one by one.
        unturned = tl.minimum(pairs // TURNED, 1)
        columns, gap = pairs + unturned * TURNED, TURNED + unturned * (HALF - 2 * TURNED)
    source = qkv_ptr + (token * ROW_HEADS + heads) * 2 * HALF + columns
    raw_first = tl.load(source, inside, 0.0)
    raw_second = tl.load(source + gap, inside, 0.0)

    first, second = raw_first.to(tl.float32), raw_second.to(tl.float32)
    if norm_ptr is not None:
        norm = norm_ptr + tl.where(is_query, 0, 1) * 2 * HALF + columns
        gain = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + eps)[:, None]
        first *= gain * tl.load(norm, inside).to(tl.float32)
        second *= gain * tl.load(norm + gap, inside).to(tl.float32)
    turned_first, turned_second = first * cos - second * sin, second * cos + first * sin

    kv_head = heads - QUERY_HEADS - tl.where(is_value, KV_HEADS, 0)
    cell = ((kv_slot // PAGE * PAGE_STRIDE + kv_head) * PAGE + kv_slot % PAGE) * 2 * HALF + columns
    # Queries rotate in place, and several warps load a small tile, so all must finish loading.
    tl.debug_barrier()
    tl.store(source, turned_first, inside & is_query)
    tl.store(source + gap, turned_second, inside & is_query)
    if scales_ptr is not None:  # The conversion to FP8 saturates.
        to_key, to_value = 1 / tl.load(scales_ptr), 1 / tl.load(scales_ptr + 1)
        turned_first, turned_second = turned_first * to_key, turned_second * to_key
        raw_first, raw_second = raw_first * to_value, raw_second * to_value
    tl.store(keys_ptr + cell, turned_first, inside & ~is_query & ~is_value)
    tl.store(keys_ptr + cell + gap, turned_second, inside & ~is_query & ~is_value)
    tl.store(values_ptr + cell, raw_first, inside & is_value)
    tl.store(values_ptr + cell + gap, raw_second, inside & is_value)


def rope_and_store(
    qkv: Tensor,
    tokens: Tokens,
    cos_sin: Tensor | None,
    cache: LayerCache,
    qk_norm: Tensor | None,
    eps: float,
) -> None:
    """Rotate the queries in place, and store the rotated keys and the values in the cache.

    `qkv` is [tokens, query heads + 2 * KV heads, dim], `cos_sin` is [positions, rotary dim], and
    `qk_norm` is [2, dim].
    """
    count, heads, dim = qkv.shape
    _, kv_heads, page_size, _ = cache.keys.shape
    _rope_and_store[(count, ceil_div(heads, HEAD_BLOCK))](
        qkv_ptr=qkv, positions_ptr=tokens.positions, kv_slots_ptr=tokens.kv_slots,
        cos_sin_ptr=cos_sin, keys_ptr=cache.keys, values_ptr=cache.values, scales_ptr=cache.scales,
        norm_ptr=qk_norm, eps=eps,
        QUERY_HEADS=heads - 2 * kv_heads, KV_HEADS=kv_heads, HALF=dim // 2, PAGE=page_size,
        ROW_HEADS=qkv.stride(0) // dim, TURNED=(dim if cos_sin is None else cos_sin.shape[1]) // 2,
        PAGE_STRIDE=cache.page_stride, HEAD_BLOCK=HEAD_BLOCK, BLOCK=block_for(dim // 2),
        **launch_options(overlap=True),
    )  # fmt: skip


@triton.jit
def rotate_rows(
    source, target, present, cos, sin,
    HALF: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """Rotate rows of 2 * HALF columns. `source` and `target` are [rows, 1] pointers to them."""
    if INTERLEAVED:  # A whole row is moved at once, since strided accesses are not vectorised.
        columns = tl.arange(0, 2 * BLOCK)[None, :]
        inside = present & (columns < 2 * HALF)
        rows = tl.load(source + columns, inside).to(tl.float32)
        first, second = tl.split(rows.reshape(rows.shape[0], BLOCK, 2))
    else:
        columns = tl.arange(0, BLOCK)[None, :]
        inside = present & (columns < HALF)
        first = tl.load(source + columns, inside).to(tl.float32)
        second = tl.load(source + columns + HALF, inside).to(tl.float32)
    first, second = first * cos - second * sin, second * cos + first * sin
    # `target` may be `source`, and several warps load a small tile, so all must finish loading.
    tl.debug_barrier()
    if INTERLEAVED:
        tl.store(target + columns, tl.interleave(first, second), inside)
    else:
        tl.store(target + columns, first, inside)
        tl.store(target + columns + HALF, second, inside)


@triton.jit
def _rope_and_store_latent(
    query_ptr, latent_ptr, positions_ptr, kv_slots_ptr, cos_sin_ptr, cache_ptr, scales_ptr,
    norm_ptr,
    eps, QUERY_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, LATENT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, LATENT: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, LATENT_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """For one token, program 0 stores the latent, and each other rotates HEAD_BLOCK query heads."""
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    cos, sin = load_angles(cos_sin_ptr, tl.load(positions_ptr + token), HALF, BLOCK)
    if tl.program_id(1) > 0:
        heads = ((tl.program_id(1) - 1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
        query = query_ptr + token * QUERY_STRIDE + heads * HEAD_STRIDE
        rotate_rows(query, query, heads < HEADS, cos, sin, HALF, BLOCK, INTERLEAVED)
    else:
        source = latent_ptr + token * LATENT_STRIDE
        entry = cache_ptr + tl.load(kv_slots_ptr + token).to(tl.int64) * (LATENT + 2 * HALF)
        columns = tl.arange(0, LATENT_BLOCK)
        x = tl.load(source + columns, columns < LATENT, 0.0).to(tl.float32)
        weight = tl.load(norm_ptr + columns, columns < LATENT).to(tl.float32)
        normed = x * tl.rsqrt(tl.sum(x * x) / LATENT + eps) * weight
        if scales_ptr is not None:
            to_key = 1 / tl.load(scales_ptr)
            normed, cos, sin = normed * to_key, cos * to_key, sin * to_key
        tl.store(entry + columns, normed, columns < LATENT)
        tail = tl.full([1, 1], LATENT, tl.int32)
        rotate_rows(source + tail, entry + tail, tail > 0, cos, sin, HALF, BLOCK, INTERLEAVED)


def rope_and_store_latent(
    query_rope: Tensor,
    latent: Tensor,
    tokens: Tokens,
    cos_sin: Tensor,
    cache: LayerCache,
    norm: Tensor,
    eps: float,
    interleaved: bool,
) -> None:
    """Rotate `query_rope`, [tokens, heads, rope], in place, and store `latent` in the cache.

    `latent` is [tokens, rank + rope], `norm` is [rank], and `cos_sin` is [positions, rope].
    """
    count, heads, dim = query_rope.shape
    _rope_and_store_latent[(count, 1 + ceil_div(heads, HEAD_BLOCK))](
        query_ptr=query_rope, latent_ptr=latent, positions_ptr=tokens.positions,
        kv_slots_ptr=tokens.kv_slots, cos_sin_ptr=cos_sin, cache_ptr=cache.keys,
        scales_ptr=cache.scales, norm_ptr=norm, eps=eps,
        QUERY_STRIDE=query_rope.stride(0), HEAD_STRIDE=query_rope.stride(1),
        LATENT_STRIDE=latent.stride(0), HEADS=heads, LATENT=len(norm), HALF=dim // 2,
        INTERLEAVED=interleaved, HEAD_BLOCK=HEAD_BLOCK, LATENT_BLOCK=block_for(len(norm)),
        BLOCK=block_for(dim // 2),
        **launch_options(overlap=True),
    )  # fmt: skip
