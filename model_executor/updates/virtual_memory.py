"""GPU addresses whose memory can be unmapped and mapped again, through the CUDA driver."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_ulonglong
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from distributed.topology import round_up

ALIGNMENT = 512  # As in torch's allocator.
# From cuda.h.
ALLOCATION_TYPE_PINNED = 1
LOCATION_TYPE_DEVICE = 1
ACCESS_READ_WRITE = 3
GRANULARITY_MINIMUM = 0
NO_FLAGS = c_ulonglong(0)


class _Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class _AllocationProperties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location", _Location),
        ("win32_metadata", ctypes.c_void_p),
        ("flags", ctypes.c_ubyte * 8),
    )


class _Access(ctypes.Structure):
    _fields_ = (("location", _Location), ("flags", c_int))


class GpuRange:
    """Reserves addresses for a whole GPU's memory, and maps only as many as its tensors take."""

    def __init__(self, device: torch.device) -> None:
        torch.cuda.synchronize()  # Makes the context.
        self._device = device
        self._driver = ctypes.CDLL("libcuda.so.1")
        location = _Location(LOCATION_TYPE_DEVICE, device.index)
        self._properties = _AllocationProperties(ALLOCATION_TYPE_PINNED, 0, location)
        self._access = _Access(location, ACCESS_READ_WRITE)
        page, base = c_size_t(), c_ulonglong()
        self._call(
            "cuMemGetAllocationGranularity",
            byref(page),
            byref(self._properties),
            GRANULARITY_MINIMUM,
        )
        size = round_up(torch.cuda.get_device_properties(device).total_memory, page.value)
        anywhere = c_size_t(0), c_ulonglong(0)
        self._call("cuMemAddressReserve", byref(base), c_size_t(size), *anywhere, NO_FLAGS)
        self._page, self._base = page.value, base.value
        self._used = 0
        self._ends = [0]  # The offsets at which each mapping ends, and the next one starts.

    def take(self, size: int) -> Tensor:
        """`size` bytes of zeros, which are never freed."""
        start = round_up(self._used, ALIGNMENT)
        self._map_up_to(start + size)
        self._used = start + size
        return self._bytes(start, size).zero_()

    def unmap(self) -> None:
        torch.cuda.synchronize()
        while len(self._ends) > 1:
            end, start = self._ends.pop(), self._ends[-1]
            self._call("cuMemUnmap", c_ulonglong(self._base + start), c_size_t(end - start))

    def remap(self) -> None:
        """Every tensor is zeros afterwards."""
        if self._used:
            self._map_up_to(self._used)
            self._bytes(0, self._used).zero_()

    def _map_up_to(self, offset: int) -> None:
        start, end = self._ends[-1], round_up(offset, self._page)
        if end <= start:
            return
        address, size, handle = (
            c_ulonglong(self._base + start),
            c_size_t(end - start),
            c_ulonglong(),
        )
        self._call("cuMemCreate", byref(handle), size, byref(self._properties), NO_FLAGS)
        try:
            self._call("cuMemMap", address, size, c_size_t(0), handle, NO_FLAGS)
        finally:  # The mapping keeps the memory, which unmapping then frees.
            self._call("cuMemRelease", handle)
        self._ends.append(end)
        self._call("cuMemSetAccess", address, size, byref(self._access), c_size_t(1))

    def _bytes(self, start: int, size: int) -> Tensor:
        data = self._base + start, False
        layout = {"shape": (size,), "typestr": "|u1", "data": data, "version": 2}
        return torch.as_tensor(
            SimpleNamespace(__cuda_array_interface__=layout), device=self._device
        )

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._driver, name)(*arguments):
            cause = ctypes.c_char_p(b"unknown error")
            self._driver.cuGetErrorString(status, byref(cause))
            raise RuntimeError(f"{name} failed: {(cause.value or b'').decode()} ({status})")
