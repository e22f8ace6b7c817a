"""How many long requests a pool holds, as sliding windows give pages back, and if they did not."""

from collections.abc import Sequence

import msgspec
from rich.console import Console
from rich.table import Table

from model_executor.planning.budget import estimate_budget
from model_executor.planning.config import ExecutorConfig
from model_executor.planning.layer_tables import without_layer_tables
from scheduler.footprint import requests_fitting

LENGTHS = (1024, 8192, 32_768, 131_072)


class Capacity(msgspec.Struct):
    """The requests of one length that an attention group's pool holds at once."""

    tokens: int
    requests: int
    with_old_pages_kept: int


def capacities(config: ExecutorConfig, shares: Sequence[int], asked: int | None) -> list[Capacity]:
    """For some usual lengths, and the `asked` one. `shares` is each rank's memory, in bytes."""
    context = config.limits.context_length
    lengths = sorted({min(length, context) for length in (*LENGTHS, asked) if length})

    def counts(one: ExecutorConfig) -> list[int]:
        budgets = (estimate_budget(one, rank, share) for rank, share in enumerate(shares))
        page_count = min(budget.kv_tokens for budget in budgets) // one.limits.page_size
        return [requests_fitting(one.limits, page_count, length) for length in lengths]

    return list(map(Capacity, lengths, counts(config), counts(without_layer_tables(config))))


def print_capacities(rows: Sequence[Capacity], longest: int) -> None:
    console = Console(markup=False, highlight=False, soft_wrap=True)
    console.print(
        f"Sliding windows give their old pages back, so a request may have {longest:,} tokens."
    )
    table = Table("tokens in a request", "requests that fit a group", "with old pages kept")
    for row in rows:
        table.add_row(*(f"{figure:,}" for figure in msgspec.structs.astuple(row)))
    console.print(table)
