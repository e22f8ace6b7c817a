"""A checkpoint's tensor as a layer declares it, and the format that it is held in."""

import math
from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple

import msgspec

FLOAT_TYPES = ("F64", "F32", "F16", "BF16")  # As safetensors names them.

# Only a "linear" matrix may be quantised. The kind also decides a parameter's dummy values.
# An "integers" parameter is held as int64. A "centered_norm" multiplies by 1 plus its stored
# weight, and is held as that sum.
ParameterKind = Literal[
    "linear", "matrix", "embedding", "norm", "centered_norm", "bias", "integers"
]


class TensorSpec(NamedTuple):
    """One tensor that a checkpoint must have."""

    name: str
    shape: tuple[int, ...]
    dtypes: tuple[str, ...]
    dtype_rule: str  # What the error says if it is stored in another type.
    other_shape: tuple[int, ...] | None = None  # Another shape that checkpoints store it in.


class WeightFormat(msgspec.Struct, frozen=True, tag=True):
    """How a matrix is stored and held. The `Weight` of the same format computes with it."""

    name: ClassVar[str | None] = None  # As `--quantization` spells it.
    output_alignment: ClassVar[int] = 1  # Outputs are cut and joined only at multiples of this.
    unread: ClassVar[tuple[str, ...]] = ()  # Other tensors that a matrix's module may have.
    needs_fp8_units: ClassVar[bool] = False

    @property
    def split_alignment(self) -> int:
        """Ranks may cut the inputs only at multiples of this, a multiple of `output_alignment`."""
        return 1

    @property
    def split_unit(self) -> str:
        """What errors call the part of a matrix that cannot be cut."""
        return ""

    def tensors(self, name: str, shape: tuple[int, ...]) -> list[TensorSpec]:
        """The checkpoint's tensors for the matrix `name`: its values, and any scales."""
        raise NotImplementedError

    def tensor_names(self, name: str) -> list[str]:
        return [one.name for one in self.tensors(name, (1, 1))]

    def unread_tensors(self, name: str) -> list[str]:
        return [name.removesuffix("weight") + suffix for suffix in self.unread]

    def nbytes(self, shape: Sequence[int], item_size: int) -> int:
        """The device memory for `shape`, in a model whose dtype takes `item_size` bytes."""
        raise NotImplementedError

    def input_bytes(self, inputs: int, item_size: int) -> int:
        """The bytes of one row of inputs, in the form that this format's GEMM reads."""
        return inputs * item_size


class Unquantized(WeightFormat, frozen=True):
    """Any float type in the checkpoint, and the model's dtype on the device."""

    def tensors(self, name: str, shape: tuple[int, ...]) -> list[TensorSpec]:
        rule = (
            "config.json has no quantization_config that covers it; only attention and MLP "
            "matrices outside modules_to_not_convert can be quantised"
        )
        return [TensorSpec(name, shape, FLOAT_TYPES, rule)]

    def nbytes(self, shape: Sequence[int], item_size: int) -> int:
        return math.prod(shape) * item_size


class ExpertSpan(NamedTuple):
    total: int
    own: range  # The experts that this rank holds.


class Parameter(NamedTuple):
    """A tensor of the checkpoint, and the slice of it that one rank holds."""

    name: str  # Within its layer.
    shape: tuple[int, ...]
    own: tuple[range, ...] = ()  # This rank's span of the leading dimensions. The rest are whole.
    kind: ParameterKind = "matrix"
    format: WeightFormat = Unquantized()
    float32: bool = False  # Held in float32, whatever the model's dtype.
    padded_rows: int | None = None  # The rows to allocate, if more than the rank's own.
    other_shape: tuple[int, ...] | None = None  # Another shape that checkpoints store it in.
    # If set, each expert has one of `shape`. They are stored apart if the name has "{}" for the
    # expert's number, and otherwise stacked in one tensor.
    experts: ExpertSpan | None = None
    # In place of `own`, for a tensor that joins several: the rows to hold, in the order wanted.
    row_spans: tuple[range, ...] = ()

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def is_matrix(self) -> bool:
        """The rest are small, and some are constants or buffers that no trainer sends again."""
        return len(self.shape) > 1 and self.kind != "integers"

    @property
    def own_shape(self) -> tuple[int, ...]:
        """The shape of this rank's slice, for one expert if it has `experts`."""
        if self.row_spans:
            return sum(map(len, self.row_spans)), *self.shape[1:]
        return *map(len, self.own), *self.shape[len(self.own) :]

    @property
    def allocated_shape(self) -> tuple[int, ...]:
        rows, *rest = self.own_shape
        experts = (len(self.experts.own),) if self.experts else ()
        return *experts, self.padded_rows or rows, *rest

    def nbytes(self, item_size: int) -> int:
        own_size = 8 if self.kind == "integers" else 4 if self.float32 else item_size
        return self.format.nbytes(self.allocated_shape, own_size)

    def tensors(self, name: str, shape: tuple[int, ...]) -> list[TensorSpec]:
        """What a checkpoint must hold for it, given its full name and stored shape."""
        if self.kind == "integers":
            return [TensorSpec(name, shape, ("I64", "I32"), "it must hold integers")]
        return self.format.tensors(name, shape)


def norm(name: str, size: int, centered: bool = False) -> Parameter:
    """A centered norm is held in float32, since adding 1 would round away most of its weight."""
    return Parameter(name, (size,), kind="centered_norm" if centered else "norm", float32=centered)
