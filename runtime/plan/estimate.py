"""The planner's estimate of a decode step: its flags, its report and its table."""

import math
from argparse import ArgumentParser, Namespace

import msgspec
from rich.console import Console
from rich.table import Table

from distributed.errors import StartupError
from model_executor.planning.config import ExecutorConfig
from model_executor.planning.step_time import PartTime, Rates, time_by_part
from model_executor.planning.step_work import StepWork
from runtime.flags.values import checked, positive_int
from scheduler.footprint import pages_held

DEFAULT_BATCH = 128
DEFAULT_CONTEXT = 4096
_rate = checked(float, "a number from 1e-6 to 1e9", lambda value: 1e-6 <= value <= 1e9)
_delay = checked(float, "0 to 1e9 microseconds", lambda value: 0 <= value <= 1e9)
# By the field of `Rates` that each sets.
RATE_FLAGS = {
    "gpu_tb_per_s": (_rate, "the GPU's memory bandwidth"),
    "gpu_tflops": (_rate, "its rate of 16-bit matrix arithmetic"),
    "gpu_fp8_tflops": (_rate, "its rate of FP8 matrix arithmetic"),
    "operation_us": (_delay, "what each operation takes beyond its roofline"),
    "gpus_per_node": (positive_int, "a collective of more ranks than this crosses the network"),
    "link_gb_per_s": (_rate, "a gather's rate within a node, over its whole buffer"),
    "link_latency_us": (_delay, "a collective's fixed time within a node"),
    "network_gb_per_s": (_rate, "a gather's rate across nodes"),
    "network_latency_us": (_delay, "a collective's fixed time across nodes"),
}


class StepEstimate(msgspec.Struct):
    batch: int
    context: int
    step_ms: float
    rates: Rates
    parts: dict[str, PartTime]


def add_estimate_flags(parser: ArgumentParser) -> None:
    """Each is None unless it is given, since `--json` has the estimate only on request."""
    add = parser.add_argument_group("estimating a decode step").add_argument
    for flag, meaning, default in (
        ("--batch", "requests in each attention group", DEFAULT_BATCH),
        ("--context", "tokens in each request", DEFAULT_CONTEXT),
    ):
        help = f"{meaning} (default: {default}, or the server's limit if lower)"
        add(flag, type=positive_int, metavar="N", help=help)
    for name, (kind, meaning) in RATE_FLAGS.items():
        help = f"{meaning} (default: {getattr(Rates(), name)})"
        add(f"--{name.replace('_', '-')}", type=kind, metavar="N", help=help)


def is_requested(flags: Namespace) -> bool:
    return any(getattr(flags, name) is not None for name in ("batch", "context", *RATE_FLAGS))


def estimate_step(config: ExecutorConfig, flags: Namespace) -> StepEstimate:
    most_requests, longest = config.limits.max_running_requests, config.limits.context_length
    batch = flags.batch or min(DEFAULT_BATCH, most_requests)
    context = flags.context or min(DEFAULT_CONTEXT, longest)
    if batch > most_requests:
        raise StartupError(
            f"--batch {batch} exceeds a group's {most_requests} running requests; raise "
            "--max-running-requests"
        )
    if context > longest:
        raise StartupError(f"--context {context} exceeds the context length, {longest}")
    given = {name: getattr(flags, name) for name in RATE_FLAGS}
    rates = Rates(**{name: value for name, value in given.items() if value is not None})
    # Early ranks get the remainder of every uneven split, so the first is the slowest.
    parts = time_by_part(StepWork(config, 0, batch, context).of_step(), rates)
    step_ms = math.fsum(part.us for part in parts.values()) / 1e3
    return StepEstimate(batch, context, step_ms, rates, parts)


def print_estimate(estimate: StepEstimate, config: ExecutorConfig, kv_tokens: int) -> None:
    """`kv_tokens` is what one group's pool holds."""
    console = Console(markup=False, highlight=False, soft_wrap=True)
    console.print(
        f"\nWith a batch of {estimate.batch:,} in each group and a context of "
        f"{estimate.context:,}, a decode step takes about {estimate.step_ms:,.1f} ms.\n"
        "This is an estimate from bytes, arithmetic and link rates, and not a measurement."
    )
    if config.draft:
        console.print("It is the target's verification alone, without the draft's steps.")
    limits = config.limits
    pages = estimate.batch * pages_held(limits, limits.pages_for(estimate.context))
    if pages * limits.page_size > kv_tokens:
        console.print("A group's KV pool is too small for that batch.")
    table = Table("on a rank", "operations", "GB", "GFLOP", "estimated ms")
    for name, part in estimate.parts.items():
        if part.calls:
            figures = (part.bytes / 1e9, part.flops / 1e9, part.us / 1e3)
            table.add_row(name, f"{part.calls:,}", *(f"{figure:,.2f}" for figure in figures))
    console.print(table)
