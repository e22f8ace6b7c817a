"""Load tests as tables and JSON."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table

from benchmark.summary import Percentiles, Summary

BUSY_CLIENT = 0.8


def number(value: float | None, style: str = ",.1f") -> str:
    return "-" if value is None else format(value, style)


def milliseconds(latency: Percentiles | None) -> list[str]:
    return [number(ms) for ms in msgspec.structs.astuple(latency)] if latency else ["-"] * 3


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index else "left")
    for row in rows:
        table.add_row(*row)
    # Cells are plain text, and a narrow terminal may not cut a figure short.
    Console(markup=False, emoji=False, width=10_000).print(table)


def remarks(summary: Summary) -> Iterator[str]:
    """The failures, and whatever else puts the figures in doubt."""
    for cause, failures in summary.failures.items():
        yield f"{failures.count:,} failed ({cause}): {failures.example}"
    if count := summary.requests_without_usage:
        yield f"warning: {count:,} answers gave no usage, so each chunk was counted as one token"
    if summary.completed and (cpu := summary.busiest_client_cpu) > BUSY_CLIENT:
        yield f"warning: a client used {cpu:.0%} of a core and may be the limit; raise --processes"


def print_summary(summary: Summary) -> None:
    print(
        f"{summary.completed:,} of {summary.requests:,} requests completed in "
        f"{summary.seconds:,.2f} s, with {summary.cached_tokens:,} of {summary.prompt_tokens:,} "
        "prompt tokens cached\n"
    )
    rates = {
        "requests": summary.requests_per_s,
        "requests within the goal": summary.goodput_per_s,
        "prompt tokens": summary.prompt_tokens_per_s,
        "output tokens": summary.output_tokens_per_s,
    }
    rows = [(name, number(rate, ",.2f")) for name, rate in rates.items() if rate is not None]
    print_table(("throughput", "a second"), rows)
    print()
    print_table(
        ("latency, ms", *Percentiles.__struct_fields__),
        [
            ("first token", *milliseconds(summary.first_token_ms)),
            ("inter-token", *milliseconds(summary.inter_token_ms)),
            ("end to end", *milliseconds(summary.end_to_end_ms)),
        ],
    )
    print("", *remarks(summary), sep="\n")


def write_json(path: Path, report: object) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(report), indent=1) + b"\n")
