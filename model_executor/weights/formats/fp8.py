"""A matrix in FP8."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from model_executor.kernels.fp8_matrix import E4M3, Fp8Heads, Fp8Matrix, blocks_of, to_e4m3
from model_executor.kernels.interface import Kernels
from model_executor.specs.parameters import WeightFormat
from model_executor.weights.formats.base import PerHeadGemm, Weight
from model_executor.weights.formats.expert_bank import ExpertBank, ExpertChoice, KernelExpertBank
from model_executor.weights.formats.fp8_spec import BlockFp8, RowFp8, scales_shape
from model_executor.weights.stored_tensors import StoredTensor, read_scales

DUMMY_VALUE_STD = 100


@dataclass
class Fp8Weight(Weight):
    operand: Fp8Matrix
    kernels: Kernels
    format: WeightFormat
    dtype: torch.dtype  # The model's.

    @classmethod
    def allocate(
        cls,
        weight_format: WeightFormat,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        kernels: Kernels,
    ) -> Self:
        by_row = isinstance(weight_format, RowFp8)
        sizes = (*shape[:-1], 1) if by_row else scales_shape(shape)
        scales = torch.empty(sizes, dtype=torch.float32, device=device)
        values = torch.empty(shape, dtype=E4M3, device=device)
        return cls(Fp8Matrix(values, scales, by_row), kernels, weight_format, dtype)

    def select(self, index: int | tuple[int | slice, ...]) -> Self:
        return replace(self, operand=self.operand[index])

    def rows(self, own: slice) -> Self:
        return replace(self, operand=self.operand.rows(own))

    def load(self, stored: Mapping[str, StoredTensor], name: str, spans: Sequence[range]) -> None:
        assert isinstance(self.format, BlockFp8)
        values = stored[name].read(spans)
        if not self.format.stored:
            self.operand.convert_from(values)
            return
        *leading, rows, columns = *spans, *map(range, stored[name].shape[len(spans) :])
        blocks = *leading, blocks_of(rows), blocks_of(columns)
        self.operand.values.copy_(values)
        self.operand.scales.copy_(read_scales(stored, name + self.format.scales_suffix, blocks))

    def randomize(self, std: float, generator: torch.Generator) -> None:
        unquantized = torch.empty_like(self.operand.values, dtype=self.dtype)
        self.operand.convert_from(unquantized.normal_(std=std, generator=generator))

    def linear(self, x: Tensor, out: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        out = self.kernels.fp8_linear(x, self.operand, out)
        return out if bias is None else out.add_(bias)

    def linear_partials(self, x: Tensor) -> Tensor:
        return self.kernels.fp8_linear(x, self.operand, partials=True)

    def experts(self, down: Weight, choice: ExpertChoice) -> ExpertBank:
        weights = choice.with_weights(self.operand, down.operand)
        return KernelExpertBank(self.kernels, choice, weights)

    def per_head(self, heads: int, rows: range, rows_are_inputs: bool) -> PerHeadGemm:
        view = Fp8Heads(self.operand, rows, rows_are_inputs)
        return lambda x, out: self.kernels.fp8_per_head(x, view, out)

    def mlp(
        self, down: Weight, x: Tensor, out: Tensor | None = None, partials: bool = False
    ) -> Tensor:
        if not isinstance(down, Fp8Weight):
            return super().mlp(down, x, out, partials)
        # The fused kernel passes the activations to `down` in FP8.
        return self.kernels.fp8_mlp(self.operand, down.operand, x, out, partials)


class RowFp8Weight(Fp8Weight):
    def load(self, stored: Mapping[str, StoredTensor], name: str, spans: Sequence[range]) -> None:
        assert isinstance(self.format, RowFp8)
        rows = () if self.format.per_tensor else spans[:1]
        self.operand.values.copy_(stored[name].read(spans))
        self.operand.scales.copy_(read_scales(stored, name + "_scale", rows).reshape(-1, 1))

    def randomize(self, std: float, generator: torch.Generator) -> None:
        values = torch.empty_like(self.operand.values, dtype=self.dtype)
        self.operand.values.copy_(to_e4m3(values.normal_(std=DUMMY_VALUE_STD, generator=generator)))
        self.operand.scales.fill_(std / DUMMY_VALUE_STD)
