"""The body of `/server_info`."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from graph_runner.plan import CapturePlan, RunnerCounters
from model_executor.planning.config import ExecutorConfig
from runtime import __version__
from runtime.flags.parser import KEY_FLAGS
from runtime.frontend.rank_link import RankLink
from runtime.messages import Ready, Status
from scheduler.footprint import longest_request


def describe_server(
    flags: Namespace,
    config: ExecutorConfig,
    link: RankLink,
    ready: Ready,
    statuses: Sequence[Status],
) -> dict[str, Any]:
    topology, limits = config.topology, config.limits
    pools = [status.load.max_total_num_tokens for status in statuses]
    capture_plans = []
    for plan in ready.capture_plans:
        counters = [status.counters[plan.runner] for status in statuses]
        capture_plans.append(
            {
                **describe_plan(plan),
                "replays": _total(group.replays for group in counters),
                "batch_sizes": _total(group.batch_sizes for group in counters),
                "eager_steps": sum(group.eager_steps for group in counters),
            }
        )
    return {
        **{name: value for name, value in vars(flags).items() if name not in KEY_FLAGS},
        **ready.resolved_flags,
        **describe_precision(config),
        "kv_cache_dtype": flags.kv_cache_dtype,
        "version": __version__,
        "served_model_name": flags.served_model_name or flags.model_path,
        "tokenizer_path": flags.tokenizer_path or flags.model_path,
        "context_length": limits.context_length,
        "chunked_prefill_size": limits.chunk_size,
        "max_running_requests": limits.max_running_requests * topology.dp_size,
        "speculative_num_steps": limits.draft_steps or None,
        "speculative_num_draft_tokens": limits.rows_per_request if limits.draft_steps else None,
        "gpu_ids": [location.gpu_id for location in link.locations],
        "ranks": [
            {"rank": peer.rank, "node": location.node, "host": peer.host, "pid": peer.pid}
            for peer, location in zip(link.peers, link.locations, strict=True)
        ],
        "collectives": msgspec.to_builtins(ready.collectives),
        "attn_dp_size": topology.dp_size,
        "enable_metrics": True,
        "vocab_size": config.target.spec.vocab_size,
        "canvas": config.target.spec.canvas and msgspec.structs.asdict(config.target.spec.canvas),
        "max_total_num_tokens": min(pools),
        "total_kv_tokens": sum(pools),
        "max_request_tokens": longest_request(limits, min(pools) // limits.page_size),
        "capture_plans": capture_plans,
        "breakable_runners": [name for name, one in config.runners().items() if one.breakable],
        "busiest_batch_sizes": {
            plan.runner: _total(status.counters[plan.runner].busiest_sizes for status in statuses)
            for plan in ready.capture_plans
        },
        "internal_states": describe_groups(statuses, ready.capture_plans),
    }


def describe_groups(
    statuses: Sequence[Status], plans: Sequence[CapturePlan]
) -> list[dict[str, Any]]:
    groups = []
    for status in statuses:
        load = status.load
        used = load.max_total_num_tokens - load.free_tokens - load.evictable_tokens
        groups.append(
            {
                "dp_rank": status.group,
                **msgspec.structs.asdict(load),
                "num_used_tokens": used,
                "num_total_tokens": used + load.num_waiting_tokens,
                "token_usage": used / load.max_total_num_tokens,
                "adaptive_speculation": status.switch and msgspec.structs.asdict(status.switch),
                "runners": {p.runner: _totals(p, status.counters[p.runner]) for p in plans},
            }
        )
    return groups


def _totals(plan: CapturePlan, counters: RunnerCounters) -> dict[str, int]:
    return {
        "replays": sum(counters.replays.values()),
        "eager_steps": counters.eager_steps,
        "real_rows": counters.real_size * plan.rows_per_request,
        "padded_rows": counters.padded_size * plan.rows_per_request,
    }


def describe_precision(config: ExecutorConfig) -> dict[str, str | None]:
    """The keys are the flags' names, though a checkpoint can be quantised with no flag set."""
    return {
        "quantization": config.target.spec.quantization,
        "kv_cache_dtype": "fp8_e4m3" if config.fp8_cache else "auto",
    }


def describe_plan(plan: CapturePlan) -> dict[str, Any]:
    return {**msgspec.structs.asdict(plan), "capture_bs": list(plan.capture_bs)}


def _total(counts: Iterable[dict[int, int]]) -> dict[str, int]:
    total: Counter[int] = Counter()
    for count in counts:
        total.update(count)
    return {str(size): total[size] for size in sorted(total)}
