"""A matrix in 4 bits, which stays packed on the device."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from model_executor.kernels.four_bit_matrix import SYMMETRIC_ZERO, FourBitMatrix
from model_executor.kernels.interface import Kernels
from model_executor.specs.parameters import WeightFormat
from model_executor.weights.formats.base import Weight
from model_executor.weights.formats.expert_bank import ExpertBank, ExpertChoice, KernelExpertBank
from model_executor.weights.formats.four_bit_readers import MatrixPart
from model_executor.weights.formats.four_bit_spec import FourBit
from model_executor.weights.stored_tensors import StoredTensor

# A matrix is unpacked this many rows at a time, which bounds the memory that loading takes.
LOADED_ROWS = 4096
INT4_RMS, E2M1_RMS = 4.64, 2.93  # Of uniform codes' values.
E4M3_ONE = 0x38


@dataclass
class FourBitWeight(Weight):
    operand: FourBitMatrix
    kernels: Kernels
    format: FourBit

    @classmethod
    def allocate(
        cls,
        weight_format: WeightFormat,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        kernels: Kernels,
    ) -> Self:
        assert isinstance(weight_format, FourBit)
        layout = weight_format.encoding, weight_format.held_group, weight_format.has_zeros
        return cls(FourBitMatrix.allocate(*layout, shape, dtype, device), kernels, weight_format)

    def select(self, index: int | tuple[int | slice, ...]) -> Self:
        return replace(self, operand=self.operand[index])

    def rows(self, own: slice) -> Self:
        return replace(self, operand=self.operand.rows(own))

    def load(self, stored: Mapping[str, StoredTensor], name: str, spans: Sequence[range]) -> None:
        matrices: list[tuple[FourBitMatrix, tuple[range, ...]]] = [(self.operand, ())]
        if len(self.operand.shape) == 3:
            experts, *spans = spans
            matrices = [(self.operand[i], (experts[i : i + 1],)) for i in range(len(experts))]
        rows, columns, *_ = *spans, range(self.operand.inputs)
        for matrix, expert in matrices:
            for start in range(0, len(rows), LOADED_ROWS):
                own, device = rows[start : start + LOADED_ROWS], matrix.codes.device
                part = MatrixPart(stored, name, self.format, own, columns, device, expert)
                matrix.rows(slice(start, start + len(own))).fill(*part.unpack())

    def randomize(self, std: float, generator: torch.Generator) -> None:
        matrix = self.operand
        matrix.codes.random_(-(2**31), 2**31, generator=generator)
        if matrix.zeros is not None:
            matrix.zeros.fill_(SYMMETRIC_ZERO)
        if matrix.factors is None:
            matrix.scales.fill_(std / INT4_RMS)
        elif matrix.encoding == "mxfp4":
            matrix.scales.fill_(127 + round(math.log2(std / E2M1_RMS)))
            matrix.factors.fill_(1)
        else:
            matrix.scales.fill_(E4M3_ONE)
            matrix.factors.fill_(std / E2M1_RMS)

    def linear(self, x: Tensor, out: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        return self.kernels.four_bit_linear(x, self.operand, out, bias)

    def linear_partials(self, x: Tensor) -> Tensor:
        return self.kernels.four_bit_linear(x, self.operand, partials=True)

    def gated(self, x: Tensor) -> Tensor:
        return self.kernels.four_bit_gated(x, self.operand)

    def experts(self, down: Weight, choice: ExpertChoice) -> ExpertBank:
        weights = choice.with_weights(self.operand, down.operand)
        return KernelExpertBank(self.kernels, choice, weights)
