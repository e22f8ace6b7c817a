"""What a sweep finds, and its tables."""

from collections import Counter
from collections.abc import Sequence
from typing import Self

import msgspec

from benchmark.display import milliseconds, number, print_table, remarks
from benchmark.settings import Load
from benchmark.summary import Summary


class Collective(msgspec.Struct):
    op: str
    ranks: int
    rows: int
    bytes: int
    ms: float
    gb_per_s: float


class Rows(msgspec.Struct):
    real_rows: int = 0
    padded_rows: int = 0  # The real ones included.


class GroupTotals(msgspec.Struct):
    dp_rank: int
    num_requests_total: int
    prompt_tokens_total: int
    generation_tokens_total: int
    runners: dict[str, Rows]


class ServerInfo(msgspec.Struct):
    collectives: list[Collective]
    internal_states: list[GroupTotals]


class GroupLoad(msgspec.Struct):
    """One attention group's work in one load test."""

    dp_rank: int
    requests: int
    prompt_tokens: int
    output_tokens: int
    runners: dict[str, Rows]

    @classmethod
    def between(cls, before: GroupTotals, after: GroupTotals) -> Self:
        runners = {}
        for name, rows in after.runners.items():
            old = before.runners.get(name, Rows())
            runners[name] = Rows(rows.real_rows - old.real_rows, rows.padded_rows - old.padded_rows)
        return cls(
            after.dp_rank,
            after.num_requests_total - before.num_requests_total,
            after.prompt_tokens_total - before.prompt_tokens_total,
            after.generation_tokens_total - before.generation_tokens_total,
            runners,
        )


class Point(msgspec.Struct):
    load: Load
    summary: Summary
    groups: list[GroupLoad] = []
    padding_waste: dict[str, float] = {}  # By runner.
    in_process_tokens_per_s: float | None = None
    share_of_in_process: float | None = None


class Configuration(msgspec.Struct):
    name: str
    flags: list[str]
    log: str
    collectives: list[Collective] = []
    points: list[Point] = []
    error: str | None = None


def padding_waste(groups: Sequence[GroupLoad]) -> dict[str, float]:
    """For each runner that replayed a graph, the share of its rows that were padding."""
    real, padded = Counter[str](), Counter[str]()
    for group in groups:
        for name, rows in group.runners.items():
            real[name] += rows.real_rows
            padded[name] += rows.padded_rows
    return {name: 1 - real[name] / total for name, total in padded.items() if total}


def print_collectives(collectives: Sequence[Collective]) -> None:
    rows = [
        (c.op, str(c.ranks), f"{c.rows:,}", f"{c.bytes:,}", f"{c.ms:,.3f}", f"{c.gb_per_s:,.3f}")
        for c in collectives
    ]
    if rows:
        print_table(("collective", "ranks", "rows", "bytes", "ms", "GB/s"), rows)


def _cells(point: Point) -> dict[str, str]:
    summary = point.summary
    return {
        "load": str(point.load),
        "failed": f"{summary.requests - summary.completed:,}",
        "requests\na second": number(summary.requests_per_s, ",.2f"),
        "goodput\na second": number(summary.goodput_per_s, ",.2f"),
        "output\ntokens/s": number(summary.output_tokens_per_s, ",.0f"),
        "in process\ntokens/s": number(point.in_process_tokens_per_s, ",.0f"),
        "share of\nin process": number(point.share_of_in_process, ".1%"),
        "first token, ms\np50 / p90 / p99": " / ".join(milliseconds(summary.first_token_ms)),
        "inter-token, ms\np50 / p90 / p99": " / ".join(milliseconds(summary.inter_token_ms)),
        "output tokens\nby group": " / ".join(f"{g.output_tokens:,}" for g in point.groups) or "-",
        "padding": ", ".join(f"{k} {v:.0%}" for k, v in point.padding_waste.items()) or "-",
    }


def print_sweep(configurations: Sequence[Configuration]) -> None:
    rows = [{"server": each.name, **_cells(p)} for each in configurations for p in each.points]
    if rows:
        headings = [heading for heading in rows[0] if any(row[heading] != "-" for row in rows)]
        print()
        print_table(headings, [[row[heading] for heading in headings] for row in rows])
    print()
    for each in configurations:
        for point in each.points:
            for remark in remarks(point.summary):
                print(f"{each.name}, {point.load}: {remark}")
        if each.error:
            print(f"{each.name} failed: {each.error} (log: {each.log})")
