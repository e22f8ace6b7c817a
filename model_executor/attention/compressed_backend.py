"""Plans which compressed entries each token sees: all of them, or those that it chooses."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from model_executor.attention.backend import Backend, BackendContext, StepLayout
from model_executor.attention.choices import ChoicePlanner, Choose
from model_executor.specs.deepseek_v4 import CompressedAttentionSpec


class CompressedPlan(NamedTuple):
    """The first three fields are those of `Entries`. Any choices fill the table."""

    table: Tensor
    rows: Tensor
    counts: Tensor
    choices: Sequence[tuple[slice, Choose]] = ()


class CompressedBackend(Backend):
    def __init__(self, spec: CompressedAttentionSpec, context: BackendContext) -> None:
        self._ratio, self._indexer = spec.ratio, spec.indexer
        if spec.indexer:
            self._choices = ChoicePlanner(context, spec.indexer.top_k, spec.ratio)

    def plan(self, step: StepLayout) -> CompressedPlan | None:
        if not self._ratio:
            return None
        counts = (step.positions + 1) // self._ratio
        if self._indexer is None:
            return CompressedPlan(step.page_table, step.request_indices, counts)
        runs = [self._choices.tiled_run(step)]
        if step.chunks:
            runs.append(self._choices.chunk_run(step.chunks, step.tiled_tokens, step))
        chosen, choices = self._choices.plan(runs, step, counts - 1)
        rows = torch.arange(len(counts), dtype=counts.dtype, device=counts.device)
        return CompressedPlan(chosen, rows, counts.clamp(max=self._indexer.top_k), choices)
