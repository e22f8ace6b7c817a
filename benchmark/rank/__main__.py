"""Times a decode step of one rank at two depths. The difference is the time of the added layers."""

import statistics
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch
from msgspec.structs import astuple, replace

from benchmark.display import write_json
from benchmark.rank.blocks import time_by_block
from benchmark.rank.kernel_times import PROFILED_REPLAYS, added_time, profile_replays
from benchmark.rank.lone_rank import LoneRank, open_device, time_replays
from benchmark.rank.report import CollectiveRow, KernelRow, Report, print_kernels, print_summary
from benchmark.suite import model_path
from distributed.errors import StartupError
from distributed.topology import round_up
from launch.build_tools import add_ninja_to_path
from model_executor.planning.config import ExecutorConfig
from model_executor.planning.layer_tables import without_layer_tables
from model_executor.planning.step_time import Rates, time_by_part
from model_executor.planning.step_work import StepWork
from model_executor.specs.deepseek_v4 import SoftplusExpertsSpec
from runtime.flags.config import read_config, topology_of
from runtime.flags.parser import build_parser, parse_flags
from runtime.flags.values import checked, index, positive_int
from runtime.logs import configure_logging

DEFAULT_RANKS = 32


def _parser() -> ArgumentParser:
    parser = build_parser(
        "benchmark.rank",
        "Time one rank's decode step on random weights, with its collectives stubbed. With none of "
        f"--tp-size, --attn-dp-size and --ep-size, all three are {DEFAULT_RANKS}.",
    )
    parser.set_defaults(model_path="deepseek-v3", tp_size=None, device="cuda", log_level="warning")
    add = parser.add_argument_group("measuring").add_argument
    for flag, kind, default, meaning in (
        ("--batch", positive_int, 128, "requests in each attention group"),
        ("--context", positive_int, 4096, "tokens in each request"),
        ("--layers", positive_int, 4, "how many layers to average over"),
        ("--rank", index, 0, "which rank to run"),
        ("--replays", checked(int, "2 or more", lambda count: count >= 2), 50, "timed replays"),
    ):
        add(flag, type=kind, default=default, metavar="N", help=f"{meaning} (default: {default})")
    add("--output", type=Path, default=Path("rank.json"), help="the JSON report")
    return parser


def read_rank_config(flags: Namespace) -> ExecutorConfig:
    """A server's configuration, cut down to one decode bucket and the pages that it reads."""
    if flags.tp_size is None:
        flags.tp_size = DEFAULT_RANKS
        if (flags.attn_dp_size, flags.dp_size, flags.ep_size) == (None, 1, 1):
            flags.attn_dp_size = flags.ep_size = DEFAULT_RANKS
    topology = topology_of(flags)
    if flags.speculative_algorithm or flags.enable_deterministic_inference or topology.replicas > 1:
        raise StartupError("this benchmark has no speculation, deterministic mode or replicas")
    no_decode = flags.disable_decode_cuda_graph or flags.cuda_graph_backend_decode == "disabled"
    if flags.disable_cuda_graph or no_decode:
        raise StartupError("this benchmark times decode graphs, so they cannot be disabled")
    if flags.rank >= topology.tp_size:
        raise StartupError(f"--rank {flags.rank} must be below --tp-size {topology.tp_size}")
    flags.model_path = model_path(flags.model_path)
    flags.max_running_requests = flags.batch * topology.dp_size
    flags.cuda_graph_bs = [flags.batch]
    flags.cuda_graph_max_bs = None
    flags.graph_backend = "static"
    # Nothing prefills, so start-up need not prepare for large steps.
    flags.chunked_prefill_size = flags.batch
    flags.disable_prefill_cuda_graph = True
    # No scheduler runs, so a sliding window keeps its pages, which changes nothing that is read.
    config = without_layer_tables(read_config(flags)).resolve_auto(has_gpu=True)
    if flags.context >= (longest := config.limits.context_length):
        raise StartupError(f"--context {flags.context} must be below the context length, {longest}")
    tokens = flags.batch * round_up(flags.context, config.limits.page_size)
    return replace(config, max_total_tokens=tokens)


def two_depths(config: ExecutorConfig, added: int) -> list[ExecutorConfig]:
    """The model up to its first layer with experts, and with `added` more layers."""
    spec = config.target.spec
    base = 1 + next((i for i, layer in enumerate(spec.layers) if layer.mlp.has_experts), 0)
    # With random weights, a table that routes by token id sends every token to the same experts.
    mlps = (one.mlp for one in spec.layers if isinstance(one.mlp, SoftplusExpertsSpec))
    base = max(base, sum(mlp.hashed_ids > 0 for mlp in mlps))
    if base + added > len(spec.layers):
        raise StartupError(f"--layers can be at most {len(spec.layers) - base} for this model")
    specs = (replace(spec, layers=spec.layers[:depth]) for depth in (base, base + added))
    return [replace(config, target=replace(config.target, spec=one)) for one in specs]


def measure(flags: Namespace, shorter: LoneRank, longer: LoneRank) -> Report:
    short_us, long_us = time_replays([shorter, longer], flags.replays)
    shorter.check()
    longer.check()
    layer_us = [(b - a) / flags.layers for a, b in zip(short_us, long_us, strict=True)]
    low, median, high = statistics.quantiles(layer_us, method="inclusive")

    rates, topology = Rates(), longer.config.topology
    layers = longer.config.target.spec.layers
    work = StepWork(longer.config, flags.rank, flags.batch, flags.context)
    added = [item for layer in layers[-flags.layers :] for item in work.of_layer(layer)]
    roofline = {name: part.us / flags.layers for name, part in time_by_part(added, rates).items()}
    collectives = []
    for call, count in (longer.peers.calls - shorter.peers.calls).items():
        calls = count / flags.layers
        collectives.append(CollectiveRow(*call, calls, calls * rates.collective_us(call)))
    return Report(
        model=flags.model_path,
        device=torch.cuda.get_device_name() if longer.is_cuda else "cpu",
        tp_size=topology.tp_size,
        attn_dp_size=topology.dp_size,
        ep_size=topology.ep_size,
        rank=flags.rank,
        batch=flags.batch,
        context=flags.context,
        step_us={
            len(layers) - flags.layers: statistics.median(short_us),
            len(layers): statistics.median(long_us),
        },
        layer_us=median,
        layer_us_quartiles=(low, high),
        roofline_us={
            "attention": roofline["attention"],
            "gemms": roofline["experts"] + roofline["matrices"],
            "other": roofline["other"],
        },
        experts_roofline_us=roofline["experts"],
        collectives=collectives,
        kernels=[],
    )


def add_profile(report: Report, shorter: LoneRank, longer: LoneRank, layers: int) -> None:
    before, after = profile_replays(shorter), profile_replays(longer)
    times = added_time(before, after, layers * PROFILED_REPLAYS)
    if not times:
        raise StartupError("the profiler recorded no kernels; it needs CUPTI")
    rows = [KernelRow(*kernel, kernel.part, *astuple(time)) for kernel, time in times.items()]
    report.kernels = sorted(rows, key=lambda row: row.us, reverse=True)
    if (spec := longer.config.target.spec).streams:
        report.blocks = time_by_block(after, spec.layers, layers, PROFILED_REPLAYS)


def _run() -> None:
    flags = parse_flags(sys.argv[1:], _parser())
    configure_logging(flags.log_level, "rank")
    configs = two_depths(read_rank_config(flags), flags.layers)
    device = open_device(configs[-1])
    flags.output.touch()  # Fail now, not after the measurements.
    shorter, longer = (LoneRank(device, one, flags.rank, flags.context) for one in configs)
    report = measure(flags, shorter, longer)
    print_summary(report)
    write_json(flags.output, report)
    # The profiler comes last, since it slows launches even after it has stopped.
    if longer.is_cuda:
        add_profile(report, shorter, longer, flags.layers)
        print_kernels(report)
        write_json(flags.output, report)
    print(f"Wrote {flags.output}")


def main() -> None:
    add_ninja_to_path()
    try:
        with torch.inference_mode():
            _run()
    except (OSError, StartupError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
