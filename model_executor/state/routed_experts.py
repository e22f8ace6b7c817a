"""The experts that each token chose, kept by KV slot so that a cached prefix has them too."""

from collections.abc import Sequence

import torch
from torch import Tensor

from model_executor.state.request_table import RequestTable
from model_executor.upload import upload
from scheduler.step_plan import ExpertRead

GATHERED_TOKENS = 8192  # Bounds the device memory that a read takes.


class RoutedExperts:
    def __init__(self, table: RequestTable, layers: int, top_k: int) -> None:
        """It has a row for each KV slot of `table.history`. A dense layer's ids stay 0."""
        self._table = table
        shape = table.history.numel(), layers, top_k
        self.ids = torch.zeros(shape, dtype=torch.int16, device=table.history.device)

    def read(self, reads: Sequence[ExpertRead]) -> list[Tensor]:
        """Enqueue a copy to the host of each read's int32 [tokens, layers, top_k]."""
        device, page_size = self.ids.device, self._table.history.shape[1]
        lengths = [one.end - one.start for one in reads]
        indices = [one.request_index for one in reads for _ in range(one.start, one.end)]
        positions = [position for one in reads for position in range(one.start, one.end)]
        shape = len(positions), *self.ids.shape[1:]
        host = torch.empty(shape, dtype=torch.int32, pin_memory=self.ids.is_cuda)
        for start in range(0, len(positions), GATHERED_TOKENS):
            part = slice(start, start + GATHERED_TOKENS)
            rows, places = upload(device, indices[part], positions[part])
            slots = self._table.pages[rows, places // page_size] * page_size + places % page_size
            host[part].copy_(self.ids[slots].int(), non_blocking=True)
        return [*host.split(lengths)]
