"""Tensors that come in a message or from a trainer, made to read like those of a checkpoint."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from model_executor.updates.commands import DTYPES, Announced


@dataclass
class Sent:
    """It has the methods of a safetensors slice. It can be checked before its values arrive."""

    announced: Announced
    values: Tensor | None = None

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.announced.dtype)
        return dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.announced.shape) * self.dtype.itemsize

    def get_dtype(self) -> str:
        return DTYPES.get(self.announced.dtype, self.announced.dtype)

    def get_shape(self) -> list[int]:
        return list(self.announced.shape)

    def __getitem__(self, index: Any) -> Tensor:
        assert self.values is not None
        return self.values[index]

    def fill(self, data: Tensor) -> "Sent":
        """A copy whose values are the bytes `data`."""
        if data.storage_offset() % self.dtype.itemsize:
            data = data.clone()
        return Sent(self.announced, data.view(self.dtype).view(self.announced.shape))


def read_file(file: bytes) -> list[Sent]:
    try:
        tensors = safetensors.torch.load(file)
    except (safetensors.SafetensorError, KeyError) as error:
        raise ValueError(f"the tensors are not a whole safetensors file: {error}") from error
    return [
        Sent(Announced(name, str(values.dtype).removeprefix("torch."), [*values.shape]), values)
        for name, values in tensors.items()
    ]


def arrivals(
    tensors: Sequence[Sent], is_flattened: bool, receive: Callable[[int], Tensor]
) -> Iterator[Sent]:
    """Receive each of `tensors`. Only one broadcast is held at a time."""
    sizes = [tensor.nbytes for tensor in tensors]
    parts = receive(sum(sizes)).split(sizes) if is_flattened else map(receive, sizes)
    return (tensor.fill(part) for tensor, part in zip(tensors, parts, strict=True))
