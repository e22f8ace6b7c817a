"""The rows of each request's last tokens, which lie in the step or in a ring."""

import triton
import triton.language as tl
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.kernels.compressed import Recent
from model_executor.kernels.triton.blocks import block_for
from model_executor.kernels.triton.convolution import NO_SNAPSHOT, keep_inputs
from model_executor.kernels.triton.launching import await_inputs, launch_options

COPIED_ROWS, COPIED_COLUMNS = 16, 1024


def recent_arguments(recent: Recent, history: int) -> dict[str, Tensor | int]:
    """For a kernel that calls `find_recent`, and looks at most `history` rows back."""
    rows, ring, request_indices, positions = recent
    return {
        "rows_ptr": rows,
        "ring_ptr": ring,
        "request_indices_ptr": request_indices,
        "positions_ptr": positions,
        "ROW_STRIDE": rows.stride(0),
        "RING_STRIDE": ring.stride(1),
        "RING": ring.shape[1],
        "BLOCK_HISTORY": block_for(history),
    }


@triton.jit
def find_recent(
    rows_ptr, ring_ptr, request_indices_ptr, token, position,
    ROW_STRIDE: tl.constexpr, RING_STRIDE: tl.constexpr, RING: tl.constexpr,
    BLOCK_HISTORY: tl.constexpr,
):  # fmt: skip
    """What `rows_back` needs: the token's row, its ring, its position and its rows in the step."""
    backs, request_index = tl.arange(0, BLOCK_HISTORY), tl.load(request_indices_ptr + token)
    is_own = tl.load(request_indices_ptr + token - backs, backs <= token, -1) == request_index
    ring = ring_ptr + request_index.to(tl.int64) * RING * RING_STRIDE
    return rows_ptr + token.to(tl.int64) * ROW_STRIDE, ring, position, tl.sum(is_own.to(tl.int32))


@triton.jit
def rows_back(
    recent, backs, ROW_STRIDE: tl.constexpr, RING_STRIDE: tl.constexpr, RING: tl.constexpr
):
    """A pointer to the row of each position that is `backs` before the token's."""
    row, ring, position, in_step = recent
    kept = ring + tl.maximum(position - backs, 0) % RING * RING_STRIDE
    return tl.where(backs < in_step, row - backs * ROW_STRIDE, kept)


@triton.jit
def _save_snapshots(
    rows_ptr, ring_ptr, request_indices_ptr, positions_ptr, snapshots_ptr,
    ROW_STRIDE: tl.constexpr, RING_STRIDE: tl.constexpr, RING: tl.constexpr,
    BLOCK_HISTORY: tl.constexpr, HISTORY: tl.constexpr, COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    await_inputs()
    token = tl.program_id(0)
    slot, position = tl.load(snapshots_ptr + token), tl.load(positions_ptr + token)
    if slot == NO_SNAPSHOT:
        return
    recent = find_recent(
        rows_ptr, ring_ptr, request_indices_ptr, token, position,
        ROW_STRIDE, RING_STRIDE, RING, BLOCK_HISTORY,
    )  # fmt: skip
    columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    count = tl.minimum(position + 1, HISTORY)
    for start in range(0, count, BLOCK_ROWS):
        backs = start + tl.arange(0, BLOCK_ROWS)
        inside = (backs < count)[:, None] & (columns < COLUMNS)
        rows = tl.load(
            rows_back(recent, backs, ROW_STRIDE, RING_STRIDE, RING)[:, None] + columns, inside
        )
        targets = ring_ptr + (slot.to(tl.int64) * RING + (position - backs) % RING) * RING_STRIDE
        tl.store(targets[:, None] + columns, rows, inside)


def keep_recent(
    recent: Recent, kv_slots: Tensor, page_size: int, snapshots: Tensor | None, history: int
) -> None:
    count, columns = recent.rows.shape
    if snapshots is not None:
        block = min(block_for(columns), COPIED_COLUMNS)
        _save_snapshots[(count, ceil_div(columns, block))](
            **recent_arguments(recent, history), snapshots_ptr=snapshots,
            HISTORY=history, COLUMNS=columns, BLOCK_ROWS=COPIED_ROWS, BLOCK=block,
            **launch_options(overlap=True),
        )  # fmt: skip
    keep_inputs(*recent, kv_slots, page_size)
