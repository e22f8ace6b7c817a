"""FP8: e4m3 values, with a float32 scale for each square block or for each row."""

import math
from collections.abc import Sequence
from typing import ClassVar

from distributed.topology import ceil_div
from model_executor.specs.parameters import FLOAT_TYPES, TensorSpec, WeightFormat

FP8_BLOCK = 128


class Fp8(WeightFormat, frozen=True):
    name: ClassVar[str] = "fp8"
    needs_fp8_units: ClassVar[bool] = True

    def input_bytes(self, inputs: int, item_size: int) -> int:
        return ceil_div(inputs, FP8_BLOCK) * (FP8_BLOCK + 4)


class BlockFp8(Fp8, frozen=True):
    stored: bool = False  # If not, the checkpoint is unquantised, and is converted as it loads.
    # What follows the weight's name in that of its scales, which are factors under either name.
    scales_suffix: str = "_scale_inv"

    output_alignment: ClassVar[int] = FP8_BLOCK

    @property
    def split_alignment(self) -> int:
        return FP8_BLOCK

    @property
    def split_unit(self) -> str:
        return f"an FP8 block of {FP8_BLOCK}"

    def tensors(self, name: str, shape: tuple[int, ...]) -> list[TensorSpec]:
        if not self.stored:
            return [TensorSpec(name, shape, FLOAT_TYPES, "config.json has no quantization_config")]
        return [_values(name, shape), _scales(name + self.scales_suffix, scales_shape(shape))]

    def nbytes(self, shape: Sequence[int], item_size: int) -> int:
        return math.prod(shape) + 4 * math.prod(scales_shape(shape))


class RowFp8(Fp8, frozen=True):
    per_tensor: bool  # If set, the checkpoint has one scale, which is repeated for each row.

    # Activations get their scales as they are computed.
    unread: ClassVar[tuple[str, ...]] = ("input_scale",)

    def tensors(self, name: str, shape: tuple[int, ...]) -> list[TensorSpec]:
        usual, other = ((), (1,)) if self.per_tensor else ((shape[0], 1), shape[:1])
        return [_values(name, shape), _scales(name + "_scale", usual)._replace(other_shape=other)]

    def nbytes(self, shape: Sequence[int], item_size: int) -> int:
        return math.prod(shape[:-1]) * (shape[-1] + 4)


def scales_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return *shape[:-2], *(ceil_div(size, FP8_BLOCK) for size in shape[-2:])


def _values(name: str, shape: tuple[int, ...]) -> TensorSpec:
    rule = (
        "quantization_config implies F8_E4M3; its modules_to_not_convert must list what is "
        "unquantised, and a layer's experts all or none"
    )
    return TensorSpec(name, shape, ("F8_E4M3",), rule)


def _scales(name: str, shape: tuple[int, ...]) -> TensorSpec:
    return TensorSpec(name, shape, (*FLOAT_TYPES, "F8_E8M0"), "a scale must be a float")
