"""Host integers to the device, without making the host wait."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distributed.topology import round_up
from graph_runner.buffers import staged

Integers = Sequence[int] | NDArray[np.integer]


def upload(device: torch.device, *arrays: Integers) -> list[Tensor]:
    """One copy for all. Each starts on a 16-byte boundary, or Triton would compile a variant."""
    spans, end = [], 0
    for array in arrays:
        spans.append(slice(end, end + len(array)))
        end = round_up(end + len(array), 4)
    packed = np.zeros(end, np.int32)
    for span, array in zip(spans, arrays, strict=True):
        packed[span] = array
    on_device = staged(packed, device).to(device, non_blocking=True)
    return [on_device[span] for span in spans]
