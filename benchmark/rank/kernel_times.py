"""Time by kernel, from a profile of graph replays in which kernels overlap."""

import heapq
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import msgspec
import torch
from torch.profiler import ProfilerActivity, profile

from benchmark.rank.lone_rank import LoneRank

PROFILED_REPLAYS = 10
# A kernel belongs to the first part whose pattern is in its name, and otherwise to "other". One
# kernel may multiply for experts and for dense layers, so a name cannot tell those apart.
PART_PATTERNS = {
    "attention": r"attend|attention|mla|merge|plan_s(plit|hare)s|compress"
    r"|score_blocks|choose_keys|(bound|list|take)_choice$",
    "gemms": r"gemm|gemv|nvjet|cutlass|cublas|dot_products|per_head|sum_partials",
}


class Kernel(NamedTuple):
    name: str
    grid: tuple[int, ...]  # It tells apart one kernel's launches for different matrices.

    @property
    def part(self) -> str:
        for part, pattern in PART_PATTERNS.items():
            if re.search(pattern, self.name, re.IGNORECASE):
                return part
        return "other"


class Launch(NamedTuple):
    kernel: Kernel
    start: float
    end: float


class KernelTime(msgspec.Struct):
    calls: float = 0
    us: float = 0  # No instant is charged to two kernels.
    resident_us: float = 0  # From start to end, which includes waiting for the kernel before.


def profile_replays(rank: LoneRank) -> list[Launch]:
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        for _ in range(PROFILED_REPLAYS):
            rank.rewind()
            rank.replay()
        torch.cuda.synchronize()
    with TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")  # Only the exported trace has the grids.
        profiler.export_chrome_trace(str(path))
        return launches_in(json.loads(path.read_bytes()))


def launches_in(trace: Mapping[str, Any]) -> list[Launch]:
    return [
        Launch(
            Kernel(event["name"], tuple(event.get("args", {}).get("grid", ()))),
            event["ts"],
            event["ts"] + event["dur"],
        )
        for event in trace["traceEvents"]
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")
    ]


def charge(launches: Iterable[Launch]) -> defaultdict[Kernel, KernelTime]:
    """Charge each instant to the running kernel that ends first.

    Dependent launch starts a kernel while the one before still runs, and it then only waits. Its
    start-to-end time would blame it for the work of that other kernel.
    """
    times = defaultdict[Kernel, KernelTime](KernelTime)
    running: list[tuple[float, Kernel]] = []  # A heap, by end.
    now = 0.0

    def advance_to(moment: float) -> None:
        nonlocal now
        while running and now < moment:
            end, kernel = running[0]
            times[kernel].us += min(end, moment) - now
            now = min(end, moment)
            if now == end:
                heapq.heappop(running)
        now = moment

    for launch in sorted(launches, key=lambda one: one.start):
        advance_to(launch.start)
        heapq.heappush(running, (launch.end, launch.kernel))
        times[launch.kernel].calls += 1
        times[launch.kernel].resident_us += launch.end - launch.start
    advance_to(float("inf"))
    return times


def added_time(
    shorter: Iterable[Launch], longer: Iterable[Launch], divisor: int
) -> dict[Kernel, KernelTime]:
    """The kernels that `longer` launches more often, with the difference over `divisor`."""
    before = charge(shorter)
    return {
        kernel: KernelTime(
            (after.calls - before[kernel].calls) / divisor,
            (after.us - before[kernel].us) / divisor,
            (after.resident_us - before[kernel].resident_us) / divisor,
        )
        for kernel, after in charge(longer).items()
        if after.calls > before[kernel].calls
    }
