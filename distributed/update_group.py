"""A trainer's process group, which the ranks join to receive weights. The trainer is its rank 0."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

# By default torch ends the process when an NCCL peer is lost. With these it only ends the group.
NCCL_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",  # Closing a failed group would take a minute.
}
# gloo accepts a short broadcast in silence. That leaves these bytes at the end of the buffer.
UNWRITTEN = torch.tensor([*b"\x9d\x7f\xc3\xff\x5a\x7f\xe1\xff"], dtype=torch.uint8)


class UpdateGroup:
    """It lies outside torch's registry of groups, since the trainer is not in the ranks' world."""

    def __init__(
        self,
        address: tuple[str, int],
        name: str,
        rank: int,
        size: int,
        device: torch.device,
        seconds: float,
    ) -> None:
        """A CUDA `device` means NCCL, and the CPU gloo. No wait is longer than `seconds`."""
        self._device, self._timeout = device, timedelta(seconds=seconds)
        self._store = c10d.TCPStore(*address, size, False, self._timeout)
        store: c10d.Store = self._store
        # Trainers add the first prefix, and torch's `_new_process_group_helper` the other two.
        for prefix in (name, f"{name}/", f"{device.type}/"):
            store = c10d.PrefixStore(prefix, store)
        self._backend: Any
        if device.type == "cpu":
            self._backend = c10d.ProcessGroupGloo(store, rank, size, self._timeout)
            return
        options = c10d.ProcessGroupNCCL.Options()
        options._timeout = 2 * self._timeout  # So that the wait in `receive` ends first.
        with _environment(NCCL_SETTINGS):
            self._backend = c10d.ProcessGroupNCCL(store, rank, size, options)

    def receive(self, size: int) -> Tensor:
        """The trainer's next broadcast, as `size` bytes. Neither backend compares dtypes."""
        received = torch.empty(size, dtype=torch.uint8, device=self._device)
        end = received[-len(UNWRITTEN) :]
        is_marked = self._device.type == "cpu" and size >= len(UNWRITTEN)
        if is_marked:
            end.copy_(UNWRITTEN)
        self._backend.broadcast(received, 0).wait(self._timeout)
        if is_marked and torch.equal(end, UNWRITTEN):
            raise ValueError(f"a broadcast was shorter than the {size} bytes that were announced")
        return received

    def has_trainer(self) -> bool:
        """Whether the store, which lives in the trainer's process, still answers."""
        try:
            self._store.num_keys()
        except RuntimeError:
            return False
        return True

    def close(self) -> None:
        self._backend.abort()
        del self._backend  # gloo closes its connections only when it is freed.


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
