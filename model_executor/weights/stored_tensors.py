"""A checkpoint's tensors, under the names that the layers use. Nothing is read until sliced."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from distributed.errors import StartupError
from model_executor.specs.model import Naming
from model_executor.weights.checkpoint import weight_files

_STACKED_EXPERTS = re.compile(r"(.+\.experts)\.(gate_up|down)_proj")


@dataclass(frozen=True)
class _Transposed:
    """A lazy slice, with its last two dimensions swapped."""

    source: Any

    def get_dtype(self) -> Any:
        return self.source.get_dtype()

    def get_shape(self) -> list[int]:
        return _swap_last(self.source.get_shape())

    def __getitem__(self, index: Any) -> Any:
        return self.source[*_swap_last(index)].mT


def _swap_last(items: Sequence[Any]) -> list[Any]:
    return [*items[:-2], items[-1], items[-2]]


class StoredTensor(NamedTuple):
    source: Any  # A lazy safetensors slice.
    rows: range | None = None  # The source's rows that make up this tensor, if not all of them.
    expert: int | None = None  # This tensor's place in a source that stacks the experts.
    axis: int = -2  # Of `rows`.

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.source.get_shape()[0 if self.expert is None else 1 :]
        if self.rows is not None:
            shape[self.axis] = len(self.rows)
        return tuple(shape)

    def read(self, spans: Sequence[range]) -> Tensor:
        """Read `spans` of the leading dimensions, and all of the other dimensions."""
        wanted = [*spans, *map(range, self.shape[len(spans) :])]
        if self.rows is not None:
            wanted[self.axis] = self.rows[wanted[self.axis].start : wanted[self.axis].stop]
        leading = () if self.expert is None else (self.expert,)
        block: Tensor = self.source[*leading, *(slice(span[0], span[-1] + 1) for span in wanted)]
        return block[tuple(slice(None, None, span.step) for span in wanted)]


def read_scales(
    stored: Mapping[str, StoredTensor], name: str, spans: Sequence[range], signed: bool = False
) -> Tensor:
    scales = stored[name].read(spans).float()
    if not (scales.isfinite() & (signed | (scales >= 0))).all():
        others = " or an infinity" if signed else ", an infinity or a negative number"
        raise StartupError(f"{name} holds a NaN{others}")
    return scales


@contextmanager
def open_checkpoint(folder: Path, naming: Naming) -> Iterator[dict[str, StoredTensor]]:
    with ExitStack() as files:
        stored: dict[str, StoredTensor] = {}
        for path in weight_files(folder):
            try:
                file = files.enter_context(safe_open(path, framework="pt"))
            except (OSError, SafetensorError) as error:
                raise StartupError(f"{path} is missing or damaged: {error}") from error
            for name in file.offset_keys():
                stored |= translate(name, file.get_slice(name), naming)
        yield stored


def translate(name: str, source: Any, naming: Naming) -> dict[str, StoredTensor]:
    if not name.startswith(naming.only_prefix):
        return {}
    for pattern, replacement in naming.renames:
        name = re.sub(pattern, replacement, name)
    if name.startswith(naming.unused_prefixes):
        return {}
    stacked = naming.unstacks_experts and _STACKED_EXPERTS.fullmatch(name)
    if stacked and len(source.get_shape()) == 3:
        return _unstack(stacked[1], stacked[2], source)
    if name.endswith(naming.transposed) and len(source.get_shape()) > 1:
        source = _Transposed(source)
    for fused in naming.fused:
        if name.endswith(f".{fused.suffix}") and len(shape := source.get_shape()) > 1:
            rows, module = range(shape[fused.axis]), name.removesuffix(fused.suffix)
            half = len(rows) // 2
            gate, up = (rows[0::2], rows[1::2]) if fused.interleaved else (rows[:half], rows[half:])
            return {
                f"{module}gate_proj.{fused.tensor}": StoredTensor(source, gate, axis=fused.axis),
                f"{module}up_proj.{fused.tensor}": StoredTensor(source, up, axis=fused.axis),
            }
    return {name: StoredTensor(source)}


def _unstack(module: str, matrix: str, source: Any) -> dict[str, StoredTensor]:
    count, rows, _ = source.get_shape()
    halves = {"gate": range(rows // 2), "up": range(rows // 2, rows)}
    parts = halves if matrix == "gate_up" else {matrix: range(rows)}
    return {
        f"{module}.{expert}.{name}_proj.weight": StoredTensor(source, own, expert)
        for expert in range(count)
        for name, own in parts.items()
    }
