"""A sweep's latency against its throughput. Only this file needs matplotlib."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from benchmark.sweep_report import Configuration, Point

PANELS = {"first_token_ms": "First-token latency, ms", "inter_token_ms": "Inter-token latency, ms"}
MARKERS = "osD^v<>"


def save_plot(configurations: Sequence[Configuration], common_flags: str, path: Path) -> None:
    measured = [each for each in configurations if each.points]
    figure = Figure(figsize=(11, 4.6 + 0.2 * len(measured)), dpi=130, layout="constrained")
    styles = [(f"C{index}", MARKERS[index % len(MARKERS)]) for index in range(len(measured))]
    for axes, (field, label) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        for each, (color, marker) in zip(measured, styles, strict=True):
            _draw_curve(axes, each.points, field, color, marker)
        axes.set(xlabel="Output tokens a second", ylabel=label, xlim=(0, None), yscale="log")
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    unit = "concurrency" if measured[0].points[0].load.concurrency else "arrivals a second"
    key = f"Solid lines are p50, dashed lines p99. Points are labelled with the {unit}."
    figure.suptitle(f"{_as_label(common_flags)}\n{key}", size=10)
    figure.legend(
        [Line2D([], [], color=color, marker=marker) for color, marker in styles],
        [_as_label(each.name) for each in measured],
        loc="outside lower center",
        frameon=False,
    )
    figure.savefig(path)


def _as_label(flags: str) -> str:
    """Wrapped, and with no `$` left to start a formula."""
    return textwrap.fill(flags, 130, break_on_hyphens=False).replace("$", r"\$")


def _draw_curve(axes: Axes, points: list[Point], field: str, color: str, marker: str) -> None:
    curve = sorted(
        (p.load.concurrency or p.load.rate, p.summary.output_tokens_per_s, ms.p50, ms.p99)
        for p in points
        if (ms := getattr(p.summary, field))
    )
    if not curve:
        return
    _, throughputs, medians, tails = zip(*curve, strict=True)
    axes.plot(throughputs, medians, color=color, marker=marker)
    axes.plot(throughputs, tails, "--", color=color, marker=marker, fillstyle="none", alpha=0.5)
    for load, x, y, _ in curve:
        axes.annotate(
            f"{load:g}", (x, y), (5, -11), textcoords="offset points", color=color, size=8
        )
