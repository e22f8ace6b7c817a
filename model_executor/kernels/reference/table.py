"""Reading a step's inputs from the request table, and writing its results back."""

import torch
from torch import Tensor

from model_executor import table_layout as layout
from model_executor.batch import Tokens
from scheduler.step_plan import PADDING_ROW


def prepare_tokens(
    table: Tensor, rows: Tensor, ids: Tensor | None, positions: Tensor | None, page_size: int
) -> Tokens:
    """Each token's id, position and cache slot. What is None or FROM_TABLE is read from its row."""

    def resolve(given: Tensor | None, column: int) -> Tensor:
        stored = table[:, column].index_select(0, rows)
        return stored if given is None else torch.where(given == layout.FROM_TABLE, stored, given)

    positions = resolve(positions, layout.LENGTH)
    pages = table[rows, layout.PAGES + positions // page_size]
    slots = pages * page_size + positions % page_size
    return Tokens(resolve(ids, layout.LAST_TOKEN), positions, slots)


def advance(table: Tensor, rows: Tensor, positions: Tensor, sampled: Tensor) -> None:
    """Make each sampled token the next input of its row. The padding row never moves."""
    real = rows != PADDING_ROW
    table[rows[real], layout.LENGTH] = positions[real] + 1
    table[rows[real], layout.LAST_TOKEN] = sampled[real]
