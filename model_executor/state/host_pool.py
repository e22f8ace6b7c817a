"""A rank's share of the host tier: pinned memory, and the side stream that copies its pages."""

import math
import mmap
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from model_executor.upload import upload
from scheduler.step_plan import PADDING_PAGE, Copies, CopyBatch, Pool, StepPlan


class _Mirror:
    """Host slots for the pages, or state slots, of one allocation on the device.

    A page may be many pieces there, and is one row on the host. One kernel gathers several pages
    into the staging buffer, or scatters them from it, and the GPU's copy engine does the rest.
    """

    def __init__(self, pieces: Sequence[Tensor], slot_count: int, staging: Tensor) -> None:
        """Each of `pieces` is [pages, ...], and contiguous within a page."""
        spans = [
            [
                count * one.itemsize
                for count in (one.storage_offset(), one.stride(0), one[0].numel())
            ]
            for one in pieces
        ]
        # The allocation is read as equal rows, the longest that divide every piece.
        row = math.gcd(*(int(count) for span in spans for count in span))
        word = torch.int64 if row % 8 == 0 else torch.uint8
        whole = staging.new_empty(0).set_(pieces[0].untyped_storage())
        self._rows = whole[: len(whole) // row * row].view(word).view(-1, row // word.itemsize)
        rows = [
            (at // row, stride // row)
            for first, stride, size in spans
            for at in range(int(first), int(first + size), row)
        ]
        self._firsts, self._strides = torch.tensor(rows, device=staging.device).T.contiguous()
        page_bytes = len(rows) * row
        self._staging = staging[: len(staging) // page_bytes * page_bytes]
        self._staging = self._staging.view(word).view(-1, page_bytes // word.itemsize)
        # Memory is pinned by whole pages, so it is mapped apart from the heap.
        memory = mmap.mmap(-1, slot_count * page_bytes, flags=mmap.MAP_PRIVATE)
        self._host = torch.frombuffer(memory, dtype=word).view(slot_count, -1)
        if staging.is_cuda:
            _pin(self._host, owner=self)

    def store(self, places: Tensor, slots: Sequence[int]) -> None:
        for rows, staged, runs in self._rounds(places, slots):
            torch.index_select(self._rows, 0, rows, out=staged)
            for on_device, on_host in runs:
                on_host.copy_(on_device, non_blocking=True)

    def load(self, places: Tensor, slots: Sequence[int]) -> None:
        for rows, staged, runs in self._rounds(places, slots):
            for on_device, on_host in runs:
                on_device.copy_(on_host, non_blocking=True)
            self._rows.index_copy_(0, rows, staged)

    def _rounds(
        self, places: Tensor, slots: Sequence[int]
    ) -> Iterator[tuple[Tensor, Tensor, list[tuple[Tensor, Tensor]]]]:
        """For each fill of the staging buffer: the device's rows, their place, and the runs."""
        for start in range(0, len(slots), len(self._staging)):
            own = slots[start : start + len(self._staging)]
            pages = places[start : start + len(own), None]
            rows = torch.addcmul(self._firsts, pages, self._strides).flatten()
            breaks = [at for at in range(1, len(own)) if own[at] != own[at - 1] + 1]
            runs = [
                (self._staging[first:end], self._host[own[first] : own[end - 1] + 1])
                for first, end in pairwise([0, *breaks, len(own)])
            ]
            yield rows, self._staging[: len(own)].view(len(rows), -1), runs


class HostPool:
    """Runs the batches of copies that `scheduler/cache/host_tier.py` plans. Nothing here blocks."""

    def __init__(
        self,
        allocations: Mapping[Pool, Sequence[Sequence[Tensor]]],
        slot_counts: Mapping[Pool, int],
        staging_bytes: int,
        device: torch.device,
    ) -> None:
        """`allocations` lists the pieces of each. The staging buffer must hold any one page."""
        self._device = device
        staging = torch.empty(staging_bytes, dtype=torch.uint8, device=device)
        self._mirrors = {
            pool: [_Mirror(pieces, count, staging) for pieces in allocations[pool]]
            for pool, count in slot_counts.items()
            if count
        }
        # With its priority, a gather runs between a step's kernels, and not after all of them.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._in_flight: deque[tuple[int, torch.cuda.Event]] = deque()
        self._finished = 0
        warm_up = [Copies(pool, [PADDING_PAGE], [0]) for pool in self._mirrors]
        self.run(StepPlan(copies=CopyBatch(0, warm_up, warm_up)))

    def run(self, plan: StepPlan) -> None:
        """Enqueue a plan's copies, and order its step after the batch that it awaits."""
        if (batch := plan.copies) and self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._copy(batch)
            self._in_flight.append((batch.number, self._stream.record_event()))
        elif batch:
            self._copy(batch)
            self._finished = batch.number
        while self._in_flight and self._in_flight[0][0] <= plan.awaited_batch:
            self._finished, event = self._in_flight.popleft()
            event.wait()

    def finished_batch(self) -> int:
        """The last batch that a step enqueued from now on is sure to find finished."""
        while self._in_flight and self._in_flight[0][1].query():
            self._finished, _ = self._in_flight.popleft()
        return self._finished

    def _copy(self, batch: CopyBatch) -> None:
        for copy, all_copies in ((_Mirror.store, batch.stores), (_Mirror.load, batch.loads)):
            for copies in all_copies:
                order = np.argsort(copies.host)  # Consecutive host slots take one transfer.
                (places,) = upload(self._device, np.take(copies.device, order))
                for mirror in self._mirrors[copies.pool]:
                    copy(mirror, places.long(), np.take(copies.host, order).tolist())


def _pin(tensor: Tensor, owner: object) -> None:
    """torch's own pinned allocator would round the size up to a power of two."""
    runtime, address = torch.cuda.cudart(), tensor.data_ptr()
    torch.cuda.check_error(runtime.cudaHostRegister(address, tensor.nbytes, 0))
    # The callback keeps the tensor, so that its memory is not freed while it is pinned.
    unpin = weakref.finalize(owner, lambda: runtime.cudaHostUnregister(tensor.data_ptr()))
    unpin.atexit = False
