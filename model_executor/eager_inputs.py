"""The per-token inputs of a step that runs without a full graph."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distributed.agreement import StepShape
from graph_runner.buffers import mark_real_rows
from model_executor.table_layout import FROM_TABLE
from model_executor.upload import upload
from scheduler.step_plan import PADDING_ROW, StepPlan


class EagerInputs(NamedTuple):
    rows: Tensor
    ids: Tensor
    positions: Tensor
    is_real: Tensor
    sampled_tokens: Tensor  # The indices of the tokens whose logits are needed.


def upload_inputs(plan: StepPlan, shape: StepShape, slot: int, device: torch.device) -> EagerInputs:
    rows = np.full(shape.padded_rows[slot], PADDING_ROW, np.int32)
    ids, positions = np.full_like(rows, FROM_TABLE), np.full_like(rows, FROM_TABLE)
    end = len(plan.decode_rows)
    rows[:end] = plan.decode_rows
    sampled = list(range(end))
    for chunk in plan.chunks:
        start, end = end, end + len(chunk.token_ids)
        rows[start:end] = chunk.row
        ids[start:end] = chunk.token_ids
        positions[start:end] = np.arange(chunk.start, chunk.end)
        if chunk.samples:
            sampled.append(end - 1)
    is_real = np.zeros(sum(shape.padded_rows), np.int32)
    mark_real_rows(is_real, shape)
    return EagerInputs(*upload(device, rows, ids, positions, is_real, sampled))
