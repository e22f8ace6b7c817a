"""FP8 tensors: e4m3 values, each to be multiplied by its block's scale."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from distributed.topology import ceil_div
from model_executor.weights.formats.fp8_spec import FP8_BLOCK

E4M3 = torch.float8_e4m3fn
LARGEST = 448.0  # The largest finite e4m3 value.
LEAST_PEAK = 1e-20  # A floor on a block's largest value, so that no scale is zero.


@dataclass(frozen=True)
class Fp8Matrix:
    """A matrix with one scale for each 128 by 128 block. The last blocks may be short."""

    values: Tensor  # [..., outputs, inputs]
    scales: Tensor  # float32 [..., blocks of outputs, blocks of inputs]
    by_row: bool = False  # If set, each row has one scale instead: [..., outputs, 1].

    @classmethod
    def quantize(cls, matrix: Tensor) -> "Fp8Matrix":
        rows, columns = matrix.shape[-2:]
        sizes = pad(matrix.abs(), (0, -columns % FP8_BLOCK, 0, -rows % FP8_BLOCK))
        peaks = (
            sizes.unflatten(-1, (-1, FP8_BLOCK)).amax(-1).unflatten(-2, (-1, FP8_BLOCK)).amax(-2)
        )
        scales = peaks.float().clamp(min=LEAST_PEAK) / LARGEST
        return cls(to_e4m3(matrix / _spread(scales, rows, columns)), scales)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        scales = self.scales if self.by_row else _spread(self.scales, *self.shape[-2:])
        return self.values.float().mul_(scales).to(dtype)

    def convert_from(self, matrix: Tensor) -> None:
        if matrix.dim() > 2:  # Convert one matrix at a time, to keep the float32 copies small.
            for index, one in enumerate(matrix):
                self[index].convert_from(one)
        elif matrix.numel():
            converted = self.quantize(matrix.to(self.values.device))
            self.values.copy_(converted.values)
            self.scales.copy_(converted.scales)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def __getitem__(self, index: int | tuple[int | slice, ...]) -> "Fp8Matrix":
        """A view that indexes only the leading dimensions, such as the expert."""
        return replace(self, values=self.values[index], scales=self.scales[index])

    def rows(self, own: slice) -> "Fp8Matrix":
        """A view of the rows `own`, which must start at a block's edge if it has blocks."""
        if self.by_row:
            return self[own,]
        blocks = blocks_of(range(own.start, own.stop))
        return Fp8Matrix(self.values[own], self.scales[blocks.start : blocks.stop])


class Fp8Heads(NamedTuple):
    """A [heads, inputs, outputs] weight: the same `rows` of each head's share of `matrix`.

    The rows are the weight's inputs if `rows_are_inputs`, and otherwise its outputs.
    """

    matrix: Fp8Matrix
    rows: range
    rows_are_inputs: bool


def to_e4m3(x: Tensor) -> Tensor:
    """Convert to FP8, saturating as the GPU's own conversion does."""
    return x.clamp(-LARGEST, LARGEST).to(E4M3)


def blocks_of(span: range) -> range:
    """The indices of the scale blocks that cover `span`, which starts at a block's edge."""
    first = span.start // FP8_BLOCK
    return range(first, first + ceil_div(len(span), FP8_BLOCK))


def _spread(scales: Tensor, rows: int, columns: int) -> Tensor:
    """Repeat each block's scale over its block, giving [..., rows, columns]."""
    by_column = scales.repeat_interleave(FP8_BLOCK, -1)[..., :columns]
    return by_column.repeat_interleave(FP8_BLOCK, -2)[..., :rows, :]
