"""Sizes the KV pool from the memory that is measured to be free after the largest step has run."""

import os

import torch

from distributed.collectives import ProcessGroups
from distributed.errors import StartupError
from model_executor.budget import PEAK_FRACTION, bytes_needed_later, pages_in
from model_executor.config import ExecutorConfig
from model_executor.phases import gib

CPU_FRACTION = 0.25  # Of the machine's memory that the weights leave.


def count_pages(config: ExecutorConfig, rank: int, static_bytes: int, groups: ProcessGroups) -> int:
    """The page count of this rank's group. Every rank must call it.

    `static_bytes` is its weights and convolution state.
    """
    groups.share(0)  # Ranks that share a card must all have finished allocating.
    if config.device == "cuda":
        budget = _cuda_budget(config, rank, static_bytes)
    else:
        budget = _cpu_budget(config, static_bytes)
    counts = groups.share(pages_in(config, rank, budget))
    if not all(counts):
        raise StartupError(
            f"no memory is left for a KV pool on rank {counts.index(0)}, beside about "
            f"{gib(static_bytes)} of weights; free some, raise --mem-fraction-static or --tp-size, "
            "or lower --chunked-prefill-size or --page-size"
        )
    topology = config.topology
    return min(counts[member] for member in topology.members(topology.placement(rank).group))


def _cuda_budget(config: ExecutorConfig, rank: int, static_bytes: int) -> int:
    # The allocator still holds the largest step's activations, so they count as used.
    free, total = torch.cuda.mem_get_info()
    sharers, later = config.gpu_ids.count(config.gpu_ids[rank]), bytes_needed_later(config, rank)
    if config.mem_fraction_static is None:
        return int(free - (1 - PEAK_FRACTION) * total) // sharers - later
    budget = int(config.mem_fraction_static * total) // sharers - static_bytes
    if budget > (room := free // sharers - later):
        most = (room + static_bytes) * sharers / total
        raise StartupError(
            f"--mem-fraction-static {config.mem_fraction_static} asks for a KV pool of "
            f"{gib(budget)}, but {gib(room)} is free; use at most {int(most * 100) / 100}"
        )
    return budget


def _cpu_budget(config: ExecutorConfig, static_bytes: int) -> int:
    """The pool is committed only as it is touched."""
    share = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // config.topology.tp_size
    if config.mem_fraction_static is None:
        return int((share - static_bytes) * CPU_FRACTION)
    return int(share * config.mem_fraction_static) - static_bytes
