"""Divides the layers among page tables, so that those with a sliding window can give pages back.

All tables draw equal pages from one pool. A table's layers have one window, and lie side by side in
each of its pages. docs/architecture.md explains the design.
"""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, compress
from typing import NamedTuple

from msgspec.structs import replace

from distributed.topology import Placement, round_up
from model_executor.planning.config import ExecutorConfig
from model_executor.specs.block import PagedState

# Each table costs a row of the request table, and its own planning of each step's attention.
MOST_TABLES = 16


class PlacedState(NamedTuple):
    state: PagedState
    table: int
    offset: int  # The values for each token that its table's earlier states take.


class PageLayout(NamedTuple):
    """Where one rank keeps each paged state."""

    models: list[list[PlacedState]]
    width: int  # A page's values for each token.

    @classmethod
    def of(cls, config: ExecutorConfig, placement: Placement) -> "PageLayout":
        used, models = Counter[int](), list[list[PlacedState]]()
        tables = iter(config.layer_tables)
        for states in _states(config, placement):
            models.append([])
            for state in states:
                table = next(tables, 0)
                models[-1].append(PlacedState(state, table, used[table]))
                used[table] += state.width
        width = max(used.values(), default=0)
        if len(used) > 1:  # The kernels count the stride between pages in heads.
            dims = (one.state.key_dim for placed in models for one in placed)
            width = round_up(width, math.lcm(*dims))
        return cls(models, width)


def with_layer_tables(config: ExecutorConfig) -> ExecutorConfig:
    """`config` with layer tables, if its models have windows that a request can outgrow."""
    context = config.limits.context_length
    by_model = _states(config, config.topology.placement(0))  # Rank 0 holds the most of any split.
    states = [state for own in by_model for state in own]
    windows = [one.window if (one.window or context) < context else None for one in states]
    widths = [state.width for state in states]
    # Windows that cannot fill a table would cost more in padding than they give back.
    if sum(compress(widths, windows)) * MOST_TABLES <= sum(widths):
        return config
    if not all(state.value_dim for state in states):  # A latent cache's kernels read only table 0.
        return config
    groups = [
        [width for width, own in zip(widths, windows, strict=True) if own == window]
        for window in dict.fromkeys(windows)
    ]
    sizes = {max(size, *widths) for group in groups for size in accumulate(group)}
    packings = (_pack(widths, windows, size) for size in sorted(sizes))
    best = min(
        (one for one in packings if len(one.windows) <= max(MOST_TABLES, len(groups))),
        key=lambda one: (round(one.overhead, 2), len(one.windows)),
    )
    limits = replace(config.limits, table_windows=tuple(best.windows))
    return replace(config, limits=limits, layer_tables=tuple(best.tables))


def without_layer_tables(config: ExecutorConfig) -> ExecutorConfig:
    """`config` with every layer keeping all of its pages."""
    return replace(config, limits=replace(config.limits, table_windows=()), layer_tables=())


class _Packing(NamedTuple):
    windows: list[int | None]  # By table.
    tables: list[int]  # By state.
    overhead: float  # The pages' size over what they hold, for the requests that fare worst.


def _pack(widths: Sequence[int], windows: Sequence[int | None], size: int) -> _Packing:
    """Put each state in the first table of its window that has room, in pages of `size`."""
    table_windows, room, tables = list[int | None](), list[int](), list[int]()
    for width, window in zip(widths, windows, strict=True):
        fitting = (i for i, own in enumerate(table_windows) if own == window and room[i] >= width)
        if (index := next(fitting, len(room))) == len(room):
            table_windows.append(window)
            room.append(size)
        room[index] -= width
        tables.append(index + 1)
    # A short request holds pages of every table, and a long one mostly of those with no window.
    kept = [spare for spare, window in zip(room, table_windows, strict=True) if window is None]
    overhead = max(size / (size - sum(spares) / len(spares)) for spares in (room, kept or room))
    return _Packing(table_windows, tables, overhead)


def _states(config: ExecutorConfig, placement: Placement) -> list[list[PagedState]]:
    return [model.spec.paged_states(placement) for model in config.models]
