"""The gated delta rule by token, for decoding, verification and short chunks.

One program holds some columns of one head's state in registers, so a step reads and writes them
once. The kernel reads only per-token arrays, so a CUDA graph can hold it.
"""

import triton
import triton.language as tl
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.kernels.interface import DeltaInputs, DeltaState
from model_executor.kernels.reference import delta_net
from model_executor.kernels.triton.blocks import block_for
from model_executor.kernels.triton.launching import await_inputs, launch_options
from scheduler import step_plan

NO_SNAPSHOT = tl.constexpr(step_plan.NO_SNAPSHOT)
PADDING_INDEX = tl.constexpr(step_plan.PADDING_INDEX)
UNIT_EPS = tl.constexpr(delta_net.UNIT_EPS)
STATE_VALUES_A_WARP = 2048
# A head's value columns are independent. In programs of this many, some load while others store.
PROGRAM_COLUMNS = 32


@triton.jit
def log_decay(time_step, log_rate, time_bias):
    """-exp(A_log) * softplus(a + dt_bias)."""
    x = time_step.to(tl.float32) + time_bias
    small = tl.exp(-tl.abs(x))
    # For a tiny `small`, 1 + small would round away most of it.
    log1p = tl.where(small < 1e-3, small * (1 - small / 2), tl.log(1 + small))
    return -tl.exp(log_rate) * (tl.maximum(x, 0.0) + log1p)


@triton.jit
def _load_unit(cells, inside):
    x = tl.load(cells, inside, 0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) + UNIT_EPS)


@triton.jit(do_not_specialize=["count"])
def _delta_by_token(
    query_ptr, key_ptr, value_ptr, strength_ptr, time_step_ptr, log_rate_ptr, time_bias_ptr,
    request_indices_ptr, positions_ptr, snapshots_ptr, listed_ptr, records_ptr, out_ptr, count,
    QKV_STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr,
    RECORD: tl.constexpr, HEADS: tl.constexpr, SHARING: tl.constexpr, KEY: tl.constexpr,
    VALUE: tl.constexpr, PENDING: tl.constexpr, BLOCK_KEY: tl.constexpr, BLOCK_VALUE: tl.constexpr,
):  # fmt: skip
    """Run BLOCK_VALUE columns of one head over the request that starts at this token, if any."""
    await_inputs()
    parts: tl.constexpr = (VALUE + BLOCK_VALUE - 1) // BLOCK_VALUE
    part, head = tl.program_id(0) % parts, tl.program_id(0) // parts % HEADS
    first = tl.program_id(0) // (parts * HEADS)
    if listed_ptr is not None:
        first = tl.load(listed_ptr + first)
    keys, values = tl.arange(0, BLOCK_KEY), part * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)
    has_key, has_value = keys < KEY, values < VALUE
    slot = tl.load(request_indices_ptr + first)
    if slot == PADDING_INDEX:
        tl.store(out_ptr + (first.to(tl.int64) * HEADS + head) * VALUE + values, 0.0, has_value)
        return
    end = first + 1
    if listed_ptr is None:
        if tl.load(request_indices_ptr + first - 1, first > 0, -1) == slot:
            return
        while tl.load(request_indices_ptr + end, end < count, -1) == slot:
            end += 1
    certain_end = tl.maximum(end - PENDING, first + 1)

    cells, inside = keys[:, None] * VALUE + values[None, :], has_key[:, None] & has_value[None, :]
    record = records_ptr + slot.to(tl.int64) * SLOT_STRIDE + head * RECORD
    pending, position = record + KEY * VALUE + 1, tl.load(positions_ptr + first)
    stored_keys = tl.where(position > 0, KEY, 0)  # A new request ignores what its slot holds.
    matrix = tl.load(record + cells, inside & (keys < stored_keys)[:, None], 0.0)
    if PENDING > 0:
        taken = tl.load(record + KEY * VALUE, position > 0, 0.0).to(tl.int32)
        for index in range(tl.minimum(position - taken, PENDING)):
            update = pending + index * (KEY + VALUE + 1)
            old_key = tl.load(update + keys, has_key, 0.0)
            old_change = tl.load(update + KEY + values, has_value, 0.0)
            matrix *= tl.load(update + KEY + VALUE)
            matrix = tl.fma(old_key[:, None], old_change[None, :], matrix)
        tl.debug_barrier()  # Every warp must have read the pending updates before any is replaced.

    log_rate, time_bias = tl.load(log_rate_ptr + head), tl.load(time_bias_ptr + head)
    for token in range(first, end):
        row = tl.cast(token, tl.int64)
        key_cells = row * QKV_STRIDE + head // SHARING * KEY + keys
        query, key = (
            _load_unit(query_ptr + key_cells, has_key),
            _load_unit(key_ptr + key_cells, has_key),
        )
        value = tl.load(value_ptr + row * QKV_STRIDE + head * VALUE + values, has_value, 0.0)
        weight = tl.sigmoid(tl.load(strength_ptr + row * GATE_STRIDE + head).to(tl.float32))
        time_step = tl.load(time_step_ptr + row * GATE_STRIDE + head)
        decay = tl.exp(log_decay(time_step, log_rate, time_bias))

        matrix *= decay
        change = weight * (value.to(tl.float32) - tl.sum(key[:, None] * matrix, 0))
        matrix = tl.fma(key[:, None], change[None, :], matrix)
        result = tl.sum(query[:, None] * matrix, 0) * KEY**-0.5
        tl.store(out_ptr + (row * HEADS + head) * VALUE + values, result, has_value)

        length = (position + token - first + 1).to(tl.float32)
        if token == certain_end - 1:
            tl.store(record + cells, matrix, inside)
            tl.store(record + KEY * VALUE, length)
        if PENDING > 0 and token >= certain_end:
            kept = pending + (token - certain_end) * (KEY + VALUE + 1)
            tl.store(kept + keys, key, has_key)
            tl.store(kept + KEY + values, change, has_value)
            tl.store(kept + KEY + VALUE, decay)
        if snapshots_ptr is not None:
            snapshot = tl.load(snapshots_ptr + row).to(tl.int64)
            if snapshot != NO_SNAPSHOT:
                copy = records_ptr + snapshot * SLOT_STRIDE + head * RECORD
                tl.store(copy + cells, matrix, inside)
                tl.store(copy + KEY * VALUE, length)


def delta_by_token(
    inputs: DeltaInputs, state: DeltaState, tokens: int | Tensor, out: Tensor
) -> None:
    """Fill `out`, [tokens, value heads, value dim], for a count of first tokens or a list."""
    (_, key_heads, key_dim), (_, heads, value_dim) = inputs.key.shape, inputs.value.shape
    count, listed = (tokens, None) if isinstance(tokens, int) else (len(tokens), tokens)
    block_key, block_value = block_for(key_dim), block_for(value_dim)
    if not state.most_pending:  # A head's programs would race for its pending updates.
        block_value = min(block_value, PROGRAM_COLUMNS)
    _delta_by_token[(count * heads * ceil_div(value_dim, block_value),)](
        query_ptr=inputs.query, key_ptr=inputs.key, value_ptr=inputs.value,
        strength_ptr=inputs.strength, time_step_ptr=inputs.time_step, log_rate_ptr=inputs.log_rate,
        time_bias_ptr=inputs.time_bias, request_indices_ptr=inputs.request_indices,
        positions_ptr=inputs.positions, snapshots_ptr=inputs.snapshots, listed_ptr=listed,
        records_ptr=state.records, out_ptr=out, count=count,
        QKV_STRIDE=inputs.row_size, GATE_STRIDE=2 * heads,
        SLOT_STRIDE=state.records.stride(0), RECORD=state.records.stride(1), HEADS=heads,
        SHARING=heads // key_heads, KEY=key_dim, VALUE=value_dim, PENDING=state.most_pending,
        BLOCK_KEY=block_key, BLOCK_VALUE=block_value,
        num_warps=min(max(block_key * block_value // STATE_VALUES_A_WARP, 1), 16),
        **launch_options(overlap=True),
    )  # fmt: skip
