"""Plans MLA: which tokens attend to the latents as they are, and which to expanded KV chunks."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from model_executor.attention.backend import Backend, BackendContext, StepLayout
from model_executor.attention.kv_chunks import KvChunkPlan, PlacedChunk, Tile, plan_kv_chunks
from model_executor.attention.latent_paths import split_by_path
from model_executor.kernels.interface import Attend, HeadLayout, QueryTiles, Tokens
from model_executor.specs.attention import KV_CHUNK_KEYS, LatentAttentionSpec
from model_executor.upload import upload

# With at most this many tokens, an `Extension` takes less memory than a KV chunk.
EXTENSION_TOKENS = 512
EXTENSION_TILE_ROWS = 64  # Tokens times heads: enough to keep the tensor cores busy.
Item = TypeVar("Item")


class KvChunk(NamedTuple):
    """A bounded run of cached tokens that is expanded to per-head keys and values at once."""

    kv_slots: Tensor  # [keys]
    tiles: Tensor  # [tiles, the fields of `Tile`]


class Extension(NamedTuple):
    """Some tokens of short chunks, which are gathered to take the absorbed path together."""

    tokens: Tensor  # int64 indices among the step's tokens.
    attend: Attend  # For the gathered tokens.


class LatentPlan(NamedTuple):
    absorbed_tokens: int  # How many of the step's first tokens take the absorbed path.
    absorbed: Sequence[Attend]
    # Each of the other tokens is served by one of these two.
    extensions: Sequence[Extension] = ()
    kv_chunks: Sequence[KvChunk] = ()


class LatentBackend(Backend):
    def __init__(self, spec: LatentAttentionSpec, context: BackendContext) -> None:
        config, heads = context.config, len(spec.own_heads(context.placement.attention))
        self._context = context
        self._heads = HeadLayout(
            query_heads=heads,
            cache=spec.cache,
            dtype=context.dtype,
            scale=spec.scale,
            window=None,
            fp8_cache=config.fp8_cache,
            page_size=config.limits.page_size,
            tail_dim=spec.rope_dim,
        )
        # Deterministic mode uses the decode kernel for prefill, so that both round alike.
        self._absorbs_prefill = config.deterministic
        self.warm_up_prefix = 0 if self._absorbs_prefill else 2 * KV_CHUNK_KEYS

    def plan(self, step: StepLayout) -> LatentPlan:
        absorbed = [self._plan_absorbed(tiles) for tiles in step.tiles]
        if step.chunks and self._absorbs_prefill:
            tokens = step.tiled_tokens + sum(len(chunk.token_ids) for chunk in step.chunks)
            return LatentPlan(tokens, [*absorbed, self._plan_absorbed(step.chunk_tiles())])
        short, long = split_by_path(step.chunks, step.tiled_tokens, self._heads.query_heads)
        kv_chunks = [self._kv_chunk(plan) for plan in plan_kv_chunks(long, KV_CHUNK_KEYS)]
        return LatentPlan(step.tiled_tokens, absorbed, self._extensions(short, step), kv_chunks)

    def _plan_absorbed(self, tiles: QueryTiles) -> Attend:
        return self._context.kernels.plan_paged_attention(tiles, self._heads)

    def _extensions(self, chunks: Sequence[PlacedChunk], step: StepLayout) -> list[Extension]:
        width = max(EXTENSION_TILE_ROWS // self._heads.query_heads, 1)
        all_tiles = [
            tile
            for chunk, first in chunks
            for tile in _cut(range(first, first + len(chunk.token_ids)), width)
        ]
        extensions = []
        for tiles in _cut(all_tiles, EXTENSION_TOKENS // width):
            tokens, starts = upload(
                step.positions.device,
                [token for tile in tiles for token in tile],
                np.cumsum([0, *map(len, tiles)]),
            )
            tokens = tokens.long()
            gathered = step.request_indices[tokens], step.positions[tokens]
            attend = self._plan_absorbed(QueryTiles(starts, width, *gathered, step.page_table))
            extensions.append(Extension(tokens, attend))
        return extensions

    def _kv_chunk(self, plan: KvChunkPlan) -> KvChunk:
        config, kernels, table = self._context.config, self._context.kernels, self._context.table
        request_indices, positions, tiles = upload(
            table.entries.device, *plan.keys(), plan.longest_tiles_first()
        )
        # Only the KV slots are wanted, so any numbers will do for the token ids.
        keys, any_ids = Tokens.like(request_indices), request_indices
        kernels.prepare_tokens(
            table.entries, request_indices, any_ids, positions, config.limits.page_size, keys, None
        )
        return KvChunk(keys.kv_slots, tiles.view(-1, len(Tile._fields)))


def _cut(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
