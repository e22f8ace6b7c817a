"""The indexer's rotary embedding, fused with its key's layer norm and cache store."""

import triton
import triton.language as tl
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.kernels.interface import LayerCache, Tokens
from model_executor.kernels.triton.blocks import block_for
from model_executor.kernels.triton.launching import await_inputs, launch_options
from model_executor.kernels.triton.rope import HEAD_BLOCK, load_angles, rotate_rows


@triton.jit
def _load_normed(key_ptr, norm_ptr, columns, inside, mean, gain, DIM: tl.constexpr):
    centered = tl.load(key_ptr + columns, inside, 0.0).to(tl.float32) - mean
    weight = tl.load(norm_ptr + columns, inside, 0.0).to(tl.float32)
    return centered * gain * weight + tl.load(norm_ptr + DIM + columns, inside, 0.0).to(tl.float32)


@triton.jit
def _store_key(
    key_ptr, entry_ptr, norm_ptr, angles_ptr, eps,
    DIM: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK_DIM)
    inside, turns = columns < DIM, columns < 2 * HALF
    raw = tl.load(key_ptr + columns, inside, 0.0).to(tl.float32)
    mean = tl.sum(raw) / DIM
    gain = tl.rsqrt(tl.sum(tl.where(inside, (raw - mean) * (raw - mean), 0.0)) / DIM + eps)
    if INTERLEAVED:
        pairs, partners = columns // 2, columns ^ 1
    else:
        pairs, partners = columns % HALF, (columns + HALF) % (2 * HALF)
    own = _load_normed(key_ptr, norm_ptr, columns, inside, mean, gain, DIM)
    other = _load_normed(key_ptr, norm_ptr, partners, turns, mean, gain, DIM)
    cos = tl.load(angles_ptr + pairs, turns, 1.0)
    sin = tl.load(angles_ptr + HALF + pairs, turns, 0.0)
    turned = own * cos + other * tl.where(columns < partners, -sin, sin)
    tl.store(entry_ptr + columns, turned, inside)


@triton.jit
def _rope_and_store_index(
    query_ptr, key_ptr, positions_ptr, kv_slots_ptr, cos_sin_ptr, cache_ptr, norm_ptr, eps,
    QUERY_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """For one token, program 0 stores the key, and each other rotates HEAD_BLOCK query heads."""
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions_ptr + token)
    if tl.program_id(1) > 0:
        cos, sin = load_angles(cos_sin_ptr, position, HALF, BLOCK)
        heads = ((tl.program_id(1) - 1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
        query = query_ptr + token * QUERY_STRIDE + heads * DIM
        rotate_rows(query, query, heads < HEADS, cos, sin, HALF, BLOCK, INTERLEAVED)
    else:
        entry_ptr = cache_ptr + tl.load(kv_slots_ptr + token).to(tl.int64) * DIM
        _store_key(
            key_ptr + token * KEY_STRIDE, entry_ptr, norm_ptr, cos_sin_ptr + position * 2 * HALF,
            eps, DIM, HALF, INTERLEAVED, BLOCK_DIM,
        )  # fmt: skip


def rope_and_store_index(
    query: Tensor,
    key: Tensor,
    tokens: Tokens,
    cos_sin: Tensor,
    cache: LayerCache,
    norm: Tensor,
    eps: float,
    interleaved: bool,
) -> None:
    (count, heads, dim), half = query.shape, cos_sin.shape[1] // 2
    _rope_and_store_index[(count, 1 + ceil_div(heads, HEAD_BLOCK))](
        query_ptr=query, key_ptr=key, positions_ptr=tokens.positions, kv_slots_ptr=tokens.kv_slots,
        cos_sin_ptr=cos_sin, cache_ptr=cache.keys, norm_ptr=norm, eps=eps,
        QUERY_STRIDE=query.stride(0), KEY_STRIDE=key.stride(0), HEADS=heads, DIM=dim, HALF=half,
        INTERLEAVED=interleaved, HEAD_BLOCK=HEAD_BLOCK, BLOCK_DIM=block_for(dim),
        BLOCK=block_for(half),
        **launch_options(overlap=True),
    )  # fmt: skip
