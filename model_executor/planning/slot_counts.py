"""Chooses how many requests and snapshots get slot state, when it is too large for the defaults."""

from msgspec.structs import replace

from model_executor.planning.budget import PEAK_FRACTION, estimate_budget, state_slot_bytes
from model_executor.planning.config import ExecutorConfig

STATE_SHARE = 0.5  # Of the memory for slot state and the KV pool together.
FEWEST_SNAPSHOTS = 2


def fit_slot_state(config: ExecutorConfig, share: int) -> ExecutorConfig:
    """`share` is a rank's part of its device, in bytes. Rank 0 holds the most of any split."""
    if not (slot_bytes := state_slot_bytes(config, 0)):
        return config
    limits = config.limits
    smallest = replace(config, limits=replace(limits, max_running_requests=1))
    budget = estimate_budget(smallest, 0, share)
    spare = share * (config.mem_fraction_static or PEAK_FRACTION) - budget.weight_bytes
    if config.mem_fraction_static is None:  # The flag's fraction leaves these out already.
        spare -= budget.logits_bytes + budget.workspace_bytes + budget.overhead_bytes
    slots = int(spare * STATE_SHARE) // slot_bytes - 1  # One slot is for padding.
    requests = limits.max_running_requests
    if not config.fixes_running_requests:
        requests = min(max(slots // 2 if limits.snapshots else slots, 1), requests)
    snapshots = min(max(slots - requests, FEWEST_SNAPSHOTS), limits.snapshots)
    limits = replace(limits, max_running_requests=requests, snapshots=snapshots)
    return replace(config, limits=limits)


def snapshot_warning(config: ExecutorConfig) -> str | None:
    limits = config.limits
    if not 0 < limits.snapshots < limits.max_running_requests:
        return None
    return (
        f"Memory is left for only {limits.snapshots} snapshots a group, so no more conversations "
        "than that can stay in the prefix cache. Lower --max-running-requests, or leave it out."
    )
