"""4-bit matrices: the ways that checkpoints store them, and their one size on the device.

`kernels/four_bit_matrix.py` describes the device's layout.
"""

import math
from collections.abc import Sequence
from typing import ClassVar, Literal

from distributed.topology import ceil_div, round_up
from model_executor.specs.parameters import FLOAT_TYPES, TensorSpec, WeightFormat

# "int4" is a code less its zero, with a float scale. The other two have E2M1 codes: "mxfp4" with a
# power of two as its scale, and "nvfp4" with an E4M3 scale.
Encoding = Literal["int4", "mxfp4", "nvfp4"]
CHUNK = 64  # A row's codes are packed this many at a time, so its inputs are padded to a multiple.
ROW_MULTIPLE = 8  # The kernels copy the scales of this many rows together.
GROUP_SIZES = (16, 32, 64, 128)


class FourBit(WeightFormat, frozen=True, kw_only=True):
    """A subclass is one way of storing it, which `four_bit_readers.py` unpacks."""

    group: int | None  # The inputs that share a scale. None stands for a whole row.
    has_zeros: bool = False  # If not, an INT4 code's zero is 8.

    encoding: ClassVar[Encoding] = "int4"
    output_alignment: ClassVar[int] = ROW_MULTIPLE

    def __post_init__(self) -> None:
        if self.group not in (None, *GROUP_SIZES):
            raise ValueError(f"its group_size is {self.group}, not one of {GROUP_SIZES} or a row")

    @property
    def held_group(self) -> int:
        """On the device, a whole row's scale is repeated for groups of the largest size."""
        return self.group or GROUP_SIZES[-1]

    @property
    def split_alignment(self) -> int:
        return self.group or ROW_MULTIPLE

    @property
    def split_unit(self) -> str:
        return f"a 4-bit group of {self.split_alignment}"

    def groups(self, inputs: int) -> int:
        return ceil_div(inputs, self.group or inputs)

    def nbytes(self, shape: Sequence[int], item_size: int) -> int:
        *leading, outputs, inputs = shape
        is_integer, groups = self.encoding == "int4", ceil_div(inputs, self.held_group)
        scales = groups * (item_size + self.has_zeros) if is_integer else groups + 4
        row = round_up(inputs, CHUNK) // 2 + scales
        return math.prod(leading) * round_up(outputs, ROW_MULTIPLE) * row

    def _tensor(self, name: str, shape: tuple[int, ...], *dtypes: str) -> TensorSpec:
        return TensorSpec(name, shape, dtypes, f"{self.name} implies {' or '.join(dtypes)}")


class Mxfp4(FourBit, frozen=True, kw_only=True):
    """As gpt-oss stacks its experts."""

    group: int = 32

    name: ClassVar[str] = "mxfp4"
    encoding: ClassVar[Encoding] = "mxfp4"

    def tensors(self, name: str, shape: tuple[int, ...]) -> list[TensorSpec]:
        module, by_group = name.removesuffix("weight"), (*shape[:-1], self.groups(shape[-1]))
        return [
            self._tensor(module + "blocks", (*by_group, self.group // 2), "U8"),
            self._tensor(module + "scales", by_group, "U8"),
        ]


class FlatMxfp4(FourBit, frozen=True, kw_only=True):
    """As DeepSeek stores its experts beside block FP8, with the same name for their scales."""

    group: int = 32

    name: ClassVar[str] = "mxfp4"
    encoding: ClassVar[Encoding] = "mxfp4"

    def tensors(self, name: str, shape: tuple[int, ...]) -> list[TensorSpec]:
        outputs, inputs = shape
        return [
            self._tensor(name, (outputs, inputs // 2), "I8", "U8"),
            self._tensor(name + "_scale_inv", (outputs, self.groups(inputs)), "F8_E8M0", "U8"),
        ]


class Nvfp4(FourBit, frozen=True, kw_only=True):
    """As ModelOpt stores it. The matrix's own factor multiplies."""

    group: int = 16

    name: ClassVar[str] = "modelopt_fp4"
    encoding: ClassVar[Encoding] = "nvfp4"
    suffixes: ClassVar[tuple[str, str]] = ("", "_scale_2")  # Of the codes and of the factor.
    unread: ClassVar[tuple[str, ...]] = ("input_scale",)

    def tensors(self, name: str, shape: tuple[int, ...]) -> list[TensorSpec]:
        (outputs, inputs), (codes, factor) = shape, self.suffixes
        return [
            self._tensor(name + codes, (outputs, inputs // 2), "U8"),
            self._tensor(name + "_scale", (outputs, self.groups(inputs)), "F8_E4M3"),
            self._tensor(name + factor, (), *FLOAT_TYPES)._replace(other_shape=(1,)),
        ]


class CompressedNvfp4(Nvfp4, frozen=True):
    """As compressed-tensors stores it. The matrix's own factor divides."""

    name: ClassVar[str] = "compressed-tensors"
    suffixes: ClassVar[tuple[str, str]] = ("_packed", "_global_scale")
    unread: ClassVar[tuple[str, ...]] = ("input_global_scale",)


class CompressedInt4(FourBit, frozen=True):
    name: ClassVar[str] = "compressed-tensors"
    unread: ClassVar[tuple[str, ...]] = ("weight_shape",)

    def tensors(self, name: str, shape: tuple[int, ...]) -> list[TensorSpec]:
        (outputs, inputs), groups = shape, self.groups(shape[1])
        return [
            self._tensor(name + "_packed", (outputs, ceil_div(inputs, 8)), "I32"),
            self._tensor(name + "_scale", (outputs, groups), *FLOAT_TYPES),
            self._tensor(name + "_zero_point", (ceil_div(outputs, 8), groups), "I32"),
        ][: 2 + self.has_zeros]


class Awq(FourBit, frozen=True):
    name: ClassVar[str] = "awq"

    def codes_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        return inputs, outputs // 8

    def tensors(self, name: str, shape: tuple[int, ...]) -> list[TensorSpec]:
        module, (outputs, inputs) = name.removesuffix("weight"), shape
        return [
            self._tensor(module + "qweight", self.codes_shape(outputs, inputs), "I32"),
            self._tensor(module + "scales", (self.groups(inputs), outputs), *FLOAT_TYPES),
            self._tensor(module + "qzeros", (self.groups(inputs), outputs // 8), "I32"),
        ]


class Gptq(Awq, frozen=True):
    """It has AWQ's tensors, packed in another order."""

    zero_offset: int = 1  # The first version of the format stores each zero less 1.

    name: ClassVar[str] = "gptq"
    # AutoGPTQ gives every linear layer a bias, of zeros if the model has none.
    unread: ClassVar[tuple[str, ...]] = ("g_idx", "bias")

    def codes_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        return inputs // 8, outputs


AnyFourBit = Mxfp4 | FlatMxfp4 | Nvfp4 | CompressedNvfp4 | CompressedInt4 | Awq | Gptq
