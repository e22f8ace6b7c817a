"""Sampling with no sort: find each row's lowest allowed score, then take a noisy argmax.

Rows branch on their own settings, so one graph serves greedy and filtered requests alike.
"""

import triton
import triton.language as tl
from torch import Tensor

from distributed.topology import ceil_div
from model_executor import table_layout as layout
from model_executor.kernels.triton.blocks import block_for
from model_executor.kernels.triton.overlap import OVERLAP, await_inputs

TEMPERATURE = tl.constexpr(layout.TEMPERATURE)
TOP_P = tl.constexpr(layout.TOP_P)
MIN_P = tl.constexpr(layout.MIN_P)
TOP_K = tl.constexpr(layout.TOP_K)
SEED_LOW = tl.constexpr(layout.SEED_LOW)
SEED_HIGH = tl.constexpr(layout.SEED_HIGH)
BANNED_UNTIL = tl.constexpr(layout.BANNED_UNTIL)
BANNED_COUNT = tl.constexpr(layout.BANNED_COUNT)
BANNED_IDS = tl.constexpr(layout.BANNED_IDS)
INF = tl.constexpr(float("inf"))
# Bisection ends long before this. The bound is for logits that are not finite.
MAX_BISECTIONS = tl.constexpr(64)
SEARCH_BLOCK = 8192
DRAW_BLOCK = 2048


@triton.jit
def _load_float(pointer):
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def _count_banned(row, position):
    return tl.where(position + 1 < tl.load(row + BANNED_UNTIL), tl.load(row + BANNED_COUNT), 0)


@triton.jit
def _load_scores(logits, row, banned, ids, VOCAB: tl.constexpr):
    scores = tl.load(logits + ids, ids < VOCAB, -INF)
    for index in range(banned):
        scores = tl.where(ids == tl.load(row + BANNED_IDS + index), -INF, scores)
    return scores


@triton.jit
def _scan(
    logits, row, banned, pivot, best, temperature,
    BY_MASS: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The count or mass of the scores above `pivot`, and the nearest score on each side of it."""
    weight = tl.zeros([BLOCK], tl.float32)
    just_above = tl.full([BLOCK], INF, tl.float32)
    just_below = tl.full([BLOCK], -INF, tl.float32)
    for start in range(0, VOCAB, BLOCK):
        scores = _load_scores(logits, row, banned, start + tl.arange(0, BLOCK), VOCAB)
        above = scores > pivot
        if BY_MASS:
            weight += tl.where(above, tl.exp((scores - best) * (1 / temperature)), 0.0)
        else:
            weight += above.to(tl.float32)
        just_above = tl.minimum(just_above, tl.where(above, scores, INF))
        just_below = tl.maximum(just_below, tl.where(above, -INF, scores))
    return tl.sum(weight), tl.min(just_above), tl.max(just_below)


@triton.jit
def _bisect(
    logits, row, banned, low, best, temperature, wanted,
    BY_MASS: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The highest score at or above which lies `wanted` count or mass."""
    high = best
    rounds = 0
    while (low < high) & (rounds < MAX_BISECTIONS):
        pivot = low + (high - low) * 0.5
        pivot = tl.where(pivot < high, pivot, low)
        weight, just_above, just_below = _scan(
            logits, row, banned, pivot, best, temperature, BY_MASS, VOCAB, BLOCK
        )
        low = tl.where(weight >= wanted, just_above, low)
        high = tl.where(weight >= wanted, high, just_below)
        rounds += 1
    return low


@triton.jit(do_not_specialize=["table_stride"])
def _find_thresholds(
    logits_ptr, table_ptr, rows_ptr, positions_ptr, thresholds_ptr, table_stride,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    await_inputs()
    index = tl.program_id(0)
    logits = logits_ptr + index.to(tl.int64) * VOCAB
    row = table_ptr + tl.load(rows_ptr + index) * table_stride
    temperature, top_k = _load_float(row + TEMPERATURE), tl.load(row + TOP_K)
    top_p, min_p = _load_float(row + TOP_P), _load_float(row + MIN_P)
    low = tl.full([], -INF, tl.float32)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        banned = _count_banned(row, tl.load(positions_ptr + index))
        lowest, highest = tl.full([BLOCK], INF, tl.float32), tl.full([BLOCK], -INF, tl.float32)
        for start in range(0, VOCAB, BLOCK):
            scores = _load_scores(logits, row, banned, start + tl.arange(0, BLOCK), VOCAB)
            lowest = tl.minimum(lowest, tl.where(scores > -INF, scores, INF))
            highest = tl.maximum(highest, scores)
        low, best = tl.min(lowest), tl.max(highest)
        if top_k > 0:
            count = top_k.to(tl.float32)
            low = _bisect(logits, row, banned, low, best, temperature, count, False, VOCAB, BLOCK)
        if top_p < 1:
            mass = tl.zeros([BLOCK], tl.float32)
            for start in range(0, VOCAB, BLOCK):
                scores = _load_scores(logits, row, banned, start + tl.arange(0, BLOCK), VOCAB)
                mass += tl.where(scores >= low, tl.exp((scores - best) * (1 / temperature)), 0.0)
            wanted = tl.sum(mass) * top_p
            low = _bisect(logits, row, banned, low, best, temperature, wanted, True, VOCAB, BLOCK)
        if min_p > 0:
            low = tl.maximum(low, tl.minimum(best + temperature * tl.log(min_p), best))
    tl.store(thresholds_ptr + index, low)


@triton.jit
def _mix(bits):
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel_noise(row, position, ids):
    first_key = _mix(tl.load(row + SEED_LOW).to(tl.uint32) ^ _mix(position.to(tl.uint32)))
    second_key = _mix(tl.load(row + SEED_HIGH).to(tl.uint32) + first_key)
    bits = _mix(_mix(ids.to(tl.uint32) ^ first_key) + second_key)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The winners have tiny `uniform`, where 1 - uniform would round, so use the series there.
    series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3)))
    return -tl.log(tl.where(uniform < 2.0**-7, series, -tl.log(1 - uniform)))


@triton.jit(do_not_specialize=["table_stride"])
def _draw_in_blocks(
    logits_ptr, table_ptr, rows_ptr, positions_ptr, thresholds_ptr, best_ptr, winners_ptr,
    table_stride, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    await_inputs()
    block, index = tl.program_id(0), tl.program_id(1)
    row = table_ptr + tl.load(rows_ptr + index) * table_stride
    position = tl.load(positions_ptr + index)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    logits = logits_ptr + index.to(tl.int64) * VOCAB
    scores = _load_scores(logits, row, _count_banned(row, position), ids, VOCAB)
    temperature = _load_float(row + TEMPERATURE)
    if temperature > 0:
        noisy = scores + temperature * _gumbel_noise(row, position, ids)
        scores = tl.where(scores >= tl.load(thresholds_ptr + index), noisy, -INF)
    best, offset = tl.max(scores, 0, return_indices=True)
    tl.store(best_ptr + index * tl.num_programs(0) + block, best)
    tl.store(winners_ptr + index * tl.num_programs(0) + block, block * BLOCK + offset)


@triton.jit
def _pick_winners(
    best_ptr, winners_ptr, out_ptr, VOCAB: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr
):
    await_inputs()
    index = tl.program_id(0)
    blocks = tl.arange(0, BLOCK)
    block = tl.argmax(tl.load(best_ptr + index * BLOCKS + blocks, blocks < BLOCKS, -INF), 0)
    # Clamped, so that NaN logits cannot produce an id outside the embedding table.
    winner = tl.load(winners_ptr + index * BLOCKS + tl.minimum(block, BLOCKS - 1))
    tl.store(out_ptr + index, tl.minimum(winner, VOCAB - 1))


def sample(logits: Tensor, table: Tensor, rows: Tensor, positions: Tensor, out: Tensor) -> None:
    count, vocab = logits.shape
    blocks = ceil_div(vocab, DRAW_BLOCK)
    thresholds, best = logits.new_empty(count), logits.new_empty(count, blocks)
    winners = out.new_empty(count, blocks)
    inputs = (logits, table, rows, positions, thresholds)
    _find_thresholds[(count,)](
        *inputs, table.stride(0), vocab, SEARCH_BLOCK, num_warps=16, launch_pdl=OVERLAP
    )
    _draw_in_blocks[(blocks, count)](
        *inputs, best, winners, table.stride(0), vocab, DRAW_BLOCK, launch_pdl=OVERLAP
    )
    _pick_winners[(count,)](
        best, winners, out, vocab, blocks, block_for(blocks), num_warps=1, launch_pdl=OVERLAP
    )
