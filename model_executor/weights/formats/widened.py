"""A quantised matrix that is held in the model's dtype."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch

from model_executor.kernels.interface import Kernels
from model_executor.specs.parameters import WeightFormat
from model_executor.weights.formats.four_bit import FourBitWeight
from model_executor.weights.formats.four_bit_spec import FourBit
from model_executor.weights.formats.fp8 import RowFp8Weight
from model_executor.weights.formats.registry import Widened
from model_executor.weights.formats.unquantized import UnquantizedWeight
from model_executor.weights.stored_tensors import StoredTensor


@dataclass
class WidenedWeight(UnquantizedWeight):
    stored_as: WeightFormat

    @classmethod
    def allocate(
        cls,
        weight_format: WeightFormat,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        kernels: Kernels,
    ) -> Self:
        assert isinstance(weight_format, Widened)
        return cls(torch.empty(shape, dtype=dtype, device=device), kernels, weight_format.stored_as)

    def load(self, stored: Mapping[str, StoredTensor], name: str, spans: Sequence[range]) -> None:
        held = self.operand
        kind = FourBitWeight if isinstance(self.stored_as, FourBit) else RowFp8Weight
        narrow = kind.allocate(self.stored_as, held.shape, torch.float32, held.device, self.kernels)
        narrow.load(stored, name, spans)
        held.copy_(narrow.operand.dequantize(held.dtype))
