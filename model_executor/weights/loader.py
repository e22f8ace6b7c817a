"""Allocates a rank's parameters as their specs declare them, and fills them from a checkpoint."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from model_executor.kernels.interface import Kernels
from model_executor.specs.parameters import Parameter, ParameterKind, Unquantized, WeightFormat
from model_executor.updates.regions import Region
from model_executor.weights.completeness import ExpectedTensors
from model_executor.weights.formats.base import Weight
from model_executor.weights.formats.four_bit import FourBitWeight
from model_executor.weights.formats.four_bit_spec import AnyFourBit
from model_executor.weights.formats.fp8 import Fp8Weight, RowFp8Weight
from model_executor.weights.formats.fp8_spec import BlockFp8, RowFp8
from model_executor.weights.formats.registry import Widened
from model_executor.weights.formats.unquantized import UnquantizedWeight
from model_executor.weights.formats.widened import WidenedWeight
from model_executor.weights.stored_tensors import StoredTensor

IMPLEMENTATIONS: dict[type[WeightFormat], type[Weight]] = {
    Unquantized: UnquantizedWeight,
    BlockFp8: Fp8Weight,
    RowFp8: RowFp8Weight,
    Widened: WidenedWeight,
    **dict.fromkeys(get_args(AnyFourBit), FourBitWeight),
}
DUMMY_MATRIX_STD = 0.02


class _Binding(NamedTuple):
    """`target` holds `spans` of the leading dimensions of the checkpoint's tensor or matrix."""

    name: str
    target: Weight
    spans: tuple[range, ...]
    kind: ParameterKind


class Weights:
    """All of one model's parameters on one rank."""

    def __init__(self, dtype: torch.dtype, device: torch.device, kernels: Kernels) -> None:
        self.dtype = dtype
        self.device = device
        self.nbytes = 0
        self.expected = ExpectedTensors()
        self.kernels = kernels
        # Where the matrices are allocated, and where the model's slot states are.
        self.region = self.state_region = Region()
        self._bindings: defaultdict[str, list[_Binding]] = defaultdict(list)

    @property
    def names(self) -> set[str]:
        """The checkpoint's tensors that this rank holds some of. A matrix has its values' name."""
        return set(self._bindings)

    def declare(self, prefix: str, parameters: Iterable[Parameter]) -> "ParameterSet":
        """The checkpoint must have all of `parameters`, with `prefix` before their names."""
        by_name = {parameter.name: parameter for parameter in parameters}
        for parameter in by_name.values():
            self.expected.add(prefix, parameter)
        return ParameterSet(self, prefix, by_name)

    def allocate(self, like: Parameter, shape: Sequence[int]) -> Weight:
        """An unfilled weight in the format and dtype of `like`."""
        dtype = torch.float32 if like.float32 else self.dtype
        if like.kind == "integers":
            dtype = torch.int64
        implementation = IMPLEMENTATIONS[type(like.format)]
        with (self.region if like.is_matrix else Region()).placing():
            weight = implementation.allocate(like.format, shape, dtype, self.device, self.kernels)
        self.nbytes += weight.nbytes
        return weight

    def bind(self, name: str, target: Weight, spans: tuple[range, ...], like: Parameter) -> None:
        if target.nbytes:
            values, *_ = like.format.tensor_names(name)
            self._bindings[values].append(_Binding(name, target, spans, like.kind))

    def load_checkpoint(self, folder: Path, stored: Mapping[str, StoredTensor]) -> Iterator[int]:
        """Check that the checkpoint is whole, then `load` it."""
        self.expected.check(folder, stored)
        return self.load(stored)

    def load(self, stored: Mapping[str, StoredTensor]) -> Iterator[int]:
        """Read this rank's slices of the tensors in `stored`, yielding the bytes done."""
        done = 0
        for values in stored:
            for name, target, spans, kind in self._bindings.get(values, ()):
                target.load(stored, name, spans)
                if kind == "centered_norm":
                    target.operand.add_(1)
                done += target.nbytes
                yield done

    def randomize(self) -> Iterator[int]:
        """Fill with seeded values of realistic size, yielding the bytes done."""
        generator = torch.Generator(self.device)
        done = 0
        for bindings in self._bindings.values():
            for name, target, spans, kind in bindings:
                # Ranks that hold the same slice draw the same values.
                generator.manual_seed(zlib.crc32(f"{name}{spans}".encode()))
                if kind in ("norm", "centered_norm", "bias", "integers"):
                    target.operand.fill_(1 if kind in ("norm", "centered_norm") else 0)
                else:
                    target.randomize(1 if kind == "embedding" else DUMMY_MATRIX_STD, generator)
                done += target.nbytes
                yield done


class ParameterSet:
    """Declared parameters, which a layer takes by name and in the layout that it computes with."""

    def __init__(self, weights: Weights, prefix: str, parameters: Mapping[str, Parameter]) -> None:
        self._weights = weights
        self._prefix = prefix
        self._parameters = parameters

    @property
    def dtype(self) -> torch.dtype:
        """The model's."""
        return self._weights.dtype

    def __contains__(self, name: str) -> bool:
        return name in self._parameters

    def __getitem__(self, name: str) -> Parameter:
        return self._parameters[name]

    def tensor(self, *names: str) -> Tensor:
        """Unquantised parameters, joined along their first dimension."""
        tensor = self.matrix(*names).operand
        assert isinstance(tensor, Tensor)
        return tensor

    def matrix(self, *names: str) -> Weight:
        """Parameters of one format, joined along their first dimension."""
        parameters = [self[name] for name in names]
        rows = sum(parameter.allocated_shape[0] for parameter in parameters)
        weight = self._weights.allocate(parameters[0], (rows, *parameters[0].own_shape[1:]))
        start = 0
        for parameter in parameters:
            self._bind_rows(parameter, weight, start)
            start += parameter.allocated_shape[0]
        return weight

    def experts(self, *names: str) -> Weight:
        """[experts, outputs, inputs], or with several names [experts, names, outputs, inputs]."""
        first = self[names[0]]
        count, *matrix = first.allocated_shape
        if len(names) == 1:
            weight = self._weights.allocate(first, (count, *matrix))
            self._bind_experts(first, weight)
            return weight
        weight = self._weights.allocate(first, (count, len(names), *matrix))
        for index, name in enumerate(names):
            self._bind_experts(self[name], weight.select((slice(None), index)))
        return weight

    def _bind_rows(self, parameter: Parameter, weight: Weight, start: int) -> None:
        parts: list[tuple[int, tuple[range, ...]]]
        parts = [(len(span), (span,)) for span in parameter.row_spans]
        for rows, spans in parts or [(parameter.own_shape[0], parameter.own)]:
            target = weight.rows(slice(start, start + rows))
            self._weights.bind(self._prefix + parameter.name, target, spans, parameter)
            start += rows

    def _bind_experts(self, parameter: Parameter, target: Weight) -> None:
        assert parameter.experts is not None
        name, own = self._prefix + parameter.name, parameter.experts.own
        if "{}" not in name:
            self._weights.bind(name, target, (own, *parameter.own), parameter)
            return
        for index, expert in enumerate(own):
            one = target.select(index)
            self._weights.bind(name.format(expert), one, parameter.own, parameter)
