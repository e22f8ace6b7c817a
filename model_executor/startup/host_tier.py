"""Checks that the node has room for its ranks' host tiers, and pins this rank's."""

from torch import Tensor

from distributed.errors import StartupError
from model_executor.executor import Executor
from model_executor.planning.budget import staging_bytes
from model_executor.planning.host_budget import host_bytes
from model_executor.startup.devices import RankContext
from model_executor.startup.host_memory import host_memory_bytes
from model_executor.startup.phases import gib
from model_executor.state.host_pool import HostPool
from model_executor.state.kv_cache import page_pieces
from scheduler.cache.host_tier import slot_counts
from scheduler.config import HostLimits
from scheduler.step_plan import Pool

MOST_PINNED = 0.9  # Of the node's memory. The rest is for the processes themselves.


def check_host_memory(context: RankContext, page_count: int) -> int:
    """This rank's bytes. Every rank must call it."""
    config, rank = context.config, context.rank
    sizes = context.groups.host.share(host_bytes(config, rank, page_count))
    own = [
        size
        for size, node in zip(sizes, config.node_ids, strict=True)
        if node == config.node_ids[rank]
    ]
    limit = host_memory_bytes()
    if sum(own) > MOST_PINNED * limit:
        most = int(MOST_PINNED * limit / len(own) / 1e8) / 10
        raise StartupError(
            f"the host tier needs {gib(sum(own))} on this node, and may take {MOST_PINNED:.0%} of "
            f"its memory limit of {gib(limit)}; lower --hicache-ratio, or set --hicache-size to at "
            f"most {most:g}"
        )
    return sizes[rank]


def open_host_pool(context: RankContext, executor: Executor, limits: HostLimits) -> HostPool:
    config = context.config
    caches = [cache for model in executor.models for cache in model.caches]
    states = executor.models[0].decoder.slot_states.pools.values()
    allocations: dict[Pool, list[list[Tensor]]] = {
        Pool.PAGES: [[executor.table.history]],
        Pool.LAYER_PAGES: [],
        Pool.STATES: [[pool] for pool in states],
    }
    if experts := executor.routed_experts:
        allocations[Pool.PAGES].append([experts.ids.view(len(executor.table.history), -1)])
    if pieces := page_pieces(caches, config.limits):
        allocations[Pool.LAYER_PAGES if config.limits.table_windows else Pool.PAGES].append(pieces)
    counts = slot_counts(config.limits, limits)
    return HostPool(allocations, counts, staging_bytes(config, context.rank), context.device)
