"""Every format's spec. `weights/loader.py` lists their implementations."""

from collections.abc import Sequence

from model_executor.specs.parameters import TensorSpec, Unquantized, WeightFormat
from model_executor.weights.formats.four_bit_spec import AnyFourBit
from model_executor.weights.formats.fp8_spec import BlockFp8, RowFp8


class Widened(WeightFormat, frozen=True):
    """For a matrix that these formats' kernels cannot take: a tiny one, or one used by head.

    An LM head in FP8 is widened too, so that its inputs are not rounded.
    """

    stored_as: AnyFourBit | RowFp8

    def tensors(self, name: str, shape: tuple[int, ...]) -> list[TensorSpec]:
        return self.stored_as.tensors(name, shape)

    def unread_tensors(self, name: str) -> list[str]:
        return self.stored_as.unread_tensors(name)

    def nbytes(self, shape: Sequence[int], item_size: int) -> int:
        return Unquantized().nbytes(shape, item_size)


Format = Unquantized | BlockFp8 | RowFp8 | AnyFourBit | Widened
