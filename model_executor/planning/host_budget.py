"""The size of a rank's host tier, which follows from that of its group's KV pool."""

from distributed.errors import StartupError
from model_executor.planning.budget import (
    history_bytes_per_token,
    kv_bytes_per_token,
    state_slot_bytes,
)
from model_executor.planning.config import ExecutorConfig
from scheduler.config import HostLimits
from scheduler.footprint import token_pages


def host_limits(config: ExecutorConfig, page_count: int) -> HostLimits | None:
    """What a group keeps on the host beside a pool of `page_count`, if it has a host tier."""
    if (tier := config.host_tier) is None:
        return None
    snapshots, ratio = config.limits.snapshots, tier.ratio
    if tier.size_bytes is not None:  # Rank 0 holds the most of any split.
        ratio = tier.size_bytes / _bytes(config, 0, page_count, snapshots)
    if not (pages := int(ratio * page_count)):
        raise StartupError(
            "the host tier would hold no page; raise --hicache-ratio or --hicache-size"
        )
    return HostLimits(pages, int(ratio * snapshots), tier.write_policy)


def host_bytes(config: ExecutorConfig, rank: int, page_count: int) -> int:
    limits = host_limits(config, page_count)
    return _bytes(config, rank, limits.pages, limits.snapshots) if limits else 0


def cached_pages(config: ExecutorConfig, page_count: int) -> int:
    """About how many pages a group can cache. Most of the pool's are on the host too."""
    limits = host_limits(config, page_count)
    return max(page_count, limits.pages if limits else 0)


def _bytes(config: ExecutorConfig, rank: int, pages: int, snapshots: int) -> int:
    history = history_bytes_per_token(config) * token_pages(config.limits, pages)
    paged = (pages * kv_bytes_per_token(config, rank) + history) * config.limits.page_size
    return paged + snapshots * state_slot_bytes(config, rank)
