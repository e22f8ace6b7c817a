"""4-bit matrices. Every checkpoint format is repacked into this one layout as it loads.

A weight is its code's value, times its group's scale, times its row's factor. The inputs are cut
into chunks of 64, and a row's chunk is eight int32 words. Input 32j + 8p + 2t + e of a chunk is in
word 2t + j, as half e of pair p. That is where the tensor cores want it: thread t of a row's four
reads two adjacent words, and each pair becomes one of its operand registers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from distributed.topology import ceil_div, round_up
from model_executor.weights.formats.four_bit_spec import CHUNK, ROW_MULTIPLE, Encoding

E2M1_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
SYMMETRIC_ZERO = 8
# The kernels multiply an MXFP4 scale by 2 ** 126, which bfloat16 holds only up to this byte.
LARGEST_EXPONENT = 128
# For each pair, the places of a code's bits 0 to 3 in its half of a word. An E2M1 code is one
# shift and one mask away from a bfloat16 of its value / 2 ** 126, but for the last pair's.
_INTEGER_BITS = ((0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15))
_E2M1_BITS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (10, 11, 13, 14))


@dataclass(frozen=True)
class FourBitMatrix:
    """[..., outputs, inputs]. Its tensors have `rows`: the outputs, padded to ROW_MULTIPLE."""

    encoding: Encoding
    group: int  # The inputs that share a scale.
    outputs: int
    inputs: int
    codes: Tensor  # int32 [..., chunks, rows, 8]
    scales: Tensor  # [..., groups, rows]: the model's dtype, or bytes of E8M0 or E4M3.
    zeros: Tensor | None  # uint8 [..., groups, rows], for INT4 that is not symmetric.
    factors: Tensor | None  # float32 [..., rows], for E2M1 codes.

    @classmethod
    def allocate(
        cls,
        encoding: Encoding,
        group: int,
        has_zeros: bool,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device | str,
    ) -> Self:
        *leading, outputs, inputs = shape
        rows, is_integer = round_up(outputs, ROW_MULTIPLE), encoding == "int4"
        by_group = ceil_div(inputs, group), rows

        def blank(dtype: torch.dtype, *sizes: int) -> Tensor:
            return torch.zeros(*leading, *sizes, dtype=dtype, device=device)

        return cls(
            encoding,
            group,
            outputs,
            inputs,
            codes=blank(torch.int32, ceil_div(inputs, CHUNK), rows, 8),
            scales=blank(dtype if is_integer else torch.uint8, *by_group),
            zeros=blank(torch.uint8, *by_group) if has_zeros else None,
            factors=None if is_integer else blank(torch.float32, rows),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.scales.shape[:-2], self.outputs, self.inputs

    @property
    def nbytes(self) -> int:
        tensors = self.codes, self.scales, self.zeros, self.factors
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def __getitem__(self, index: int | tuple[int | slice, ...]) -> Self:
        """A view that indexes only the leading dimensions, such as the expert."""
        return self._view(self.codes[index], lambda tensor: tensor[index])

    def rows(self, own: slice) -> Self:
        """A view of some outputs, to fill or dequantise. The kernels take only whole matrices."""
        view = self._view(self.codes[..., own, :], lambda tensor: tensor[..., own])
        return replace(view, outputs=own.stop - own.start)

    def _view(self, codes: Tensor, cut: Callable[[Tensor], Tensor]) -> Self:
        zeros, factors = (None if one is None else cut(one) for one in (self.zeros, self.factors))
        return replace(self, codes=codes, scales=cut(self.scales), zeros=zeros, factors=factors)

    def fill(
        self, codes: Tensor, scales: Tensor, zeros: Tensor | None = None, factor: float = 1.0
    ) -> None:
        """`codes` is uint8 [outputs, inputs], and `scales` and `zeros` are [outputs, groups]."""
        own = slice(self.outputs)
        bits, _ = _tables(self.encoding, self.codes.device)
        self.codes[:, own] = _pack(codes, bits)
        if self.factors is not None:
            self.factors[own] = factor
            if self.encoding == "mxfp4":  # A row's factor takes what is too large for its scales.
                excess = (scales.amax(1).int() - LARGEST_EXPONENT).clamp(min=0)
                scales = (scales - excess[:, None]).clamp(min=0)
                self.factors[own] *= _power_of_two(excess)
        self.scales[:, own] = scales.T
        if self.zeros is not None:
            self.zeros[:, own] = SYMMETRIC_ZERO if zeros is None else zeros.T

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        _, values = _tables(self.encoding, self.codes.device)
        weights = _unpack(self.codes, values)
        groups = self.scales.shape[-2]
        weights = pad(weights, (0, groups * self.group - weights.shape[-1]))
        weights = torch.unflatten(weights, -1, (groups, self.group))
        if self.encoding == "int4":
            scales = self.scales.float()
            weights -= SYMMETRIC_ZERO if self.zeros is None else self.zeros.mT[..., None]
        elif self.encoding == "mxfp4":
            scales = _power_of_two(self.scales.int() - 127)
        else:
            scales = self.scales.view(torch.float8_e4m3fn).float()
        if self.factors is not None:
            scales = scales * self.factors[..., None, :]
        weights *= scales.mT[..., None]
        return weights.flatten(-2)[..., : self.outputs, : self.inputs].to(dtype)


def _power_of_two(exponents: Tensor) -> Tensor:
    return (exponents + 127).to(torch.uint8).view(torch.float8_e8m0fnu).float()


@cache
def _tables(encoding: Encoding, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each pair's bits for each code, int16 [4, 16], and each half's values, float32 [65536, 4]."""
    places = torch.tensor(_INTEGER_BITS if encoding == "int4" else _E2M1_BITS)
    values = torch.tensor(range(16) if encoding == "int4" else E2M1_VALUES, dtype=torch.float32)
    order = torch.arange(4)
    bits = ((torch.arange(16)[:, None] >> order & 1) << places[:, None]).sum(-1)
    codes = ((torch.arange(2**16)[:, None, None] >> places & 1) << order).sum(-1)
    return bits.to(device, torch.int16), values[codes].to(device)


def _pack(codes: Tensor, bits: Tensor) -> Tensor:
    """From [rows, inputs] to int32 [chunks, rows, 8]."""
    rows, inputs = codes.shape
    by_pair = pad(codes, (0, -inputs % CHUNK)).reshape(rows, -1, 2, 4, 4, 2).unbind(3)
    halves = sum(table[pair.int()] for table, pair in zip(bits, by_pair, strict=True))
    assert isinstance(halves, Tensor)  # [rows, chunks, j, t, e]
    return halves.contiguous().view(torch.int32).permute(1, 0, 3, 2, 4).flatten(2)


def _unpack(words: Tensor, values: Tensor) -> Tensor:
    """From [..., chunks, rows, 8] to float32 [..., rows, chunks * 64]."""
    halves = words.transpose(-3, -2).contiguous().view(torch.uint16).int()
    by_half = torch.unflatten(embedding(halves, values), -2, (4, 2, 2))  # [..., t, j, e, p]
    return by_half.movedim((-3, -1), (-4, -3)).flatten(-5)
