"""The indexer of sparse attention: its paged keys, their scores, and the choice of the best."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from distributed.topology import ceil_div
from model_executor.kernels.interface import IndexQuery, LayerCache, QueryTiles, Score, Tokens
from model_executor.kernels.reference.rope import rotate, store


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
    """Rotate `query`, [tokens, heads, dim], in place, and store `key`, [tokens, dim], in the cache.

    The key first passes a layer norm, whose weight and bias are the rows of `norm`, [2, dim]. Only
    the first channels are rotated, as many as `cos_sin` has. FP8 pages hold the key unscaled.
    """
    angles = cos_sin.index_select(0, tokens.positions)
    query.copy_(rotate(query.float(), angles, interleaved))
    weight, bias = norm.float()
    normed = functional.layer_norm(key.float(), weight.shape, weight, bias, eps)
    if cache.scales is not None:
        cache = cache._replace(scales=torch.ones_like(cache.scales))
    store(cache, tokens.kv_slots, rotate(normed[:, None], angles, interleaved))


def plan_index_scores(tiles: QueryTiles, top_k: int) -> Score:
    """Plan one step's scores, for all the layers that have an indexer.

    The returned function fills the float32 `out`, [tokens, positions], for the tiles' tokens. A
    key's score is the sum over heads of weight * relu(query . key). A row is defined only up to
    its token's position, and only if the token sees more than `top_k` keys.
    """
    starts = tiles.starts.tolist()
    request_indices = tiles.request_indices.tolist()
    positions = tiles.positions.tolist()

    def score(query: IndexQuery, cache: LayerCache, out: Tensor) -> None:
        page_size = cache.keys.shape[2]
        for start, end in pairwise(sorted(set(starts))):
            if (length := positions[end - 1] + 1) > top_k:
                pages = tiles.page_table[request_indices[start], : ceil_div(length, page_size)]
                keys = cache.keys.index_select(0, pages).flatten(0, 2)[:length].float()
                # Copies, since a row's alignment in memory can change the order of a sum.
                heads, weights = (part[start:end].float().clone() for part in query)
                out[start:end, :length] = (weights[..., None] * (heads @ keys.T).relu()).sum(1)

    return score


def choose_keys(
    scores: Tensor,
    request_indices: Tensor,
    positions: Tensor,
    page_table: Tensor,
    page_size: int,
    out: Tensor,
) -> None:
    """Fill each row of `out`, [tokens, k], with the KV slots of its token's k best keys.

    They are in order of position, and a tie goes to the earlier key. A token that sees at most k
    keys takes them all without reading `scores`, and leaves the rest of its row as it is.
    """
    top_k = out.shape[1]
    rows = zip(scores, request_indices.tolist(), positions.tolist(), out, strict=True)
    for row, request_index, position, slots in rows:
        chosen = torch.arange(position + 1, device=out.device)
        if len(chosen) > top_k:
            chosen = row[: len(chosen)].argsort(descending=True, stable=True)[:top_k].sort().values
        pages = page_table[request_index, chosen // page_size]
        slots[: len(chosen)] = pages * page_size + chosen % page_size
