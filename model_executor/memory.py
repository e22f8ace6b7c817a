"""Sizes the KV pool from the memory that is measured to be free after the largest step has run."""

import os

import torch

from distributed.collectives import ProcessGroups
from distributed.errors import StartupError
from model_executor.config import ExecutorConfig
from model_executor.phases import gib
from model_executor.weights import Weights

PEAK_FRACTION = 0.9  # Of the card, with everything counted.
CPU_FRACTION = 0.25  # Of the machine's memory that the weights leave.
MIB = 2**20
# For what comes after the measurement: the graphs' pool, lazily loaded kernels and fragmentation.
LATER_BYTES = 384 * MIB
GRAPH_BYTES_PER_LAYER = MIB // 8


def count_pages(config: ExecutorConfig, rank: int, weights: Weights, groups: ProcessGroups) -> int:
    """The page count of this rank's group. Every rank must call it."""
    limits, placement = config.limits, config.topology.placement(rank)
    values = config.model.cache_values_per_token(placement.attention)
    page_bytes = values * weights.dtype.itemsize * limits.page_size
    groups.share(0)  # Ranks that share a card must all have finished allocating.
    if weights.device.type == "cuda":
        budget = _cuda_budget(config, weights, config.gpu_ids.count(config.gpu_ids[rank]))
    else:
        budget = _cpu_budget(config, weights)
    pages = budget // page_bytes - 1  # One is the padding page.
    if config.max_total_tokens is not None:
        pages = min(pages, config.max_total_tokens // limits.page_size)
    counts = groups.share(pages)
    if pages < 1:
        raise StartupError(
            f"no memory is left for the KV pool: the weights take {gib(weights.nbytes)} and leave "
            f"it {gib(budget)}; free some, raise --mem-fraction-static or --tp-size, or lower "
            "--chunked-prefill-size"
        )
    return min(counts[member] for member in config.topology.members(placement.group))


def _cuda_budget(config: ExecutorConfig, weights: Weights, sharers: int) -> int:
    # The allocator still holds the largest step's activations, so they count as used.
    free, total = torch.cuda.mem_get_info()
    graphs = len(config.decode_plan().capture_bs) if config.graphs.backend == "cuda" else 0
    later = LATER_BYTES + graphs * len(config.model.layers) * GRAPH_BYTES_PER_LAYER
    if config.mem_fraction_static is None:
        return int(free - (1 - PEAK_FRACTION) * total) // sharers - later
    budget = int(config.mem_fraction_static * total) // sharers - weights.nbytes
    if budget > (room := free // sharers - later):
        most = (room + weights.nbytes) * sharers / total
        raise StartupError(
            f"--mem-fraction-static {config.mem_fraction_static} asks for a KV pool of "
            f"{gib(budget)}, but {gib(room)} is free; use at most {int(most * 100) / 100}"
        )
    return budget


def _cpu_budget(config: ExecutorConfig, weights: Weights) -> int:
    """The pool is committed only as it is touched."""
    share = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // config.topology.tp_size
    if config.mem_fraction_static is None:
        return int((share - weights.nbytes) * CPU_FRACTION)
    return int(share * config.mem_fraction_static) - weights.nbytes
