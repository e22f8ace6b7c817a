"""What `benchmark.rank` found, as data and as tables."""

import msgspec

from benchmark.display import number, print_table

NAME_WIDTH = 60


class KernelRow(msgspec.Struct):
    name: str
    grid: tuple[int, ...]
    part: str
    calls: float
    us: float
    resident_us: float


class BlockRow(msgspec.Struct):
    name: str
    us: float
    published_us: float | None


class CollectiveRow(msgspec.Struct):
    op: str
    ranks: int
    bytes: int  # Of one call's whole buffer.
    calls: float
    estimated_us: float


class Report(msgspec.Struct):
    """Every figure is for one layer, except `step_us`."""

    model: str
    device: str
    tp_size: int
    attn_dp_size: int
    ep_size: int
    rank: int
    batch: int
    context: int
    step_us: dict[int, float]  # The median replay, by the model's number of layers.
    layer_us: float
    layer_us_quartiles: tuple[float, float]
    roofline_us: dict[str, float]  # By part.
    experts_roofline_us: float  # Their share of the GEMMs' roofline.
    collectives: list[CollectiveRow]
    kernels: list[KernelRow]
    blocks: list[BlockRow] = []  # Only for DeepSeek-V4.


def print_summary(report: Report) -> None:
    low, high = report.layer_us_quartiles
    steps = " and ".join(f"{us:,.0f} µs with {layers}" for layers, us in report.step_us.items())
    print(
        f"Rank {report.rank} of T = {report.tp_size}, D = {report.attn_dp_size}, --ep-size "
        f"{report.ep_size}; batch {report.batch}, context {report.context:,}; on {report.device}\n"
        f"{report.layer_us:,.0f} µs a layer without collectives (quartiles {low:,.0f} and "
        f"{high:,.0f}); an H100's roofline is {sum(report.roofline_us.values()):,.0f}\n"
        f"A step takes {steps} layers.\n"
    )
    if low <= 0:
        print("The replays vary too much to give a layer's time; raise --layers or --replays.\n")
    print_table(
        ("collective, not run", "ranks", "bytes a call", "calls a layer", "estimated µs a layer"),
        [
            (row.op, str(row.ranks), f"{row.bytes:,}", f"{row.calls:g}", number(row.estimated_us))
            for row in report.collectives
        ],
    )


def print_kernels(report: Report) -> None:
    rows = []
    for part, roofline in report.roofline_us.items():
        kernels = [kernel for kernel in report.kernels if kernel.part == part]
        total = sum(kernel.us for kernel in kernels)
        share = number(roofline / total if total else None, ".0%")
        rows.append((part, "", "", number(total), "", number(roofline), share))
        for kernel in kernels:
            name, grid = f"  {kernel.name[:NAME_WIDTH]}", "x".join(map(str, kernel.grid))
            times = number(kernel.us), number(kernel.resident_us)
            rows.append((name, grid, f"{kernel.calls:g}", *times, "", ""))
    unexplained = report.layer_us - sum(kernel.us for kernel in report.kernels)
    rows.append(("gaps, less the profiler's cost", "", "", number(unexplained), "", "", ""))
    print()
    print_table(("a layer", "grid", "calls", "µs", "resident µs", "roofline µs", "reached"), rows)
    print(
        f"\nExperts take {report.experts_roofline_us:,.1f} µs of the GEMMs' roofline.\n"
        "Kernels overlap, so each instant is charged to the running kernel that ends first.\n"
        "'Resident' is from start to end, with any wait for the kernel before. It does not add up."
    )
    if report.blocks:
        print()
        print_table(
            ("a block, with its projections", "µs", "published µs"),
            [(row.name, number(row.us), number(row.published_us)) for row in report.blocks],
        )
        print(
            "\nThe published times are aiconfigurator's for SGLang 0.5.14 on an H100. They are\n"
            "for DeepSeek-V4-Flash with whole heads, at --batch 64 and --context 8192."
        )
