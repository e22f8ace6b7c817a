"""An attention backend plans each step once, for all the layers of one kind."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distributed.topology import Placement
from model_executor.kernels.interface import PREFILL_TILE_TOKENS, Kernels, QueryTiles
from model_executor.planning.config import ExecutorConfig
from model_executor.planning.layer_tables import PlacedState
from model_executor.state.request_table import RequestTable
from model_executor.upload import upload
from scheduler.step_plan import PrefillChunk


class BackendContext(NamedTuple):
    config: ExecutorConfig
    placement: Placement
    kernels: Kernels
    table: RequestTable
    dtype: torch.dtype
    states: Sequence[PlacedState]  # The model's own.


class StepLayout(NamedTuple):
    """How a step's tokens form requests: those in `tiles`, followed by those in `chunks`.

    `tiles` reads its lengths on the device, so a step with no chunks can be planned in a graph.
    """

    tiles: Sequence[QueryTiles]
    tiled_tokens: int
    chunks: Sequence[PrefillChunk]
    request_indices: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    page_table: Tensor

    def chunk_tiles(self) -> QueryTiles:
        """The chunks, cut into tiles for the paged kernel."""
        starts: list[int] = []
        end = self.tiled_tokens
        for chunk in self.chunks:
            start, end = end, end + len(chunk.token_ids)
            starts += range(start, end, PREFILL_TILE_TOKENS)
        (on_device,) = upload(self.positions.device, [*starts, end])
        return QueryTiles(
            on_device, PREFILL_TILE_TOKENS, self.request_indices, self.positions, self.page_table
        )


class Backend:
    uses_flashinfer = False
    # The cached prefix that warm-up must give a chunk, to meet this backend's peak of memory.
    warm_up_prefix = 0

    def build(self) -> None:
        """Compile or load whatever may take minutes, before the watchdog starts to count."""

    def plan(self, step: StepLayout) -> Any:
        """The metadata that this kind's layers find in `StepAttention`."""
        raise NotImplementedError
