"""Rotary embedding, fused with the norms before it and the cache store after it."""

import torch
from torch import Tensor

from model_executor.kernels.fp8_matrix import to_e4m3
from model_executor.kernels.interface import LayerCache, Tokens
from model_executor.kernels.reference.norm import rms_norm


def rope_and_store(
    qkv: Tensor,
    tokens: Tokens,
    cos_sin: Tensor | None,
    cache: LayerCache,
    qk_norm: Tensor | None,
    eps: float,
) -> None:
    """Rotate the queries in place, and store the rotated keys and the values.

    `qkv` is [tokens, query heads + 2 * KV heads, dim], `cos_sin` is [positions, rotary dim], and
    `qk_norm` is [2, dim]: the queries' norm weights, then the keys'. Only each head's first
    `rotary dim` channels are rotated.
    """
    kv_heads = cache.keys.shape[1]
    query, key, value = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    wide_query, wide_key = query.float(), key.float()
    if qk_norm is not None:
        wide_query = rms_norm(wide_query, qk_norm[0], eps)
        wide_key = rms_norm(wide_key, qk_norm[1], eps)
    if cos_sin is not None:
        angles = cos_sin.index_select(0, tokens.positions)
        wide_query, wide_key = (
            rotate(x, angles, interleaved=False) for x in (wide_query, wide_key)
        )
    query.copy_(wide_query)
    store(cache, tokens.kv_slots, wide_key, value)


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

    `latent` is [tokens, rank + rope]. Its first columns are normalised by `norm`, [rank], and its
    last are rotated. `cos_sin` is [positions, rope].
    """
    angles = cos_sin.index_select(0, tokens.positions)
    query_rope.copy_(rotate(query_rope.float(), angles, interleaved))
    head, tail = latent.float()[:, None].split([len(norm), query_rope.shape[-1]], dim=-1)
    entry = torch.cat([rms_norm(head, norm, eps), rotate(tail, angles, interleaved)], dim=-1)
    store(cache, tokens.kv_slots, entry)


def rotate(heads: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    part, rest = heads.tensor_split([angles.shape[-1]], dim=-1)
    first, second = (part[..., 0::2], part[..., 1::2]) if interleaved else part.chunk(2, dim=-1)
    pair = (first * cos - second * sin, second * cos + first * sin)
    turned = torch.stack(pair, dim=-1).flatten(-2) if interleaved else torch.cat(pair, dim=-1)
    return torch.cat([turned, rest], dim=-1)


def store(cache: LayerCache, kv_slots: Tensor, *entries: Tensor) -> None:
    """Write the keys, and any values, each [tokens, KV heads, dim], to their KV slots."""
    if kv_slots.min() < 0:
        raise IndexError("a negative slot would wrap around to a live page")
    page_size = cache.keys.shape[2]
    for index, (pool, new) in enumerate(zip((cache.keys, cache.values), entries, strict=False)):
        if cache.scales is not None:
            new = to_e4m3(new.float() / cache.scales[index])
        pool[kv_slots // page_size, :, kv_slots % page_size] = new.to(pool.dtype)
