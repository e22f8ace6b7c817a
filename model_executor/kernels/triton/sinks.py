"""Attention sinks, for results that were computed without them."""

import triton
import triton.language as tl
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.kernels.triton.launching import launch_options
from model_executor.kernels.triton.softmax import LOG2_E

BLOCK = 2048


@triton.jit(do_not_specialize=["row_count"])
def _add_sinks(
    out_ptr, log_sums_ptr, sinks_ptr, row_count,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    inside, targets = rows < row_count, out_ptr + rows * DIM + tl.arange(0, DIM)[None, :]
    sinks = tl.load(sinks_ptr + rows % HEADS) * LOG2_E
    kept = 1 / (1 + tl.exp2(sinks - tl.load(log_sums_ptr + rows, inside, 0.0)))
    tl.store(targets, tl.load(targets, inside) * kept, inside)


def add_sinks(out: Tensor, log_sums: Tensor, sinks: Tensor) -> None:
    """Scale `out`, [tokens, heads, dim], by the share of its softmax that `sinks`, [heads], leave.

    `log_sums`, [tokens, heads], is in base 2, and dim is a power of two.
    """
    tokens, heads, dim = out.shape
    _add_sinks[(ceil_div(out.numel(), BLOCK),)](
        out_ptr=out, log_sums_ptr=log_sums, sinks_ptr=sinks, row_count=tokens * heads,
        HEADS=heads, DIM=dim, BLOCK_ROWS=BLOCK // dim, **launch_options(overlap=False),
    )  # fmt: skip
