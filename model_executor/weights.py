"""A rank's parameters: layers say which slice of which tensor goes where, then it is all filled."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from distributed.errors import StartupError
from model_executor.models.spec import Naming
from model_executor.stored_tensors import StoredTensor, open_checkpoint

Kind = Literal["matrix", "embedding", "norm", "bias"]
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
# Old checkpoints store rotary tables, which follow from the config.
HARMLESS_SUFFIXES = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")


class _Part(NamedTuple):
    target: Tensor
    spans: tuple[range, ...]
    kind: Kind


class Weights:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self.nbytes = 0
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._parts: defaultdict[str, list[_Part]] = defaultdict(list)
        self._other_shapes: dict[str, tuple[int, ...]] = {}
        self._optional: set[str] = set()

    def allocate(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        self.nbytes += tensor.nbytes
        return tensor

    def bind(
        self,
        name: str,
        shape: tuple[int, ...],
        target: Tensor,
        *spans: range,
        kind: Kind = "matrix",
    ) -> None:
        """`target` is to hold `spans` of the leading dimensions of the checkpoint's `name`."""
        self.expect(name, shape)
        self._parts[name].append(_Part(target, spans, kind))

    def whole(self, name: str, *shape: int, kind: Kind, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor that every rank holds in full."""
        target = self.allocate(*shape, dtype=dtype)
        self.bind(name, shape, target, kind=kind)
        return target

    def expect(self, name: str, shape: tuple[int, ...]) -> None:
        """`name` must be in the checkpoint, though perhaps only other ranks read it."""
        self._shapes[name] = shape

    def allow_shape(self, name: str, shape: tuple[int, ...]) -> None:
        self._other_shapes[name] = shape

    def allow(self, name: str) -> None:
        self._optional.add(name)

    def load(self, folder: Path, naming: Naming) -> Iterator[int]:
        """Check the whole checkpoint, then read this rank's slices, yielding the bytes done."""
        with open_checkpoint(folder, naming) as stored:
            self._check(folder, stored)
            done = 0
            for name, source in stored.items():
                for target, spans, _ in self._parts.get(name, ()):
                    if target.numel():
                        target.copy_(source.read(spans))
                    done += target.nbytes
                    yield done

    def randomize(self) -> Iterator[int]:
        """Fill with seeded values of realistic size, yielding the bytes done."""
        generator = torch.Generator(self.device)
        done = 0
        for name, parts in self._parts.items():
            for target, spans, kind in parts:
                if kind in ("norm", "bias"):
                    target.fill_(1 if kind == "norm" else 0)
                else:
                    # Ranks that hold the same slice draw the same values.
                    generator.manual_seed(zlib.crc32(f"{name}{spans}".encode()))
                    target.normal_(std=1 if kind == "embedding" else 0.02, generator=generator)
                done += target.nbytes
                yield done

    def _check(self, folder: Path, stored: dict[str, StoredTensor]) -> None:
        for name, tensor in stored.items():
            if name in self._shapes and (dtype := tensor.source.get_dtype()) not in FLOAT_TYPES:
                raise StartupError(f"{name} is stored as {dtype}; quantisation is not supported")
        missing = [name for name in self._shapes if name not in stored]
        unread = [
            name
            for name in stored.keys() - self._shapes.keys() - self._optional
            if not name.endswith(HARMLESS_SUFFIXES)
        ]
        for names, problem in ((missing, "lacks"), (unread, "has tensors that nothing reads:")):
            if names:
                more = f" and {len(names) - 3} more" if len(names) > 3 else ""
                listed = ", ".join(map(repr, sorted(names)[:3]))
                raise StartupError(f"the checkpoint in {folder} {problem} {listed}{more}")
        for name, shape in self._shapes.items():
            if (found := stored[name].shape) not in (shape, self._other_shapes.get(name)):
                raise StartupError(f"{name} has shape {found}, but config.json implies {shape}")
