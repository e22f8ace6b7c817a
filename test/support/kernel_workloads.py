"""Calls of the kernels at released models' widths, on meta tensors, which take no memory."""

import torch

from model_executor.kernels.compressed import Entries, Recent, StreamGate, WindowHeads
from model_executor.kernels.fp8_matrix import E4M3, Fp8Heads, Fp8Matrix
from model_executor.kernels.interface import (
    DeltaBlocks,
    DeltaInputs,
    DeltaState,
    ExpertWeights,
    HeadLayout,
    LayerCache,
    Query,
    QueryTiles,
)
from model_executor.specs.block import PagedState
from model_executor.specs.experts import Routing

BF16 = torch.bfloat16
PAGES, PAGE_SIZE = 64, 16


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def ints(*shape):
    return empty(*shape, dtype=torch.int32)


def floats(*shape):
    return empty(*shape, dtype=torch.float32)


def fp8_matrix(*shape):
    *leading, outputs, inputs = shape
    return Fp8Matrix(empty(*shape, dtype=E4M3), floats(*leading, outputs // 128, inputs // 128))


def experts(kernels, tokens, fp8=False, dtype=BF16):
    """One layer of Qwen3-30B-A3B."""
    count, top_k, hidden, width = 128, 8, 2048, 768
    shapes = (count, 2, width, hidden), (count, hidden, width)
    gate_up, down = (fp8_matrix(*shape) if fp8 else empty(*shape, dtype=dtype) for shape in shapes)
    x, weights = empty(tokens, hidden, dtype=dtype), ExpertWeights(0, gate_up, down, None)
    routing = Routing(top_k, normalize=True)
    kernels.mix_experts(x, floats(tokens, count), ints(tokens), routing, weights, None, x)


def _attend(kernels, query, state, tile_tokens, fp8):
    tokens, heads, _ = query.main.shape
    dtype = query.main.dtype
    tiles = QueryTiles(
        starts=ints(tokens // tile_tokens + 1),
        width=tile_tokens,
        request_indices=ints(tokens),
        positions=ints(tokens),
        page_table=ints(tokens, PAGES),
    )
    keys, values = (
        empty(PAGES, state.heads, PAGE_SIZE, dim, dtype=E4M3 if fp8 else dtype)
        for dim in (state.key_dim, state.value_dim)
    )
    attend = kernels.plan_paged_attention(tiles, HeadLayout(heads, state, dtype, 0.1, None, fp8))
    attend(
        query, LayerCache(keys, values, floats(2) if fp8 else None), torch.empty_like(query.main)
    )


def attention(kernels, dim, tile_tokens, tiles=64, fp8=False, dtype=BF16):
    """Llama 3.1 8B's 32 query heads and 8 KV heads, of any size."""
    query = Query(empty(tiles * tile_tokens, 32, dim, dtype=dtype))
    _attend(kernels, query, PagedState(heads=8, key_dim=dim, value_dim=dim), tile_tokens, fp8)


def mla_decode(kernels, heads, tile_tokens=1, fp8=False, dtype=BF16):
    """DeepSeek's absorbed attention. V2-Lite has 16 heads, and V3 has 128."""
    tokens = 8 * tile_tokens
    query = Query(empty(tokens, heads, 512, dtype=dtype), empty(tokens, heads, 64, dtype=dtype))
    _attend(kernels, query, PagedState(heads=1, key_dim=576, value_dim=0), tile_tokens, fp8)


def mla_prefill(kernels, dtype=BF16, nope=128, value=128):
    """DeepSeek's expanded attention. An FP8 cache is widened before this kernel reads it."""
    tokens, heads = 256, 16
    query, expanded, out = (
        empty(tokens, heads, dim, dtype=dtype) for dim in (nope + 64, nope + value, value)
    )
    key_rope = empty(tokens, 576, dtype=dtype)[:, 512:]
    kernels.attend_expanded(query, expanded, key_rope, ints(2, 6), out, floats(tokens, heads), 0.1)


def mla_fp8_heads(kernels, dtype=BF16):
    """DeepSeek-V3's absorbed GEMMs: one into the latent, and one out of it."""
    matrix = fp8_matrix(128 * 256, 512)
    head, latent = empty(64, 128, 128, dtype=dtype), empty(64, 128, 512, dtype=dtype)
    kernels.fp8_per_head(head, Fp8Heads(matrix, range(128), True), latent)
    kernels.fp8_per_head(latent, Fp8Heads(matrix, range(128, 256), False), head)
    by_group = Fp8Heads(fp8_matrix(8 * 1024, 4096), range(1024), False)  # DeepSeek-V4's.
    for tokens in (64, 256):
        attended, low = (empty(tokens, 8, width, dtype=dtype) for width in (4096, 1024))
        kernels.fp8_per_head(attended, by_group, low)


def mlp(kernels, rows, fp8=False, dtype=BF16):
    """Llama 3.1 8B's MLP."""
    hidden, width = 4096, 14336
    x = empty(rows, hidden, dtype=dtype)
    if fp8:
        kernels.fp8_mlp(fp8_matrix(2 * width, hidden), fp8_matrix(hidden, width), x, None, True)
    else:
        activated = kernels.gated_linear(x, empty(2 * width, hidden, dtype=dtype))
        kernels.linear_partials(activated, empty(hidden, width, dtype=dtype))


def delta_net(kernels, tokens=512, dtype=BF16):
    """One layer of Qwen3.5-35B-A3B, with three proposals a round."""
    query, key, value = empty(tokens, 64, 128, dtype=dtype).split([16, 16, 32], dim=1)
    gates, by_token = empty(tokens, 64, dtype=dtype).chunk(2, dim=1), [ints(tokens)] * 3
    inputs = DeltaInputs(query, key, value, *gates, *by_token, floats(32), floats(32))
    state, out = DeltaState(floats(8, 32, 128 * 128 + 784), 3), empty(tokens, 32, 128, dtype=dtype)
    kernels.delta_by_token(inputs, state, tokens, out)
    kernels.delta_by_block(inputs, state, DeltaBlocks(ints(8), ints(8), ints(2)), out)


def compressed_attention(kernels, tokens, heads=64, fp8=False, dtype=BF16):
    """A layer of DeepSeek-V4-Flash that has an indexer."""
    rows = empty(tokens, 1536, dtype=dtype)[:, 1024:]
    window = Recent(rows, empty(9, 128, 512, dtype=dtype), ints(tokens), ints(tokens))
    keys = empty(PAGES, 1, 512, dtype=E4M3 if fp8 else dtype)
    entries = Entries(keys, ints(tokens, 512), ints(tokens), ints(tokens))
    query, own = empty(tokens, heads, 512, dtype=dtype), (floats(heads), 128, 1e-6, floats(9, 64))
    kernels.attend_compressed(query, window, entries, WindowHeads(*own), query)


def streams(kernels, rows, hidden=4096):
    gate = StreamGate(floats(24, 4 * hidden), floats(24), floats(3), 1e-6, 20, empty(hidden), 1e-6)
    kernels.mix_streams(empty(rows, hidden), empty(rows, 4, hidden), floats(rows, 5, 4), gate)
