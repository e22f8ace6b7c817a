"""Causal attention over one round of expanded latents, merged with the rounds before it."""

import triton
import triton.language as tl
from torch import Tensor

from model_executor.kernels.reference.latent_prefill import TILE_TOKENS
from model_executor.kernels.triton.blocks import block_for
from model_executor.kernels.triton.softmax import (
    LOG2_E,
    NO_SCORE,
    accumulate,
    load_heads,
    store_heads,
)


@triton.jit
def _attend_expanded(
    query_ptr, expanded_ptr, key_rope_ptr, tiles_ptr, out_ptr, log_sum_ptr, scale,
    QUERY_STRIDE: tl.constexpr, ROPE_STRIDE: tl.constexpr, HEADS: tl.constexpr,
    NOPE: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr,
    BLOCK_NOPE: tl.constexpr, BLOCK_ROPE: tl.constexpr, BLOCK_VALUE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_KEYS: tl.constexpr,
):  # fmt: skip
    # Later tiles see more keys, so they start first.
    fields = tiles_ptr + (tl.num_programs(0) - 1 - tl.program_id(0)) * 6
    head = tl.program_id(1)
    offsets = tl.arange(0, BLOCK_TOKENS)
    tokens, present = (tl.load(fields) + offsets).to(tl.int64), offsets < tl.load(fields + 1)
    first_key, key_count, key_position = (
        tl.load(fields + 3),
        tl.load(fields + 4),
        tl.load(fields + 5),
    )
    last_visible = tl.load(fields + 2) - key_position + offsets

    queries = query_ptr + tokens * QUERY_STRIDE + head * (NOPE + ROPE)
    query_nope = load_heads(queries, present, NOPE, BLOCK_NOPE)
    query_rope = load_heads(queries + NOPE, present, ROPE, BLOCK_ROPE)
    entries = tokens * HEADS + head
    resumed = offsets < tl.where(key_position > 0, tl.load(fields + 1), 0)
    peak = tl.load(log_sum_ptr + entries, resumed, NO_SCORE)
    total = resumed.to(tl.float32)
    weighted = load_heads(out_ptr + entries * VALUE, resumed, VALUE, BLOCK_VALUE).to(tl.float32)
    for start in range(0, key_count, BLOCK_KEYS):
        keys = start + tl.arange(0, BLOCK_KEYS)
        cached = keys < key_count
        expanded = expanded_ptr + ((first_key + keys) * HEADS + head) * (NOPE + VALUE)
        key_nope = load_heads(expanded, cached, NOPE, BLOCK_NOPE)
        key_rope = load_heads(
            key_rope_ptr + (first_key + keys) * ROPE_STRIDE, cached, ROPE, BLOCK_ROPE
        )
        scores = tl.dot(query_nope, tl.trans(key_nope), input_precision="ieee")
        scores = tl.dot(query_rope, tl.trans(key_rope), scores, input_precision="ieee")
        visible = keys[None, :] <= tl.minimum(last_visible, key_count - 1)[:, None]
        scores = tl.where(visible, scores * scale, float("-inf"))
        values = load_heads(expanded + NOPE, cached, VALUE, BLOCK_VALUE)
        peak, total, weighted = accumulate(scores, values, peak, total, weighted)
    store_heads(out_ptr + entries * VALUE, weighted / total[:, None], present, VALUE, BLOCK_VALUE)
    tl.store(log_sum_ptr + entries, peak + tl.log2(total), present)


def attend_expanded(
    query: Tensor,
    expanded: Tensor,
    key_rope: Tensor,
    tiles: Tensor,
    out: Tensor,
    log_sum: Tensor,
    scale: float,
) -> None:
    _, heads, value_dim = out.shape
    dims = (expanded.shape[-1] - value_dim, key_rope.shape[-1], value_dim)
    half = query.element_size() == 2
    _attend_expanded[(len(tiles), heads)](
        query, expanded, key_rope, tiles, out, log_sum, scale * LOG2_E.value,
        query.stride(0), key_rope.stride(0), heads,
        *dims, *(block_for(dim, at_least=16) for dim in dims), TILE_TOKENS, 64 if half else 16,
        num_warps=8, num_stages=3 if half else 1,
    )  # fmt: skip
