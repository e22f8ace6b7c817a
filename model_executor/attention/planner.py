"""Chooses the kernel for each kind of attention layer, and plans a step for all of them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from distributed.errors import StartupError
from model_executor.attention.latent_rounds import ROUND_VALUES, plan_rounds
from model_executor.batch import Attend, LatentRound
from model_executor.config import ExecutorConfig
from model_executor.kernels.reference.paged_attention import HeadLayout, QueryTiles
from model_executor.layers.context import LayerContext
from model_executor.models.spec import AttentionSpec, LatentAttentionSpec
from model_executor.request_table import RequestTable
from model_executor.upload import upload
from scheduler.step_plan import PrefillChunk

if TYPE_CHECKING:
    from model_executor.attention.flashinfer_prefill import FlashInferPrefill

PREFILL_TILE_TOKENS = 64
FLASHINFER_HEAD_DIMS = (64, 128, 256)


class AttentionPlanner:
    def __init__(self, config: ExecutorConfig, context: LayerContext, table: RequestTable) -> None:
        self._kernels = context.kernels
        self._table = table
        self._page_size = config.limits.page_size
        self._device = table.rows.device
        self._decode_starts = torch.arange(
            config.limits.max_running_requests + config.topology.tp_size + 1,
            dtype=torch.int32,
            device=self._device,
        )
        self._layouts: dict[AttentionSpec | LatentAttentionSpec, HeadLayout] = {}
        self._flashinfer: dict[AttentionSpec, FlashInferPrefill] = {}
        self.round_keys = 0  # Cached tokens in a round of latent prefill, if the model has that.
        shard, dtype = context.placement.attention, context.weights.dtype
        for spec in dict.fromkeys(layer.attention for layer in config.model.layers):
            cache = spec.cache_shape(shard)
            if isinstance(spec, LatentAttentionSpec):
                heads = len(shard.span(spec.query_heads))
                self._layouts[spec] = HeadLayout(heads, cache, dtype, spec.scale, None)
                self.round_keys = ROUND_VALUES // (heads * (spec.nope_dim + spec.value_dim))
                continue
            slides = spec.window is not None and spec.window < config.limits.context_length
            layout = self._layouts[spec] = HeadLayout(
                len(spec.heads(shard)[0]), cache, dtype, spec.scale, spec.window if slides else None
            )
            if self._wants_flashinfer(config.attention_backend, layout):
                from model_executor.attention import flashinfer_prefill

                self._flashinfer[spec] = flashinfer_prefill.FlashInferPrefill(
                    layout, table.pages, self._page_size
                )

    @property
    def prefill_backend(self) -> str:
        if self._flashinfer:
            return "flashinfer"
        return "triton" if self._device.type == "cuda" else "torch"

    def plan(
        self, rows: Tensor, positions: Tensor, decode_count: int, chunks: Sequence[PrefillChunk]
    ) -> dict[AttentionSpec | LatentAttentionSpec, list[Attend]]:
        """With no chunks this reads nothing from the host, so it can be captured."""

        def paged(starts: Tensor, width: int, layout: HeadLayout) -> Attend:
            tiles = QueryTiles(starts, width, rows, positions, self._table.pages)
            return self._kernels.plan_paged_attention(tiles, layout)

        plans = {}
        for spec, layout in self._layouts.items():
            work = (
                [paged(self._decode_starts[: decode_count + 1], 1, layout)] if decode_count else []
            )
            if chunks and isinstance(spec, AttentionSpec):
                if spec in self._flashinfer:
                    work.append(self._flashinfer[spec].plan(chunks, decode_count))
                else:
                    starts = self._prefill_tile_starts(chunks, decode_count)
                    work.append(paged(starts, PREFILL_TILE_TOKENS, layout))
            plans[spec] = work
        return plans

    def plan_latent_rounds(
        self, decode_count: int, chunks: Sequence[PrefillChunk]
    ) -> list[LatentRound]:
        if not self.round_keys:
            return []
        rounds = []
        for plan in plan_rounds(chunks, decode_count, self.round_keys):
            rows, positions, tiles = upload(
                self._device,
                np.concatenate([np.full(len(run), row) for row, run in plan.runs]),
                np.concatenate([np.arange(run.start, run.stop) for _, run in plan.runs]),
                plan.tiles,
            )
            keys = self._kernels.prepare_tokens(
                self._table.rows, rows, None, positions, self._page_size
            )
            rounds.append(LatentRound(keys.slots, tiles.view(-1, 6)))
        return rounds

    def _prefill_tile_starts(self, chunks: Sequence[PrefillChunk], first_token: int) -> Tensor:
        starts: list[int] = []
        for chunk in chunks:
            starts += range(first_token, first_token + len(chunk.token_ids), PREFILL_TILE_TOKENS)
            first_token += len(chunk.token_ids)
        return upload(self._device, [*starts, first_token])[0]

    def _wants_flashinfer(self, backend: str, layout: HeadLayout) -> bool:
        suits = (
            self._device.type == "cuda"
            and layout.dtype.itemsize == 2
            and layout.cache.key_dim in FLASHINFER_HEAD_DIMS
        )
        if backend == "flashinfer" and not suits:
            raise StartupError(
                "--attention-backend flashinfer needs CUDA, half precision and a head size in "
                f"{FLASHINFER_HEAD_DIMS}"
            )
        return suits and backend != "triton"
