"""A rank's memory budget. The planner estimates the amounts that a running rank measures."""

import math

import msgspec

from model_executor.planning.config import ExecutorConfig
from model_executor.planning.layer_tables import PageLayout
from scheduler.footprint import token_pages

MIB = 2**20
# Logprobs and deferred draws copy at most this many rows of the logits at a time.
COPIED_ROWS = 128
HISTORY_BYTES = 4  # The KV pool keeps each token's id beside its keys and values.
EXPERT_ID_BYTES = 2
PEAK_FRACTION = 0.9  # The share of a GPU that its ranks may use, with everything counted.
MARGIN_BYTES = 80 * MIB  # Left free for kernels that load later, and for fragmentation.
STAGING_BYTES = 32 * MIB  # Copies to and from the host tier pass through a buffer of this size.

# The constants below are allowances. Their total was checked against one rank's pool on an H100.
GRAPH_BYTES_PER_LAYER = MIB // 16  # The driver's own memory for one layer of one graph.
CONTEXT_BYTES = 530 * MIB  # The CUDA context, with cuBLAS and FlashInfer.
# CUDA reserves this for thread stacks. It is released only when `tp_size` is 1.
STACK_BYTES = 264 * MIB
COMMUNICATOR_BYTES = 300 * MIB  # For one NCCL communicator. No measurement has checked this.


class RankBudget(msgspec.Struct, frozen=True):
    rank: int
    attn_dp_rank: int
    attn_tp_rank: int
    moe_ep_rank: int
    gpu_id: int
    weight_bytes: int
    logits_bytes: int
    workspace_bytes: int
    slot_state_bytes: int
    overhead_bytes: int  # Estimated: activations, graphs and the CUDA context.
    shortfall_bytes: int  # Above 0 if the server would refuse to start.
    kv_bytes_per_token: int
    kv_tokens: int  # What this rank could hold. Its group's pool is its members' least.


def kv_bytes_per_token(config: ExecutorConfig, rank: int) -> int:
    """For a token that every layer keeps."""
    layout = PageLayout.of(config, config.topology.placement(rank))
    return layout.width * config.limits.kv_tables * config.cache_item_size


def history_bytes_per_token(config: ExecutorConfig) -> int:
    """A token's id, and its routed experts if they are kept."""
    return HISTORY_BYTES + EXPERT_ID_BYTES * math.prod(config.routed_experts_shape)


def state_slot_bytes(config: ExecutorConfig, rank: int) -> int:
    """For one request, or one snapshot."""
    placed = ((model.spec, model.placement(config.topology, rank)) for model in config.models)
    states = (
        one for spec, own in placed for one in spec.slot_states(own, config.limits.draft_steps)
    )
    return sum(state.nbytes(config.item_size) for state in states)


def staging_bytes(config: ExecutorConfig, rank: int) -> int:
    if config.host_tier is None:
        return 0
    page_bytes = (
        kv_bytes_per_token(config, rank) + history_bytes_per_token(config)
    ) * config.limits.page_size
    return max(STAGING_BYTES, page_bytes, state_slot_bytes(config, rank))


def bytes_needed_later(config: ExecutorConfig, rank: int) -> int:
    """What a rank has yet to allocate when it sizes its pool: mostly its graphs."""
    buffers = MARGIN_BYTES + staging_bytes(config, rank)
    if config.graphs.backend != "cuda":
        return buffers
    runners, captured_layers, pool_values = config.runners(), 0, 0
    for name, plan in config.capture_plans().items():
        model = runners[name].model
        captured_layers += len(plan.capture_bs) * len(model.spec.layers) * runners[name].forwards
        rows = plan.capture_bs[-1] * plan.rows_per_request
        placement = model.placement(config.topology, rank)
        values = model.spec.activation_values(placement, rows, plan.workspace_rows)
        pool_values = max(pool_values, values)
    # All graphs share one memory pool. A quarter is added to it for fragmentation.
    pool_bytes = pool_values * config.item_size * 5 // 4
    return buffers + captured_layers * GRAPH_BYTES_PER_LAYER + pool_bytes


def pages_in(config: ExecutorConfig, rank: int, pool_bytes: int) -> int:
    page_size = config.limits.page_size
    history_bytes = history_bytes_per_token(config) * token_pages(config.limits, page_count=1)
    page_bytes = (kv_bytes_per_token(config, rank) + history_bytes) * page_size
    pages = pool_bytes // page_bytes - 1  # One page is the padding page.
    if config.max_total_tokens is not None:
        pages = min(pages, config.max_total_tokens // page_size)
    return max(pages, 0)


def estimate_budget(config: ExecutorConfig, rank: int, share: int) -> RankBudget:
    """`share` is the rank's part of its GPU, in bytes."""
    topology, limits, size = config.topology, config.limits, config.item_size
    weights = workspaces = activations = rotary = 0
    states = limits.snapshot_slots.stop * state_slot_bytes(config, rank)
    for model in config.models:
        spec, placement = model.spec, model.placement(topology, rank)
        rows = config.eager_workspace_rows(model)
        weights += spec.weight_bytes(placement, size)
        workspaces += rows * spec.hidden_size * size
        activations = max(
            activations, spec.activation_values(placement, limits.max_step_tokens, rows)
        )
        rotary += limits.context_length * sum(len(one.frequencies) for one in spec.ropes) * 8
    runners = config.runners()
    for name, plan in config.capture_plans().items():
        workspaces += plan.workspace_rows * runners[name].model.spec.hidden_size * size
    workspaces += config.aux_rows() * len(config.aux_layers) * config.target.spec.hidden_size * size
    vocab_size, sampled = config.target.spec.vocab_size, limits.max_sampled_rows
    logits = config.logits_rows() * vocab_size * 4
    eager_logits = sampled * vocab_size * 4 if sampled > config.logits_rows() else 0
    communicators = (topology.tp_size > 1) + (1 < topology.attn_tp_size < topology.tp_size)

    # Logits are copied after the forward has freed its activations, so only the larger counts.
    scratch = max(activations * size, COPIED_ROWS * vocab_size * 4)
    overhead = rotary + scratch + eager_logits + bytes_needed_later(config, rank)
    table_entries = limits.max_running_requests * limits.pages_for(limits.context_length)
    overhead += len(limits.table_windows) * table_entries * 4
    overhead += (
        CONTEXT_BYTES + communicators * COMMUNICATOR_BYTES + (topology.tp_size > 1) * STACK_BYTES
    )
    used = weights + states + logits + workspaces + overhead
    if config.mem_fraction_static is None:
        pool = int(share * PEAK_FRACTION) - used
        shortfall = max(-pool, 0)
    else:
        pool = int(share * config.mem_fraction_static) - weights - states
        shortfall = max(-pool, used + pool - share, 0)
    placement = topology.placement(rank)
    return RankBudget(
        rank=rank,
        attn_dp_rank=rank // topology.attn_tp_size,
        attn_tp_rank=placement.attention.part,
        moe_ep_rank=placement.experts.part,
        gpu_id=config.gpu_ids[rank],
        weight_bytes=weights,
        logits_bytes=logits,
        workspace_bytes=workspaces,
        slot_state_bytes=states,
        overhead_bytes=overhead,
        shortfall_bytes=shortfall,
        kv_bytes_per_token=kv_bytes_per_token(config, rank),
        kv_tokens=0 if shortfall else pages_in(config, rank, pool) * limits.page_size,
    )
