"""The planner's command line, and its tables."""

import argparse
import json
import math
import sys
from itertools import groupby
from typing import Any

import msgspec
from rich.console import Console
from rich.table import Table

from distributed.errors import StartupError
from graph_runner.plan import CapturePlan
from model_executor.planning.budget import RankBudget, estimate_budget
from model_executor.planning.config import ExecutorConfig
from model_executor.planning.slot_counts import fit_slot_state, snapshot_warning
from runtime.flags.config import locations_of, read_config
from runtime.flags.foreign import describe_ignored
from runtime.flags.parser import build_parser, parse_flags
from runtime.flags.values import checked, positive_int
from runtime.frontend.server_info import describe_plan, describe_precision
from runtime.plan.capacity import capacities, print_capacities
from runtime.plan.estimate import add_estimate_flags, estimate_step, is_requested, print_estimate
from runtime.plan.host_tier import plan_host_tier, print_host_tier
from runtime.plan.traffic import Fit, fit_traffic
from scheduler.footprint import longest_request

H100_GIB = 79.6


def _add_own_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("planning")
    group.add_argument("--json", action="store_true", help="print JSON instead of tables")
    group.add_argument(
        "--gpu-memory-gib",
        type=checked(float, "a positive number", lambda value: 0 < value < math.inf),
        default=H100_GIB,
        metavar="GIB",
        help="a GPU's memory as nvidia-smi shows it (default: %(default)s, an 80 GB H100)",
    )
    group.add_argument(
        "--require-fit", action="store_true", help="exit with status 1 if the model does not fit"
    )
    group.add_argument(
        "--from-traffic",
        metavar="FILE",
        help="fit buckets to a saved /server_info instead; it needs no model",
    )
    group.add_argument(
        "--max-graphs",
        type=positive_int,
        default=16,
        metavar="N",
        help="the most buckets in each fitted list (default: %(default)s)",
    )


def plan_report(config: ExecutorConfig, budgets: list[RankBudget]) -> dict[str, Any]:
    topology, limits = config.topology, config.limits
    pools = [
        min(budgets[rank].kv_tokens for rank in topology.members(g))
        for g in range(topology.group_count)
    ]
    return {
        "tp_size": topology.tp_size,
        "attn_dp_size": topology.dp_size,
        "ep_size": topology.ep_size,
        "dtype": config.dtype,
        **describe_precision(config),
        "graph_backend": config.graphs.backend,
        "max_total_num_tokens": min(pools),
        "total_kv_tokens": sum(pools),
        "max_request_tokens": longest_request(limits, min(pools) // limits.page_size),
        "capture_plans": [describe_plan(plan) for plan in config.capture_plans().values()],
        "ranks": [_describe_budget(budget) for budget in budgets],
    }


def _describe_budget(budget: RankBudget) -> dict[str, int]:
    public_names = {"slot_state_bytes": "conv_state_bytes"}
    fields = msgspec.structs.asdict(budget)
    return {public_names.get(name, name): value for name, value in fields.items()}


def worst_padding(plan: CapturePlan) -> str:
    """The batch size that is padded by the most, and its bucket."""
    smallest = (1, *(bucket + 1 for bucket in plan.capture_bs))
    size, bucket = max(zip(smallest, plan.capture_bs, strict=False), key=lambda p: p[1] - p[0])
    return f"{size} to {bucket}" if size < bucket else "none"


def print_tables(config: ExecutorConfig, budgets: list[RankBudget], gpu_gib: float) -> None:
    topology, report = config.topology, plan_report(config, budgets)
    quantization = config.target.spec.quantization
    console = Console(markup=False, highlight=False, width=max(Console().width, 100))
    console.print(
        f"T = {topology.tp_size} ranks in D = {topology.dp_size} attention groups of "
        f"A = {topology.attn_tp_size}; experts split {topology.ep_size} ways; {config.dtype}"
        + (f", with {quantization.upper()} weights" if quantization else "")
        + ", with an FP8 cache" * config.fp8_cache
        + f"; {topology.replicas} such replicas" * (topology.replicas > 1)
    )

    def figures(budget: RankBudget) -> tuple[int, ...]:
        sizes = (budget.weight_bytes, budget.logits_bytes, budget.workspace_bytes)
        return *sizes, budget.slot_state_bytes + budget.overhead_bytes, budget.kv_tokens

    ranks = Table(
        "ranks",
        "groups",
        "expert\nshards",
        "weights",
        "logits",
        "workspaces",
        "all else",
        "KV tokens",
    )
    for (*sizes, tokens), alike in groupby(budgets, figures):
        members = list(alike)
        spans = (
            _span([getattr(b, name) for b in members])
            for name in ("rank", "attn_dp_rank", "moe_ep_rank")
        )
        ranks.add_row(*spans, *map(_bytes, sizes), f"{tokens:,}")
    console.print(ranks)
    limits = config.limits
    states = (
        f"{_bytes(budgets[0].slot_state_bytes)} of per-request state, for "
        f"{limits.max_running_requests} requests and {limits.snapshots} snapshots, and "
        if budgets[0].slot_state_bytes
        else ""
    )
    console.print(f"'All else' is {states}an estimate of activations, graphs and the CUDA context.")
    if warning := snapshot_warning(config):
        console.print(warning)

    headings = (
        "mlp_tp_\ngather",
        "attn_tp_\ngather",
        "rows a\nrequest",
        "logits\nrows",
        "workspace\nrows",
    )
    runners = Table("runner", *headings, "worst\npadding", "buckets")
    for plan in config.capture_plans().values():
        facts = ("yes" if fact else "no" for fact in (plan.mlp_tp_gather, plan.attn_tp_gather))
        rows = map(str, (plan.rows_per_request, plan.logits_rows, plan.workspace_rows))
        runners.add_row(
            plan.runner, *facts, *rows, worst_padding(plan), " ".join(map(str, plan.capture_bs))
        )
    console.print(runners if runners.rows else "No graphs are captured.")

    if report["max_total_num_tokens"]:
        console.print(
            f"On GPUs of {gpu_gib:g} GiB a group holds about {report['max_total_num_tokens']:,} "
            f"KV tokens, and the server {report['total_kv_tokens']:,}."
        )
    else:
        shortfall = _bytes(max(budget.shortfall_bytes for budget in budgets))
        fraction = ", --mem-fraction-static" if config.mem_fraction_static else ""
        console.print(
            f"It does not fit GPUs of {gpu_gib:g} GiB: a rank is {shortfall} short. "
            f"Change --tp-size, --chunked-prefill-size{fraction} or --max-running-requests."
        )


def print_fits(fits: list[Fit], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"fits": msgspec.to_builtins(fits)}, indent=1))
        return
    for fit in fits:
        print(
            f"{fit.flag}: {fit.padded_rows_before:,} padded rows become {fit.padded_rows:,}",
            file=sys.stderr,
        )
    print(*(f"{fit.flag} {' '.join(map(str, fit.buckets))}" for fit in fits))


def _span(values: list[int]) -> str:
    return str(values[0]) if values[0] == values[-1] else f"{values[0]}-{values[-1]}"


def _bytes(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _run() -> None:
    parser = build_parser("runtime.plan", "Print what a server would capture and hold.")
    _add_own_flags(parser)
    add_estimate_flags(parser)
    flags = parse_flags(sys.argv[1:], parser)
    if ignored := describe_ignored(flags):
        print(ignored, file=sys.stderr)
    if flags.from_traffic is not None:
        print_fits(fit_traffic(flags.from_traffic, flags.max_graphs), flags.json)
        return
    config = read_config(flags).resolve_auto(has_gpu=True)
    gpu_bytes = int(flags.gpu_memory_gib * 2**30)
    locations = locations_of(flags, config.topology)
    shares = [gpu_bytes // locations.count(location) for location in locations]
    config = fit_slot_state(config, min(shares))
    budgets = [estimate_budget(config, rank, share) for rank, share in enumerate(shares)]
    report = plan_report(config, budgets)
    estimate = estimate_step(config, flags)
    fitting = capacities(config, shares, flags.context) if config.limits.table_windows else []
    host_tier = plan_host_tier(config, report["max_total_num_tokens"])
    if flags.json:
        if host_tier:
            report["host_tier"] = msgspec.to_builtins(host_tier)
        if fitting:
            report["requests_fitting"] = msgspec.to_builtins(fitting)
        if is_requested(flags):
            report["decode_step_estimate"] = msgspec.to_builtins(estimate)
        print(json.dumps(report, indent=1))
    else:
        print_tables(config, budgets, flags.gpu_memory_gib)
        if host_tier:
            print_host_tier(host_tier)
        if fitting and report["max_total_num_tokens"]:
            print_capacities(fitting, report["max_request_tokens"])
        if config.device == "cuda" or is_requested(flags):
            print_estimate(estimate, config, report["max_total_num_tokens"])
    if flags.require_fit and not report["max_total_num_tokens"]:
        raise StartupError(f"the model does not fit GPUs of {flags.gpu_memory_gib:g} GiB")


def main() -> None:
    try:
        _run()
    except StartupError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
