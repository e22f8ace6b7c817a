"""The attending warpgroups of `hopper_latent_prefill`, and the shared memory that they read.

A job's key blocks come last first, so that only its first turns need a mask. Each turn's softmax
runs while the tensor cores multiply the previous turn's weights by its values.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from model_executor.kernels.reference.latent_prefill import KEY_BLOCK, TILE_TOKENS
from model_executor.kernels.triton.lazy_softmax import raise_peak, rescale
from model_executor.kernels.triton.softmax import NO_SCORE

NOPE, ROPE, VALUE = gl.constexpr(128), gl.constexpr(64), gl.constexpr(128)
ROWS, KEYS = gl.constexpr(TILE_TOKENS // 2), gl.constexpr(KEY_BLOCK)
JOB_FIELDS = gl.constexpr(8)

MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
OPERAND = gl.constexpr(gl.DotOperandLayout(0, MMA.value, 2))
BY_ROW = gl.constexpr(gl.SliceLayout(1, MMA.value))
BY_COLUMN = gl.constexpr(gl.SliceLayout(0, MMA.value))
IN_EVERY_THREAD = gl.constexpr(gl.BlockedLayout([JOB_FIELDS.value], [32], [4], [0]))
# Each warp keeps its rows of `MMA`, but a thread has 16 adjacent bytes to store.
FOR_STORING = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], [8, 0], [0, 32], [0, 64]],
        lane_bases=[[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[ROWS.value, VALUE.value],
    )
)


class Ring(NamedTuple):
    """The barriers of two stages. The loader signals `full`, and the readers signal `free`."""

    full: Any
    free: Any


class Buffers(NamedTuple):
    """Queries and jobs have a stage for each warpgroup. Keys and values alternate theirs."""

    query_nope: Any  # [2, ROWS, NOPE]
    query_rope: Any  # [2, ROWS, ROPE]
    jobs: Any  # [2, JOB_FIELDS]
    key_nope: Any  # [2, KEYS, NOPE]
    key_rope: Any  # [2, KEYS, ROPE]
    value: Any  # [2, KEYS, VALUE]
    query_ring: Ring
    key_ring: Ring
    value_ring: Ring


@gluon.jit
def phase_of(turn):
    """`turn` counts a program's key blocks, over all of its jobs."""
    return (turn >> 1) & 1


@gluon.jit
def _await(ring, turn):
    mbarrier.wait(ring.full.index(turn & 1), phase_of(turn))


@gluon.jit
def _release(ring, turn):
    mbarrier.arrive(ring.free.index(turn & 1))


@gluon.jit
def _field(job, INDEX: gl.constexpr):
    return gl.sum(gl.where(gl.arange(0, JOB_FIELDS, IN_EVERY_THREAD) == INDEX, job, 0), 0)


@gluon.jit
def _start_scores(buffers, turn, HALF: gl.constexpr):
    # The queries stay in shared memory. In registers they are no faster, and ptxas 12.8 has been
    # seen to overwrite a register operand that a loop reuses.
    _await(buffers.key_ring, turn)
    key_nope = buffers.key_nope.index(turn & 1).permute((1, 0))
    key_rope = buffers.key_rope.index(turn & 1).permute((1, 0))
    scores = gl.zeros([ROWS, KEYS], gl.float32, MMA)
    scores = warpgroup_mma(
        buffers.query_nope.index(HALF), key_nope, scores, use_acc=False, is_async=True
    )
    return warpgroup_mma(buffers.query_rope.index(HALF), key_rope, scores, is_async=True)


@gluon.jit
def _weigh(scores, peak, total, scale, last_visible, needs_mask):
    """A step of the running softmax. `last_visible` counts from the block's first key."""
    if needs_mask:
        # Only bits 1 and 2 of a column depend on the thread, so the left side is a constant.
        columns = gl.arange(0, KEYS, BY_COLUMN)[None, :]
        visible = (columns & (KEYS - 7)) <= last_visible[:, None] - (columns & 6)
        scores = gl.where(visible, scores, float("-inf"))
    new_peak, decay = raise_peak(peak, gl.max(scores, 1) * scale)
    weights = gl.exp2(scores * scale - new_peak[:, None])
    return weights, new_peak, total * decay + gl.sum(weights, 1), decay


@gluon.jit
def _pack(weights, buffers):
    """Round each pair into one int32. A loop would carry 16-bit values apart, and repack them."""
    if buffers.value.dtype == gl.bfloat16:
        code: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $3, $2; mov.b32 $1, 0;"
    else:
        code: gl.constexpr = "cvt.rn.f16x2.f32 $0, $3, $2; mov.b32 $1, 0;"  # type: ignore[no-redef]
    return gl.inline_asm_elementwise(code, "=r,=r,r,r", [weights], gl.int32, is_pure=True, pack=2)


@gluon.jit
def _start_weighted_sum(packed, weighted, buffers, turn):
    weights = gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r,r", [packed], buffers.value.dtype, is_pure=True, pack=2
    )
    weights = gl.convert_layout(weights, OPERAND)
    _await(buffers.value_ring, turn)
    return warpgroup_mma(weights, buffers.value.index(turn & 1), weighted, is_async=True), weights


@gluon.jit
def _attend(buffers, turn, key_count, diagonal, scale, HALF: gl.constexpr):
    """One job, whose first token is at the position of key `diagonal`."""
    last_visible = gl.minimum(diagonal + gl.arange(0, ROWS, BY_ROW), key_count - 1)
    seen_by_all = gl.minimum(diagonal + 1, key_count)
    key = (key_count - 1) // KEYS * KEYS
    peak = gl.full([ROWS], NO_SCORE, gl.float32, BY_ROW)
    total = gl.zeros([ROWS], gl.float32, BY_ROW)
    weighted = gl.zeros([ROWS, VALUE], gl.float32, MMA)

    scores = warpgroup_mma_wait(0, deps=[_start_scores(buffers, turn, HALF)])
    _release(buffers.key_ring, turn)
    weights, peak, total, decay = _weigh(scores, peak, total, scale, last_visible - key, True)
    packed = _pack(weights, buffers)
    for _ in range(key // KEYS):
        key -= KEYS
        pending_scores = _start_scores(buffers, turn + 1, HALF)
        pending_sum, operand = _start_weighted_sum(packed, weighted, buffers, turn)
        scores = warpgroup_mma_wait(1, deps=[pending_scores])
        _release(buffers.key_ring, turn + 1)
        weights, peak, total, decay = _weigh(
            scores, peak, total, scale, last_visible - key, key + KEYS > seen_by_all
        )
        # This returns at once. Its branch keeps ptxas from moving the next wait above the softmax.
        _await(buffers.value_ring, turn)
        weighted, operand = warpgroup_mma_wait(0, deps=[pending_sum, operand])
        _release(buffers.value_ring, turn)
        packed = _pack(weights, buffers)
        weighted = rescale(weighted, decay)
        turn += 1
    mbarrier.arrive(buffers.query_ring.free.index(HALF))
    pending_sum, operand = _start_weighted_sum(packed, weighted, buffers, turn)
    weighted, operand = warpgroup_mma_wait(0, deps=[pending_sum, operand])
    _release(buffers.value_ring, turn)
    return weighted, peak, total, turn + 1


@gluon.jit
def _store(
    weighted, peak, total, out_ptr, log_sum_ptr, tokens, resumes,
    OUT_STRIDE: gl.constexpr, LOG_SUM_STRIDE: gl.constexpr,
):  # fmt: skip
    """If the job `resumes`, its result is merged with that of the earlier KV chunks."""
    rows = gl.arange(0, ROWS, BY_ROW)
    present, log_sums = rows < tokens, log_sum_ptr + rows * LOG_SUM_STRIDE
    if resumes:
        cells = rows[:, None] * OUT_STRIDE + gl.arange(0, VALUE, BY_COLUMN)[None, :]
        earlier = gl.load(out_ptr + cells, present[:, None], 0.0).to(gl.float32)
        earlier_log_sum = gl.load(log_sums, present, 0.0)
        new_peak = gl.maximum(peak, earlier_log_sum)
        decay, earlier_total = gl.exp2(peak - new_peak), gl.exp2(earlier_log_sum - new_peak)
        weighted = weighted * decay[:, None] + earlier * earlier_total[:, None]
        peak, total = new_peak, total * decay + earlier_total
    result = (weighted * (1 / total)[:, None]).to(out_ptr.dtype.element_ty)
    stored_rows = gl.arange(0, ROWS, gl.SliceLayout(1, FOR_STORING))[:, None]
    columns = gl.arange(0, VALUE, gl.SliceLayout(0, FOR_STORING))[None, :]
    targets = out_ptr + stored_rows * OUT_STRIDE + columns
    gl.store(targets, gl.convert_layout(result, FOR_STORING), stored_rows < tokens)
    gl.store(log_sums, peak + gl.log2(total), present)


@gluon.jit
def _next_job(buffers, jobs_done, HALF: gl.constexpr):
    mbarrier.wait(buffers.query_ring.full.index(HALF), jobs_done & 1)
    return buffers.jobs.index(HALF).load(IN_EVERY_THREAD)


@gluon.jit
def attend_jobs(
    buffers, out_ptr, log_sum_ptr, scale,
    OUT_STRIDE: gl.constexpr, LOG_SUM_STRIDE: gl.constexpr, HALF: gl.constexpr,
):  # fmt: skip
    """One warpgroup's `HALF` of each tile.

    A job's fields are: keys, first key's position, diagonal, first token, tokens and head.
    """
    jobs_done = 0
    turn = 0
    job = _next_job(buffers, jobs_done, HALF)
    while _field(job, 0) > 0:
        weighted, peak, total, turn = _attend(
            buffers, turn, _field(job, 0), _field(job, 2), scale, HALF
        )
        token, head = _field(job, 3).to(gl.int64), _field(job, 5)
        _store(
            weighted, peak, total,
            out_ptr=out_ptr + token * OUT_STRIDE + head * VALUE,
            log_sum_ptr=log_sum_ptr + token * LOG_SUM_STRIDE + head,
            tokens=_field(job, 4), resumes=_field(job, 1) > 0,
            OUT_STRIDE=OUT_STRIDE, LOG_SUM_STRIDE=LOG_SUM_STRIDE,
        )  # fmt: skip
        jobs_done += 1
        job = _next_job(buffers, jobs_done, HALF)
