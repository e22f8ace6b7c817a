"""Unpacks a rank's part of a 4-bit matrix from each way that checkpoints store one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from distributed.errors import StartupError
from distributed.topology import ceil_div
from model_executor.weights.formats import four_bit_spec as specs
from model_executor.weights.stored_tensors import StoredTensor, read_scales

AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # The nibble of its word that holds each of eight outputs.


class Unpacked(NamedTuple):
    codes: Tensor  # uint8 [rows, columns]
    scales: Tensor  # [rows, groups]: floats, or the bytes of E8M0 or E4M3 values.
    zeros: Tensor | None = None  # uint8 [rows, groups]
    factor: float = 1.0


@dataclass(frozen=True)
class MatrixPart:
    """Some rows and columns of one stored matrix, which are unpacked on `device`."""

    stored: Mapping[str, StoredTensor]
    name: str
    format: specs.FourBit
    rows: range
    columns: range
    device: torch.device
    expert: tuple[range, ...] = ()  # Its place, if the tensors stack experts.

    def unpack(self) -> Unpacked:
        codes, scales, *others = self.format.tensor_names(self.name)
        match self.format:
            case specs.Mxfp4():
                blocks = self._read(codes, *self.expert, self.rows, self._groups)
                return Unpacked(_nibbles(blocks).view(len(self.rows), -1), self._bytes(scales, 255))
            case specs.FlatMxfp4():
                return Unpacked(
                    self._packed(codes, self.rows, self.columns, 2), self._bytes(scales, 255)
                )
            case specs.Nvfp4():
                return self._nvfp4(codes, scales, *others)
            case specs.CompressedInt4():
                return self._compressed_int4(codes, scales, *others)
            case specs.Gptq():
                return self._gptq(codes, scales, *others, offset=self.format.zero_offset)
            case _:
                return self._awq(codes, scales, *others)

    @property
    def _groups(self) -> range:
        if (group := self.format.group) is None:
            return range(1)
        return range(self.columns.start // group, ceil_div(self.columns.stop, group))

    def _nvfp4(self, codes: str, scales: str, factors: str) -> Unpacked:
        factor = read_scales(self.stored, factors, ()).reshape(())
        if isinstance(self.format, specs.CompressedNvfp4):
            if not factor:
                raise StartupError(f"{factors} is zero, though it divides the weights")
            factor = 1 / factor
        values = self._packed(codes, self.rows, self.columns, 2)
        return Unpacked(values, self._bytes(scales, 127), factor=float(factor))

    def _compressed_int4(self, codes: str, scales: str, zeros: str | None = None) -> Unpacked:
        return Unpacked(
            self._packed(codes, self.rows, self.columns, 8),
            self._floats(scales, self.rows, self._groups),
            self._packed_down(zeros, self.rows, self._groups).T if zeros else None,
        )

    def _gptq(self, codes: str, scales: str, zeros: str, *, offset: int) -> Unpacked:
        order = self.name.removesuffix("weight") + "g_idx"
        if order in self.stored and self.format.group:
            expected = torch.arange(self.columns.start, self.columns.stop) // self.format.group
            if not torch.equal(self.stored[order].read([self.columns]).long(), expected):
                raise StartupError(f"{order} reorders the inputs, and desc_act is not supported")
        points = self._packed(zeros, self._groups, self.rows, 8).T
        # Any one value passes: a symmetric zero is 8, whether or not it was stored less 1.
        if not self.format.has_zeros and points.min() != points.max():
            raise StartupError(
                f'{zeros} holds differing zero points, but quantization_config lacks "sym": false'
            )
        return Unpacked(
            self._packed_down(codes, self.columns, self.rows),
            self._floats(scales, self._groups, self.rows).T,
            (points + offset) & 15,
        )

    def _awq(self, codes: str, scales: str, zeros: str) -> Unpacked:
        return Unpacked(
            self._packed(codes, self.columns, self.rows, 8, AWQ_PLACES).T,
            self._floats(scales, self._groups, self.rows).T,
            self._packed(zeros, self._groups, self.rows, 8, AWQ_PLACES).T,
        )

    def _read(self, name: str, *spans: range) -> Tensor:
        return self.stored[name].read(spans).to(self.device)

    def _floats(self, name: str, *spans: range) -> Tensor:
        """An INT4 scale may be negative, as AutoRound's are."""
        return read_scales(self.stored, name, spans, signed=True).to(self.device)

    def _bytes(self, name: str, nan: int) -> Tensor:
        """Scales of one byte each. The bytes from `nan` up are NaN or negative."""
        scales = self.stored[name].read((*self.expert, self.rows, self._groups)).view(torch.uint8)
        if scales.max() >= nan:
            raise StartupError(f"{name} holds a NaN or a negative number")
        return scales.to(self.device).flatten(0, -2)

    def _packed(
        self, name: str, lines: range, own: range, per_word: int, places: Sequence[int] = ()
    ) -> Tensor:
        """[lines, own] codes, from a tensor that packs its second dimension."""
        codes = _nibbles(self._read(name, lines, _words(own, per_word)))
        if places:
            codes = codes.unflatten(1, (-1, per_word))[..., places].flatten(1)
        return codes.narrow(1, own.start % per_word, len(own))

    def _packed_down(self, name: str, own: range, lines: range) -> Tensor:
        """The same, from an int32 tensor that packs its first dimension."""
        return _nibbles(self._read(name, _words(own, 8), lines).T).narrow(
            1, own.start % 8, len(own)
        )


def _words(own: range, per_word: int) -> range:
    return range(own.start // per_word, ceil_div(own.stop, per_word))


def _nibbles(words: Tensor) -> Tensor:
    """The last dimension's codes, with each word's lowest four bits first."""
    pairs = words.flatten().contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=1).view(*words.shape[:-1], -1)
