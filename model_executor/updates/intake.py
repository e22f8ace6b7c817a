"""Writes new tensors over one model's weights, and knows whether those are whole."""

import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from model_executor.layers.decoder import Decoder
from model_executor.specs.model import EMBEDDING, HEAD
from model_executor.updates.sources import Sent
from model_executor.weights.stored_tensors import StoredTensor, translate
from model_executor.weights.tied_head import settle_tied_head

# One thread spends most of a copy from the page cache on page faults, and leaves the bus idle.
READERS = 8
Stored = dict[str, StoredTensor]


class Intake:
    def __init__(self, decoder: Decoder) -> None:
        self.naming = decoder.spec.naming
        self._decoder = decoder
        self._weights = decoder.weights
        self._fresh: set[str] = set()  # Written in this series of updates.
        self._missing: set[str] = set()  # Unfit to serve until they are written.
        self._why_missing = ""
        # A quantised matrix is several tensors, which wait here until all of them have come.
        self._waiting: Stored = {}
        self._latest: list[Sent] = []

    @property
    def has_changed(self) -> bool:
        return bool(self._fresh or self._waiting)

    @property
    def is_all_fresh(self) -> bool:
        return self._fresh >= self._weights.names

    @property
    def problem(self) -> str | None:
        """Why the weights cannot serve, if they cannot."""
        if self._missing:
            count, first = len(self._missing), min(self._missing)
            return f"{self._why_missing}, and {count} tensors need an update, such as {first!r}"
        if self._waiting:
            first = min(self._waiting)
            absent = {*self._weights.expected.read_with(first)} - self._waiting.keys()
            return f"an update brought {first!r}, but not yet {min(absent)!r}"
        return None

    def named(self, tensors: Iterable[Sent], alone: bool) -> Stored:
        """`tensors` under the layers' names. `alone` says that the call has no embedding."""
        stored: Stored = {}
        for tensor in tensors:
            stored |= translate(tensor.announced.name, tensor, self.naming)
        if alone and self._decoder.spec.tied_head and HEAD in stored:
            stored[EMBEDDING] = stored.pop(HEAD)  # A tied pair may come under either name.
        return stored

    def check(self, stored: Mapping[str, StoredTensor]) -> None:
        self._weights.expected.check_some(stored)

    def check_head(self, stored: Stored) -> None:
        spec = self._decoder.spec
        if settle_tied_head(spec, self._decoder.placement, stored).tied_head != spec.tied_head:
            raise ValueError(f"the model's head is tied to its embedding, but {HEAD} differs")

    def check_whole(self, folder: Path, stored: Stored) -> None:
        self.check_head(stored)
        self._weights.expected.check(folder, stored)

    def write_checkpoint(self, stored: Stored) -> None:
        device, local = self._weights.device, threading.local()

        def write(matrix: Stored) -> None:
            if device.type == "cuda" and not hasattr(local, "stream"):
                local.stream = torch.cuda.Stream(device)
                torch.cuda.set_stream(local.stream)  # It selects the device too.
            with torch.inference_mode():
                self._write(matrix)

        self._waiting.clear()
        with ThreadPoolExecutor(READERS) as readers:
            list(readers.map(write, self._whole_matrices(stored)))
        torch.cuda.empty_cache()  # No step can use what the readers' streams have cached.

    def write_sent(self, tensor: Sent, alone: bool) -> None:
        stored = self.named([tensor], alone)
        for matrix in self._whole_matrices(stored):
            self._write(matrix)
        # A matrix's tensors usually come together. Those that do not must not fill the GPU.
        for earlier in self._latest if self._waiting else ():
            earlier.values = None if earlier.values is None else earlier.values.cpu()
        self._latest = [tensor] if stored.keys() & self._waiting.keys() else []

    def tear(self, cause: str) -> None:
        """Give up weights that are partly old and partly new."""
        self._missing |= self._fresh & self._weights.names
        self.lose(cause)

    def settle(self) -> None:
        self._fresh.clear()

    def lose(self, cause: str) -> None:
        """Serve nothing until every matrix has been written again."""
        self._missing |= self._weights.names & self._weights.expected.matrices
        self._why_missing = cause
        self._fresh.clear()
        self._waiting.clear()

    def _whole_matrices(self, stored: Stored) -> list[Stored]:
        whole = []
        for name, tensor in stored.items():
            self._waiting[name] = tensor
            names = self._weights.expected.read_with(name)
            if all(one in self._waiting for one in names):
                whole.append({one: self._waiting.pop(one) for one in names})
        return whole

    def _write(self, matrix: Stored) -> None:
        self._fresh.update(matrix)  # First, since a write that fails may have changed some values.
        for _ in self._weights.load(matrix):
            pass
        self._missing.difference_update(matrix)
