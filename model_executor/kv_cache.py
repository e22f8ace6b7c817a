"""The paged KV pool on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from distributed.topology import Shard
from model_executor.models.spec import ModelSpec


class LayerCache(NamedTuple):
    """Both are [pages, heads, page_size, dim]. A latent cache has no values of its own."""

    keys: Tensor
    values: Tensor


def allocate_cache(
    model: ModelSpec,
    shard: Shard,
    page_count: int,
    page_size: int,
    dtype: torch.dtype,
    device: torch.device,
) -> list[LayerCache]:
    """`page_count` usable pages and the padding page. Nothing reads a slot before writing it."""
    pages = page_count + 1
    shapes = [
        (pages, shape.heads, page_size, dim)
        for shape in (layer.attention.cache_shape(shard) for layer in model.layers)
        for dim in (shape.key_dim, shape.value_dim)
    ]
    sizes = [torch.Size(shape).numel() for shape in shapes]
    # One allocation, so that the allocator rounds up once.
    parts = torch.empty(sum(sizes), dtype=dtype, device=device).split(sizes)
    tensors = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
    return [LayerCache(*tensors[index : index + 2]) for index in range(0, len(tensors), 2)]
