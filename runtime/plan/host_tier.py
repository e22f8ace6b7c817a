"""What a host tier would hold, and the memory that it would pin."""

from collections import Counter

import msgspec

from model_executor.planning.config import ExecutorConfig
from model_executor.planning.host_budget import host_bytes, host_limits


class HostTierPlan(msgspec.Struct):
    tokens: int  # For each attention group, as are the snapshots.
    snapshots: int
    rank_bytes: int  # The most of any rank.
    node_bytes: int  # The most of any node.


def plan_host_tier(config: ExecutorConfig, kv_tokens: int) -> HostTierPlan | None:
    page_size = config.limits.page_size
    if not (kv_tokens and (limits := host_limits(config, kv_tokens // page_size))):
        return None
    sizes = [
        host_bytes(config, rank, kv_tokens // page_size) for rank in range(len(config.node_ids))
    ]
    nodes = Counter[int]()
    for node, size in zip(config.node_ids, sizes, strict=True):
        nodes[node] += size
    return HostTierPlan(limits.pages * page_size, limits.snapshots, max(sizes), max(nodes.values()))


def print_host_tier(plan: HostTierPlan) -> None:
    snapshots = f" and {plan.snapshots} snapshots" if plan.snapshots else ""
    print(
        f"A group's host tier holds {plan.tokens:,} tokens{snapshots}. It pins "
        f"{plan.rank_bytes / 2**30:.2f} GiB a rank, and {plan.node_bytes / 2**30:.2f} GiB a node."
    )
