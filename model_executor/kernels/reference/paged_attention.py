"""Attention over the paged cache, with lengths that only the device knows."""

from itertools import pairwise

import torch
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.kernels.interface import Attend, HeadLayout, LayerCache, Query, QueryTiles


def plan_paged_attention(tiles: QueryTiles, heads: HeadLayout) -> Attend:
    """Plan one step's attention, for all the layers that have this head layout.

    The returned function takes a query, [tokens, query heads, dim], and fills the tiles' rows of
    `out`, [tokens, query heads, value dim]. A latent cache's values are its keys' first columns.
    """
    starts = tiles.starts.tolist()
    request_indices = tiles.request_indices.tolist()
    positions = tiles.positions.tolist()

    def attend(query: Query, cache: LayerCache, out: Tensor) -> None:
        value_dim = out.shape[-1]
        latent = not heads.cache.value_dim
        whole = query.main if query.tail is None else torch.cat([query.main, query.tail], dim=-1)
        key_scale, value_scale = (1, 1) if cache.scales is None else cache.scales.tolist()
        for start, end in pairwise(sorted(set(starts))):
            first, length = heads.first_key(positions[start]), positions[end - 1] + 1
            pages = tiles.page_table[request_indices[start]]
            keys = _read(cache.keys, pages, first, length) * key_scale
            if latent:
                values = keys[..., :value_dim]
            else:
                values = _read(cache.values, pages, first, length) * value_scale
            # The queries, as [KV heads, query heads for each, tokens, dim].
            grouped = whole[start:end].transpose(0, 1).unflatten(0, (len(keys), -1)).float()
            scores = torch.einsum("hgqd,hkd->hgqk", grouped, keys) * heads.scale
            key_positions = torch.arange(first, length, device=out.device)
            distance = tiles.positions[start:end, None] - key_positions
            if query.bias is not None:
                bias, extent = query.bias[start:end].transpose(0, 1).float(), query.bias.shape[-1]
                by_key = bias.gather(2, distance.clamp(0, extent - 1).expand(len(bias), -1, -1))
                scores += by_key.masked_fill(distance >= extent, 0).view_as(scores)
            hidden = ((distance < 0) & (not tiles.bidirectional)) | (
                distance >= (heads.window or length)
            )
            scores.masked_fill_(hidden, -torch.inf)
            weights = scores.softmax(-1)
            if query.sinks is not None:
                sinks = query.sinks.view(len(keys), -1, 1, 1)
                weights *= (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
            out[start:end] = torch.einsum("hgqk,hkd->qhgd", weights, values).flatten(1, 2)

    return attend


def _read(pool: Tensor, pages: Tensor, start: int, end: int) -> Tensor:
    """A request's keys or values from `start` to `end`, as float32 [KV heads, tokens, dim]."""
    page_size = pool.shape[2]
    own = pool.index_select(0, pages[start // page_size : ceil_div(end, page_size)])
    return own.transpose(0, 1).flatten(1, 2).narrow(1, start % page_size, end - start).float()
