"""Tensors whose addresses a runner's graphs hold, sized from its plan."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distributed.agreement import StepShape
from graph_runner.plan import CapturePlan


def staged(values: NDArray[np.int32], device: torch.device) -> Tensor:
    """A host tensor that `device` can copy from without making the host wait.

    torch recycles pinned memory only once the copies that read it have run.
    """
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def mark_real_rows(flags: NDArray[np.int32], shape: StepShape) -> None:
    """Set the flag of each gathered row that is not padding. `flags` starts as zeros."""
    start = 0
    for real, padded in zip(shape.real_rows, shape.padded_rows, strict=True):
        flags[start : start + real] = 1
        start += padded


class StaticBuffers:
    def __init__(
        self, plan: CapturePlan, hidden_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.workspace = torch.zeros(plan.workspace_rows, hidden_size, dtype=dtype, device=device)
        self.sampled = torch.zeros(plan.logits_rows, dtype=torch.int32, device=device)
        # The two inputs are adjacent, so that one copy refreshes both.
        sizes = [plan.workspace_rows, plan.capture_bs[-1]]
        self._inputs = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        self.is_real, self.request_rows = self._inputs.split(sizes)

    def refresh(self, request_rows: list[int], shape: StepShape) -> None:
        """Write a step's inputs. All the rest becomes padding, which is table row 0."""
        inputs = np.zeros(len(self._inputs), np.int32)
        mark_real_rows(inputs, shape)
        start = len(self.is_real)
        inputs[start : start + len(request_rows)] = request_rows
        self._inputs.copy_(staged(inputs, self._inputs.device), non_blocking=True)
