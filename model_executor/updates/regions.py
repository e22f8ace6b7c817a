"""Memory that can be given back while its tensors keep their addresses, which graphs hold."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from model_executor.updates.virtual_memory import GpuRange

MAP_NORESERVE = 0x4000  # Linux's. `mmap` has it only from Python 3.13.


class Region:
    """Ordinary memory, for a server without `--enable-memory-saver`."""

    is_releasable = False
    is_released = False

    def placing(self) -> AbstractContextManager[Any]:
        """Within it, `torch.empty` and `torch.zeros` make the device's tensors in this region."""
        return nullcontext()

    def release(self) -> None:
        raise NotImplementedError

    def resume(self) -> None:
        raise NotImplementedError


class _HostRange:
    """The CPU's counterpart of `GpuRange`. Pages that were given back read as zeros."""

    def __init__(self) -> None:
        self._mappings: list[mmap.mmap] = []

    def take(self, size: int) -> Tensor:
        self._mappings.append(mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE))
        return torch.frombuffer(self._mappings[-1], dtype=torch.uint8)

    def unmap(self) -> None:
        for mapping in self._mappings:
            mapping.madvise(mmap.MADV_DONTNEED)

    def remap(self) -> None:
        """The operating system maps each page again when it is touched."""


class ReleasableRegion(Region):
    is_releasable = True

    def __init__(self, device: torch.device, keeps_contents: bool) -> None:
        """With `keeps_contents`, they wait in host memory. Otherwise it resumes as zeros."""
        self._device = device
        self._range = GpuRange(device) if device.type == "cuda" else _HostRange()
        self._keeps_contents = keeps_contents
        self._kept: list[Tensor] = []
        self._copies: list[Tensor] = []

    @contextmanager
    def placing(self) -> Iterator[None]:
        with _Placing(self._device, self._take):
            yield

    def release(self) -> None:
        if not self.is_released:
            self._copies = [tensor.to("cpu", copy=True) for tensor in self._kept]
            self._range.unmap()
            self.is_released = True

    def resume(self) -> None:
        if self.is_released:
            self._range.remap()
            for tensor, copy in zip(self._kept, self._copies, strict=True):
                tensor.copy_(copy)
            self._copies, self.is_released = [], False

    def _take(self, size: int) -> Tensor:
        tensor = self._range.take(size)
        if self._keeps_contents:
            self._kept.append(tensor)
        return tensor


class _Placing(TorchFunctionMode):
    """Diverts allocations, so that no weight format or kind of cache has to know of regions."""

    def __init__(self, device: torch.device, take: Callable[[int], Tensor]) -> None:
        super().__init__()
        self._device = device
        self._take = take

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros) and kwargs.get("device") == self._device:
            like = torch.empty(*args, **kwargs | {"device": "meta"})
            if like.nbytes:
                return self._take(like.nbytes).view(like.dtype).view(like.shape)
        return func(*args, **kwargs)


class Regions(NamedTuple):
    weights: Region = Region()
    draft: Region = Region()  # No trainer sends a draft's weights again, so they are kept.
    cache: Region = Region()  # The KV pool and the slot states.

    @classmethod
    def releasable(cls, device: torch.device, keeps_weights: bool) -> "Regions":
        return cls(*(ReleasableRegion(device, keeps) for keeps in (keeps_weights, True, False)))
