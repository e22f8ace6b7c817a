"""The paged KV pool on the device."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from model_executor.kernels.fp8_matrix import E4M3
from model_executor.kernels.interface import LayerCache
from model_executor.planning.layer_tables import PageLayout, PlacedState
from scheduler.config import SchedulerConfig


def allocate_caches(
    layout: PageLayout,
    limits: SchedulerConfig,
    page_count: int,
    dtype: torch.dtype,
    device: torch.device,
    scales: Sequence[Tensor | None],
) -> list[list[LayerCache]]:
    """Each model's caches, with `page_count` usable pages for each table, and the padding page.

    The pages are FP8 if each model has `scales`, [states, 2]. They are not cleared, since nothing
    reads a KV slot before writing it.
    """
    pages, page_size = page_count * limits.kv_tables + 1, limits.page_size
    dtype = dtype if scales[0] is None else E4M3
    # The pool is one allocation, so that the allocator rounds its size up only once.
    pool = torch.empty(pages * page_size * layout.width, dtype=dtype, device=device)

    def keys_and_values(placed: PlacedState) -> Iterator[Tensor]:
        state, start = placed.state, placed.offset * page_size
        for dim in (state.key_dim, state.value_dim):
            size = state.heads * page_size * dim
            if limits.kv_tables > 1:  # Any table may take a page, so a page's layers lie together.
                first, stride = start, page_size * layout.width
            else:  # Each layer's pages lie together, as the kernels of a latent cache require.
                first, stride = pages * start, size
            shape = pages, state.heads, page_size, dim
            yield pool.as_strided(shape, (stride, page_size * dim, dim, 1), first)
            start += size

    def cache(placed: PlacedState, scale: Tensor | None) -> LayerCache:
        keys, values = keys_and_values(placed)
        return LayerCache(keys, values, scale, placed.table)

    return [
        [cache(one, None if own is None else own[index]) for index, one in enumerate(placed)]
        for placed, own in zip(layout.models, scales, strict=True)
    ]


def page_pieces(caches: Sequence[LayerCache], limits: SchedulerConfig) -> list[Tensor]:
    """Views of the pool, each [pages, ...], that together hold all of a page."""
    pieces = [part for cache in caches for part in (cache.keys, cache.values) if part.numel()]
    if limits.kv_tables == 1:
        return pieces
    pages, stride = len(pieces[0]), pieces[0].stride(0)
    return [pieces[0].as_strided((pages, stride), (stride, 1), 0)]
