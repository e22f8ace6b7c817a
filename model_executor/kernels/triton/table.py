"""Reading a step's inputs from the request table, and writing its results back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_executor import table_layout as layout
from model_executor.batch import Tokens
from model_executor.kernels.triton.blocks import ceil_div
from scheduler import step_plan

LENGTH = tl.constexpr(layout.LENGTH)
LAST_TOKEN = tl.constexpr(layout.LAST_TOKEN)
PAGES = tl.constexpr(layout.PAGES)
FROM_TABLE = tl.constexpr(layout.FROM_TABLE)
PADDING_ROW = tl.constexpr(step_plan.PADDING_ROW)
BLOCK = 256


@triton.jit
def _given_or_stored(given_ptr, stored_ptrs, tokens, inside):
    value = tl.load(stored_ptrs, inside, 0)
    if given_ptr is not None:
        given = tl.load(given_ptr + tokens, inside, 0)
        value = tl.where(given == FROM_TABLE, value, given)
    return value


@triton.jit(do_not_specialize=["count", "table_stride"])
def _prepare_tokens(
    table_ptr, rows_ptr, given_ids_ptr, given_positions_ptr, ids_ptr, positions_ptr, slots_ptr,
    count, table_stride, PAGE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < count
    rows = table_ptr + tl.load(rows_ptr + tokens, inside, 0) * table_stride
    ids = _given_or_stored(given_ids_ptr, rows + LAST_TOKEN, tokens, inside)
    positions = _given_or_stored(given_positions_ptr, rows + LENGTH, tokens, inside)
    pages = tl.load(rows + PAGES + positions // PAGE, inside, 0)
    tl.store(ids_ptr + tokens, ids, inside)
    tl.store(positions_ptr + tokens, positions, inside)
    tl.store(slots_ptr + tokens, pages * PAGE + positions % PAGE, inside)


def prepare_tokens(
    table: Tensor, rows: Tensor, ids: Tensor | None, positions: Tensor | None, page_size: int
) -> Tokens:
    tokens = Tokens(torch.empty_like(rows), torch.empty_like(rows), torch.empty_like(rows))
    _prepare_tokens[(ceil_div(len(rows), BLOCK),)](
        table, rows, ids, positions, *tokens, len(rows), table.stride(0), page_size, BLOCK
    )
    return tokens


@triton.jit(do_not_specialize=["count", "table_stride"])
def _advance(
    table_ptr, rows_ptr, positions_ptr, sampled_ptr, count, table_stride, BLOCK: tl.constexpr
):
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rows = tl.load(rows_ptr + tokens, tokens < count, PADDING_ROW)
    real = rows != PADDING_ROW
    entries = table_ptr + rows * table_stride
    tl.store(entries + LENGTH, tl.load(positions_ptr + tokens, real) + 1, real)
    tl.store(entries + LAST_TOKEN, tl.load(sampled_ptr + tokens, real), real)


def advance(table: Tensor, rows: Tensor, positions: Tensor, sampled: Tensor) -> None:
    _advance[(ceil_div(len(rows), BLOCK),)](
        table, rows, positions, sampled, len(rows), table.stride(0), BLOCK
    )
