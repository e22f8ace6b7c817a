"""The gated delta rule for prefill, a block of tokens at a time, on tensor cores.

Let a block start from the state S, with unit queries Q and keys K, and values V. Let g be each
token's log decay summed from the block's start, and D[i, j] = exp(g[i] - g[j]) for j ≤ i. The
tokens' changes U, which the rule finds one after another, solve one triangular system:

    (I + β (K Kᵀ ⊙ D, below the diagonal)) U = β (V - exp(g) K S)
    out = exp(g) Q S + (Q Kᵀ ⊙ D) U
    S = exp(g[last]) S + (exp(g[last] - g) K)ᵀ U

The first kernel inverts that system, and needs no state, so all blocks run at once. The second
carries S from block to block.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.kernels.gpu import current_gpu
from model_executor.kernels.interface import DeltaBlocks, DeltaInputs, DeltaState
from model_executor.kernels.triton.attention_tilings import LARGE_TILE_BYTES
from model_executor.kernels.triton.blocks import block_for
from model_executor.kernels.triton.delta_tokens import NO_SNAPSHOT, UNIT_EPS, log_decay
from model_executor.kernels.triton.launching import launch_options
from model_executor.specs.delta_net import BLOCK_TOKENS

# A head's value columns are independent, so programs of this many fill a GPU with one request.
SCANNED_VALUES = 32
# What the scan multiplies each token's row by: its query's Q S, its key's K S, and its change.
QUERY_GAIN, KEY_GAIN, CHANGE_GAIN, BLOCK_DECAY, GAIN_KINDS = map(tl.constexpr, range(5))


@triton.jit
def _dot(left, right, total=None):
    """Float32 tiles take three TF32 products. Exact ones of this size take minutes to compile."""
    return tl.dot(left, right, total, input_precision="tf32x3")


@triton.jit
def _invert(below, SIZE: tl.constexpr, PRECISION: tl.constexpr):
    """The inverse of I + `below`, which is zero from the diagonal up.

    It doubles the size of the inverted diagonal blocks. A power series would cancel badly.
    """
    rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where(rows ^ columns == 1, -below, 0.0))
    for level in tl.static_range(1, SIZE.bit_length() - 1):
        corners = tl.where((rows ^ columns) >> level == 1, below, 0.0)
        left = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(left, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _solve_blocks(
    query_ptr, key_ptr, strength_ptr, time_step_ptr, log_rate_ptr, time_bias_ptr,
    starts_ptr, lengths_ptr, solver_ptr, scores_ptr, gains_ptr,
    QKV_STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr, HEADS: tl.constexpr,
    SHARING: tl.constexpr, KEY: tl.constexpr, BLOCK_KEY: tl.constexpr, SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Prepare one block of one head. `delta_by_block` has the shapes."""
    head, block = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    rows, keys = tl.arange(0, SIZE), tl.arange(0, BLOCK_KEY)[None, :]
    tokens = (tl.load(starts_ptr + block) + rows).to(tl.int64)
    present = rows < tl.load(lengths_ptr + block)
    key_cells = tokens[:, None] * QKV_STRIDE + head // SHARING * KEY + keys
    query = tl.load(query_ptr + key_cells, present[:, None] & (keys < KEY), 0.0)
    key = tl.load(key_ptr + key_cells, present[:, None] & (keys < KEY), 0.0)
    # Queries and keys are never rounded again. Their norms scale the products instead.
    wide_query, wide_key = query.to(tl.float32), key.to(tl.float32)
    query_scale = tl.rsqrt(tl.sum(wide_query * wide_query, 1) + UNIT_EPS) * KEY**-0.5
    key_scale = tl.rsqrt(tl.sum(wide_key * wide_key, 1) + UNIT_EPS)

    gate_cells = tokens * GATE_STRIDE + head
    weight = tl.sigmoid(tl.load(strength_ptr + gate_cells, present, 0.0).to(tl.float32))
    time_step = tl.load(time_step_ptr + gate_cells, present, 0.0)
    logs = log_decay(time_step, tl.load(log_rate_ptr + head), tl.load(time_bias_ptr + head))
    logs = tl.where(present, logs, 0.0)
    summed, total = tl.cumsum(logs, 0), tl.sum(logs)
    is_causal = rows[:, None] >= rows[None, :]
    decays = tl.exp(tl.where(is_causal, summed[:, None] - summed[None, :], float("-inf")))
    decays *= key_scale[None, :]

    below = _dot(key, tl.trans(key)) * decays
    below = tl.where(rows[:, None] > rows[None, :], below * (weight * key_scale)[:, None], 0.0)
    scores = _dot(query, tl.trans(key)) * decays * query_scale[:, None]
    cells = (tokens[:, None] * HEADS + head) * SIZE + rows[None, :]
    tl.store(
        solver_ptr + cells, _invert(below, SIZE, PRECISION) * weight[None, :], present[:, None]
    )
    tl.store(scores_ptr + cells, scores, present[:, None])
    gains = gains_ptr + (tokens * HEADS + head) * GAIN_KINDS
    tl.store(gains + QUERY_GAIN, tl.exp(summed) * query_scale, present)
    tl.store(gains + KEY_GAIN, tl.exp(summed) * key_scale, present)
    tl.store(gains + CHANGE_GAIN, tl.exp(total - summed) * key_scale, present)
    tl.store(gains + BLOCK_DECAY, tl.exp(total), present)


@triton.jit
def _scan_blocks(
    query_ptr, key_ptr, value_ptr, request_indices_ptr, positions_ptr, snapshots_ptr,
    starts_ptr, lengths_ptr, first_blocks_ptr, solver_ptr, scores_ptr, gains_ptr, records_ptr,
    out_ptr,
    QKV_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr, RECORD: tl.constexpr, HEADS: tl.constexpr,
    SHARING: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """Carry BLOCK_VALUE columns of one head's state through one chunk's blocks."""
    head, chunk = tl.program_id(1), tl.program_id(2)
    rows, keys = tl.arange(0, SIZE), tl.arange(0, BLOCK_KEY)
    values = (tl.program_id(0) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE))[None, :]
    first_block, end_block = (
        tl.load(first_blocks_ptr + chunk),
        tl.load(first_blocks_ptr + chunk + 1),
    )
    end = tl.load(starts_ptr + end_block - 1) + tl.load(lengths_ptr + end_block - 1)
    slot = tl.load(request_indices_ptr + end - 1).to(tl.int64)
    record = records_ptr + slot * SLOT_STRIDE + head * RECORD
    cells, inside = keys[:, None] * VALUE + values, (keys < KEY)[:, None] & (values < VALUE)
    matrix = tl.load(record + cells, inside, 0.0)
    dtype = key_ptr.dtype.element_ty

    for block in range(first_block, end_block):
        start, length = tl.load(starts_ptr + block).to(tl.int64), tl.load(lengths_ptr + block)
        tokens, present = (start + rows)[:, None], (rows < length)[:, None]
        key_cells = tokens * QKV_STRIDE + head // SHARING * KEY + keys[None, :]
        query = tl.load(query_ptr + key_cells, present & (keys < KEY)[None, :], 0.0)
        key = tl.load(key_ptr + key_cells, present & (keys < KEY)[None, :], 0.0)
        has_value = present & (values < VALUE)
        value = tl.load(value_ptr + tokens * QKV_STRIDE + head * VALUE + values, has_value, 0.0)
        by_head = tokens * HEADS + head
        solver = tl.load(solver_ptr + by_head * SIZE + rows[None, :], present, 0.0)
        scores = tl.load(scores_ptr + by_head * SIZE + rows[None, :], present, 0.0)
        gains = gains_ptr + by_head * GAIN_KINDS

        rounded = matrix.to(dtype)
        recalled = _dot(key, rounded) * tl.load(gains + KEY_GAIN, present, 0.0)
        changes = _dot(solver, (value - recalled).to(dtype))
        result = _dot(query, rounded) * tl.load(gains + QUERY_GAIN, present, 0.0)
        result = _dot(scores, changes.to(dtype), result)
        tl.store(out_ptr + by_head * VALUE + values, result, has_value)
        changes *= tl.load(gains + CHANGE_GAIN, present, 0.0)
        matrix *= tl.load(gains_ptr + (start * HEADS + head) * GAIN_KINDS + BLOCK_DECAY)
        matrix = _dot(tl.trans(key), changes.to(dtype), matrix)

        snapshot = tl.load(snapshots_ptr + start + length - 1).to(tl.int64)
        if snapshot != NO_SNAPSHOT:
            copy = records_ptr + snapshot * SLOT_STRIDE + head * RECORD
            tl.store(copy + cells, matrix, inside)
            tl.store(copy + KEY * VALUE, tl.load(positions_ptr + start + length - 1) + 1)
    tl.store(record + cells, matrix, inside)
    tl.store(record + KEY * VALUE, tl.load(positions_ptr + end - 1) + 1)


def delta_by_block(
    inputs: DeltaInputs, state: DeltaState, blocks: DeltaBlocks, out: Tensor
) -> None:
    """Fill the blocks' rows of `out`, [tokens, value heads, value dim]."""
    (_, key_heads, key_dim), (tokens, heads, value_dim) = inputs.key.shape, inputs.value.shape
    # For each token and head: its row of the block's inverse times β, and of Q Kᵀ ⊙ D.
    solver, scores = out.new_empty(2, tokens, heads, BLOCK_TOKENS)
    gains = out.new_empty(tokens, heads, GAIN_KINDS.value, dtype=torch.float32)
    is_exact, block_key = out.dtype == torch.float32, block_for(key_dim, at_least=16)
    _solve_blocks[(len(blocks.starts) * heads,)](
        query_ptr=inputs.query, key_ptr=inputs.key, strength_ptr=inputs.strength,
        time_step_ptr=inputs.time_step, log_rate_ptr=inputs.log_rate,
        time_bias_ptr=inputs.time_bias, starts_ptr=blocks.starts, lengths_ptr=blocks.lengths,
        solver_ptr=solver, scores_ptr=scores, gains_ptr=gains,
        QKV_STRIDE=inputs.row_size, GATE_STRIDE=2 * heads, HEADS=heads,
        SHARING=heads // key_heads, KEY=key_dim, BLOCK_KEY=block_key, SIZE=BLOCK_TOKENS,
        # One TF32 product is finer than bfloat16, but coarser than float16, since it truncates.
        PRECISION="tf32" if out.dtype == torch.bfloat16 else "tf32x3",
        num_warps=4, **launch_options(overlap=False),
    )  # fmt: skip
    stages = 2 if current_gpu().shared_memory >= LARGE_TILE_BYTES and not is_exact else 1
    _scan_blocks[ceil_div(value_dim, SCANNED_VALUES), heads, len(blocks.first_blocks) - 1](
        query_ptr=inputs.query, key_ptr=inputs.key, value_ptr=inputs.value,
        request_indices_ptr=inputs.request_indices, positions_ptr=inputs.positions,
        snapshots_ptr=inputs.snapshots, starts_ptr=blocks.starts, lengths_ptr=blocks.lengths,
        first_blocks_ptr=blocks.first_blocks, solver_ptr=solver, scores_ptr=scores, gains_ptr=gains,
        records_ptr=state.records, out_ptr=out,
        QKV_STRIDE=inputs.row_size, SLOT_STRIDE=state.records.stride(0),
        RECORD=state.records.stride(1), HEADS=heads, SHARING=heads // key_heads, KEY=key_dim,
        VALUE=value_dim, BLOCK_KEY=block_key, BLOCK_VALUE=SCANNED_VALUES, SIZE=BLOCK_TOKENS,
        num_warps=4, num_stages=stages, **launch_options(overlap=False),
    )  # fmt: skip
