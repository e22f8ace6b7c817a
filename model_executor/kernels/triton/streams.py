"""Mixes the residual streams in two launches, which together read them twice and write them once.

The first adds a block's output, and multiplies the new streams by the next gate while L2 holds
them. The second sums those partial products, and collapses the streams. The tiles are the same for
any number of rows, so a row's result does not depend on its batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.kernels.compressed import StreamGate
from model_executor.kernels.triton.blocks import block_for
from model_executor.kernels.triton.launching import await_inputs, launch_options

BLOCK_ROWS, PART_COLUMNS = 32, 64
SPREADING_WARPS, SPREADING_STAGES, COLLAPSING_WARPS = 4, 3, 8


@triton.jit
def _update_streams(
    branch_ptr, streams_ptr, mixing_ptr, numbers, columns, row_count,
    PARTIALS: tl.constexpr, STREAMS: tl.constexpr, HIDDEN: tl.constexpr,
):  # fmt: skip
    rows, present = numbers[:, None], numbers < row_count
    inside = present[:, None] & (columns < HIDDEN)
    cells = streams_ptr + rows * STREAMS * HIDDEN + columns
    old, branch = (), tl.zeros(cells.shape, tl.float32)
    for stream in tl.static_range(STREAMS):
        old += (tl.load(cells + stream * HIDDEN, inside, 0.0),)  # type: ignore[assignment]
    for partial in tl.static_range(PARTIALS):
        own = branch_ptr + (rows * PARTIALS + partial) * HIDDEN + columns
        branch += tl.load(own, inside, 0.0).to(tl.float32)
    for stream in tl.static_range(STREAMS):
        # These pointers have one dimension, or a thread would load a weight for each column.
        weights = mixing_ptr + numbers * (1 + STREAMS) * STREAMS + stream
        total = branch * tl.load(weights, present, 0.0)[:, None]
        for other in tl.static_range(STREAMS):
            weight = tl.load(weights + (1 + other) * STREAMS, present, 0.0)
            total += weight[:, None] * old[other].to(tl.float32)
        tl.store(cells + stream * HIDDEN, total, inside)


@triton.jit(do_not_specialize=["row_count"])
def _spread_streams(
    branch_ptr, streams_ptr, mixing_ptr, matrix_ptr, sums_ptr, row_count,
    PARTIALS: tl.constexpr, STREAMS: tl.constexpr, HIDDEN: tl.constexpr, GATES: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_ROWS: tl.constexpr, PART_COLUMNS: tl.constexpr,
    BLOCK_GATES: tl.constexpr,
):  # fmt: skip
    """Update one part of the columns of some rows. `branch` is [rows, PARTIALS, HIDDEN].

    `sums` is [rows, parts, BLOCK_GATES]: the products with the gate, and then the sum of squares.
    """
    await_inputs()
    part, gates = tl.program_id(0), tl.arange(0, BLOCK_GATES)
    numbers = tl.program_id(1).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    rows, present = numbers[:, None], numbers[:, None] < row_count
    columns = (part * PART_COLUMNS + tl.arange(0, PART_COLUMNS))[None, :]
    if PARTIALS > 0:
        _update_streams(
            branch_ptr, streams_ptr, mixing_ptr, numbers, columns, row_count,
            PARTIALS, STREAMS, HIDDEN,
        )  # fmt: skip
        # The new streams are read back from L2. If the dot took them from registers, Triton would
        # repeat the update in the dot's layout, and spill.
        tl.debug_barrier()
    products = tl.zeros([BLOCK_ROWS, BLOCK_GATES], tl.float32)
    squares = tl.zeros([BLOCK_ROWS, PART_COLUMNS], tl.float32)
    for stream in range(STREAMS):
        cells = streams_ptr + (rows * STREAMS + stream) * HIDDEN + columns
        new = tl.load(cells, present & (columns < HIDDEN), 0.0).to(tl.float32)
        weights = matrix_ptr + (gates[:, None] * STREAMS + stream) * HIDDEN + columns
        matrix = tl.load(weights, (gates[:, None] < GATES) & (columns < HIDDEN), 0.0)
        products = tl.dot(new, tl.trans(matrix), products, input_precision=PRECISION)
        squares += new * new
    sums = tl.where(gates[None, :] == GATES, tl.sum(squares, 1)[:, None], products)
    targets = sums_ptr + (rows * tl.num_programs(0) + part) * BLOCK_GATES + gates[None, :]
    tl.store(targets, sums, present)


@triton.jit
def _gate_logits(parts, has_part, gates, gain, scale_ptr, bias_ptr):
    """`parts` points to each part's sums, and `gates` says which of them to add up."""
    sums = tl.sum(tl.load(parts[:, None] + gates[None, :], has_part[:, None], 0.0), 0)
    return sums * gain * tl.load(scale_ptr) + tl.load(bias_ptr + gates)


@triton.jit
def _balance(logits, eps, ITERATIONS: tl.constexpr):
    """Sinkhorn's iteration, which brings the sum of every row and column near to 1."""
    pairs = tl.exp(logits - tl.max(logits, 1)[:, None])
    pairs = pairs / tl.sum(pairs, 1)[:, None] + eps
    pairs /= tl.sum(pairs, 0)[None, :] + eps
    for _ in range(ITERATIONS - 1):
        pairs /= tl.sum(pairs, 1)[:, None] + eps
        pairs /= tl.sum(pairs, 0)[None, :] + eps
    return pairs


@triton.jit
def _collapse_streams(
    streams_ptr, sums_ptr, bias_ptr, scales_ptr, norm_ptr, mixing_ptr, out_ptr, eps, norm_eps,
    STREAMS: tl.constexpr, HIDDEN: tl.constexpr, GATES: tl.constexpr, PARTS: tl.constexpr,
    ITERATIONS: tl.constexpr, BLOCK_GATES: tl.constexpr, BLOCK_PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """For one row, program 0 writes the block's input, and any other writes the next mixing."""
    await_inputs()
    row, streams = tl.program_id(0).to(tl.int64), tl.arange(0, STREAMS)
    parts = sums_ptr + (row * PARTS + tl.arange(0, BLOCK_PARTS)) * BLOCK_GATES
    has_part = tl.arange(0, BLOCK_PARTS) < PARTS
    gain = tl.rsqrt(tl.sum(tl.load(parts + GATES, has_part, 0.0)) / (STREAMS * HIDDEN) + norm_eps)
    if tl.program_id(1) == 0:
        reading = tl.sigmoid(_gate_logits(parts, has_part, streams, gain, scales_ptr, bias_ptr))
        columns = tl.arange(0, BLOCK)
        collapsed = tl.zeros([BLOCK], tl.float32)
        for stream in tl.static_range(STREAMS):
            cells = streams_ptr + (row * STREAMS + stream) * HIDDEN + columns
            weight = tl.sum(tl.where(streams == stream, reading, 0.0)) + eps
            collapsed += weight * tl.load(cells, columns < HIDDEN, 0.0).to(tl.float32)
        collapsed *= tl.rsqrt(tl.sum(collapsed * collapsed) / HIDDEN + norm_eps)
        collapsed *= tl.load(norm_ptr + columns, columns < HIDDEN).to(tl.float32)
        tl.store(out_ptr + row * HIDDEN + columns, collapsed, columns < HIDDEN)
    else:
        mixing = mixing_ptr + row * (1 + STREAMS) * STREAMS
        writing = _gate_logits(parts, has_part, STREAMS + streams, gain, scales_ptr + 1, bias_ptr)
        tl.store(mixing + streams, 2 * tl.sigmoid(writing))
        pairs = 2 * STREAMS + tl.arange(0, STREAMS * STREAMS)
        logits = _gate_logits(parts, has_part, pairs, gain, scales_ptr + 2, bias_ptr)
        balanced = _balance(logits.reshape(STREAMS, STREAMS), eps, ITERATIONS)
        tl.store(mixing + (1 + streams[:, None]) * STREAMS + streams[None, :], balanced)


def mix_streams(branch: Tensor | None, streams: Tensor, mixing: Tensor, gate: StreamGate) -> Tensor:
    """`branch` may be split-K partials."""
    assert branch is None or branch.is_contiguous()
    (rows, count, hidden), gates = streams.shape, len(gate.bias)
    parts, block_gates = ceil_div(hidden, PART_COLUMNS), block_for(gates + 1, at_least=16)
    sums, out = mixing.new_empty(rows, parts, block_gates), streams.new_empty(rows, hidden)
    _spread_streams[(parts, ceil_div(rows, BLOCK_ROWS))](
        branch_ptr=branch, streams_ptr=streams, mixing_ptr=mixing, matrix_ptr=gate.matrix,
        sums_ptr=sums, row_count=rows,
        PARTIALS=0 if branch is None else branch.shape[1:-1].numel(), STREAMS=count, HIDDEN=hidden,
        GATES=gates, PRECISION="ieee" if streams.dtype == torch.float32 else "tf32",
        BLOCK_ROWS=BLOCK_ROWS, PART_COLUMNS=PART_COLUMNS,
        BLOCK_GATES=block_gates,
        num_warps=SPREADING_WARPS, num_stages=SPREADING_STAGES, **launch_options(overlap=True),
    )  # fmt: skip
    _collapse_streams[(rows, 1 if gates == count else 2)](
        streams_ptr=streams, sums_ptr=sums, bias_ptr=gate.bias, scales_ptr=gate.scales,
        norm_ptr=gate.norm, mixing_ptr=mixing, out_ptr=out, eps=gate.eps, norm_eps=gate.norm_eps,
        STREAMS=count, HIDDEN=hidden, GATES=gates, PARTS=parts, ITERATIONS=gate.iterations,
        BLOCK_GATES=block_gates, BLOCK_PARTS=block_for(parts), BLOCK=block_for(hidden),
        num_warps=COLLAPSING_WARPS, **launch_options(overlap=True),
    )  # fmt: skip
    return out
