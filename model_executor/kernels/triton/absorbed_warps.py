"""What each group of warps in `absorbed_attention` does with its share's items.

One warp loads. One warpgroup holds the query in registers and turns each block of keys into
weights. Two more each sum half of the latents' columns, since a whole result would not fit one's
registers. All of them pass over an item that is too short to have their token.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from model_executor.kernels.triton.absorbed_ring import (
    BOX,
    HALF,
    LATENT,
    LEFT,
    MATRIX,
    PLACES,
    QUARTER,
    RIGHT,
    ROPE,
    ROWS,
    STAGES,
    STRIP,
    await_place,
    await_turn,
    free_place,
    place_of,
    publish_stores,
    stage_of,
)
from model_executor.kernels.triton.gluon_compat import barrier, reinterpret, tma_load, tma_store
from model_executor.kernels.triton.lazy_softmax import raise_peak, rescale
from model_executor.kernels.triton.share_plan import (
    BLOCK_KEYS,
    END_KEY,
    FIRST_KEY,
    FIRST_TOKEN,
    ITEM_FIELDS,
    PARTIAL,
    REQUEST,
    TOKENS,
)
from model_executor.kernels.triton.softmax import NO_SCORE

SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
OPERAND = gl.constexpr(gl.DotOperandLayout(0, SCORES.value, 2))
# ptxas refuses a wider instruction in a kernel that starts with 128 registers a thread.
MIXED = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))


@gluon.jit
def own_rows(HEADS: gl.constexpr):
    """This program's token within a tile, and its first head."""
    return gl.program_id(0) // (HEADS // ROWS), gl.program_id(0) % (HEADS // ROWS) * ROWS


@gluon.jit
def _box(matrix):
    return reinterpret(matrix, matrix.dtype, [1, matrix.shape[0], matrix.shape[1]], BOX)


@gluon.jit
def _start_loading(ring, turn, SIDE: gl.constexpr):
    await_place(ring, turn, SIDE)
    loaded = (ring.left_loaded if SIDE == LEFT else ring.right_loaded).index(stage_of(turn))
    mbarrier.expect(loaded, ROWS * (HALF + SIDE * ROPE) * 2)
    return loaded


@gluon.jit
def _load_query(ring, turn, query, tail, token, head):
    for side in gl.static_range(2):
        loaded = _start_loading(ring, turn, side)
        half = ring.halves.index(place_of(turn, side))
        tma_load(query, [token, head, side * HALF], loaded, _box(half))
    tma_load(tail, [token, head, 0], loaded, _box(ring.ropes.index(stage_of(turn))))


@gluon.jit
def _load_keys(ring, turn, keys, pages_ptr, start, end_key, PAGE: gl.constexpr):
    """A block is copied in pieces, each within one page.

    Slots from `end_key` on may hold NaN, which no weight cancels. So a piece that would reach them
    is read from as much further back, where there are real keys or, before the page, zeros.
    """
    PIECE: gl.constexpr = keys.block_shape[1]
    PIECES: gl.constexpr = BLOCK_KEYS // PIECE
    STRIPS: gl.constexpr = HALF // STRIP
    halves = reinterpret(ring.halves, keys.dtype, [PLACES * STRIPS * PIECES, 1, PIECE, STRIP], BOX)
    ropes = reinterpret(ring.ropes, keys.dtype, [STAGES * PIECES, 1, PIECE, ROPE], BOX)
    pages, slots = (), ()
    for piece in gl.static_range(PIECES):
        first = start + piece * PIECE
        page = gl.load(pages_ptr + gl.minimum(first, end_key - 1) // PAGE)
        slot = first % PAGE - gl.maximum(first + PIECE - end_key, 0)
        pages += (page,)  # type: ignore[assignment]
        slots += (gl.where(first < end_key, slot, -PIECE),)  # type: ignore[assignment]
    for side in gl.static_range(2):
        loaded = _start_loading(ring, turn, side)
        for piece in gl.static_range(PIECES):
            for strip in gl.static_range(STRIPS):
                box = halves.index((place_of(turn, side) * STRIPS + strip) * PIECES + piece)
                column = side * HALF + strip * STRIP
                tma_load(keys, [pages[piece], slots[piece], column], loaded, box)
    for piece in gl.static_range(PIECES):
        box = ropes.index(stage_of(turn) * PIECES + piece)
        tma_load(keys, [pages[piece], slots[piece], LATENT], loaded, box)


@gluon.jit
def load_items(
    ring, share, query, tail, keys, table_ptr, table_stride,
    HEADS: gl.constexpr, PAGE: gl.constexpr,
):  # fmt: skip
    offset, head = own_rows(HEADS)
    items_ptr, first_item, end_item = share
    turn = 0
    for index in range(first_item, end_item):
        item = items_ptr + index * ITEM_FIELDS
        token = gl.load(item + FIRST_TOKEN) + offset
        pages_ptr = table_ptr + gl.load(item + REQUEST) * table_stride
        first_key, end_key = gl.load(item + FIRST_KEY), gl.load(item + END_KEY)
        if offset < gl.load(item + TOKENS):
            _load_query(ring, turn, query, tail, token, head)
            turn += 1
            for start in range(first_key, end_key, BLOCK_KEYS):
                _load_keys(ring, turn, keys, pages_ptr, start, end_key, PAGE)
                turn += 1


@gluon.jit
def _await_parts(ring, turn):
    """A turn's columns, in the four parts in which they are multiplied."""
    await_turn(ring.left_loaded, turn)
    await_turn(ring.right_loaded, turn)
    quarters = reinterpret(ring.halves, ring.halves.dtype, [PLACES * 2, ROWS, QUARTER], MATRIX)
    third = place_of(turn, RIGHT) * 2
    left, rope = ring.halves.index(place_of(turn, LEFT)), ring.ropes.index(stage_of(turn))
    return left, rope, quarters.index(third + 1), quarters.index(third)


@gluon.jit
def _score_block(ring, turn, query, PIECE: gl.constexpr):
    keys = _await_parts(ring, turn)
    if PIECE == 1:  # Threads copy single keys, and the tensor cores see their copies after a fence.
        fence_async_shared()
    scores = gl.zeros([ROWS, BLOCK_KEYS], gl.float32, SCORES)
    for part in gl.static_range(4):
        operand = keys[part].permute((1, 0))
        scores = warpgroup_mma(query[part], operand, scores, use_acc=part > 0, is_async=True)
    mbarrier.arrive(ring.next_scored.index(stage_of(turn - 1)))
    return warpgroup_mma_wait(0, deps=[scores])


@gluon.jit
def _hide_unseen(scores, start, end_key, end_seen, PIECE: gl.constexpr):
    """Hide the keys after the token's own, and what `_load_keys` read from further back."""
    columns = gl.arange(0, BLOCK_KEYS, gl.SliceLayout(0, SCORES))
    first = start + columns // PIECE * PIECE
    positions = start + columns - gl.maximum(first + PIECE - end_key, 0)
    return gl.where(((positions >= first) & (positions < end_seen))[None, :], scores, float("-inf"))


@gluon.jit
def weigh_items(
    ring, share, positions_ptr, log_sums_ptr, scale,
    HEADS: gl.constexpr, PIECE: gl.constexpr,
):  # fmt: skip
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SCORES)
    # The registers have no room for these parts of the query.
    query_rope = gl.allocate_shared_memory(ring.ropes.dtype, [ROWS, ROPE], MATRIX)
    query_fourth = gl.allocate_shared_memory(ring.ropes.dtype, [ROWS, QUARTER], MATRIX)
    offset, _ = own_rows(HEADS)
    items_ptr, first_item, end_item = share
    turn = 0
    for index in range(first_item, end_item):
        item = items_ptr + index * ITEM_FIELDS
        token = gl.load(item + FIRST_TOKEN) + offset
        first_key, end_key = gl.load(item + FIRST_KEY), gl.load(item + END_KEY)
        if offset < gl.load(item + TOKENS):
            end_seen = gl.minimum(gl.load(positions_ptr + token) + 1, end_key)
            left, rope, fourth, third = _await_parts(ring, turn)
            query_rope.store(rope.load(OPERAND))
            query_fourth.store(fourth.load(OPERAND))
            query = left.load(OPERAND), query_rope, query_fourth, third.load(OPERAND)
            publish_stores()
            mbarrier.arrive(ring.weighed.index(stage_of(turn)))
            turn += 1

            peak = gl.full([ROWS], NO_SCORE, gl.float32, BY_ROW)
            total = gl.zeros_like(peak)
            for start in range(first_key, end_key, BLOCK_KEYS):
                scores = _score_block(ring, turn, query, PIECE)
                if start + BLOCK_KEYS > end_seen:
                    scores = _hide_unseen(scores, start, end_key, end_seen, PIECE)
                new_peak, decay = raise_peak(peak, gl.max(scores, 1) * scale)
                weights = gl.exp2(scores * scale - new_peak[:, None])
                peak, total = new_peak, total * decay + gl.sum(weights, 1)
                stage = stage_of(turn)
                barrier()  # Every warp has read the rotary columns.
                ring.ropes.index(stage).store(weights.to(ring.ropes.dtype))
                ring.decays.index(stage).store(decay)
                if start + BLOCK_KEYS >= end_key:
                    ring.norms.index(stage).store(1 / gl.maximum(total, 1e-30))
                publish_stores()
                mbarrier.arrive(ring.weighed.index(stage))
                turn += 1
            mbarrier.arrive(ring.next_scored.index(stage_of(turn - 1)))

            partial = gl.load(item + PARTIAL)
            first_row = (partial * gl.num_programs(0) + gl.program_id(0)) * ROWS
            rows = first_row + gl.arange(0, ROWS, BY_ROW)
            gl.store(log_sums_ptr + rows, peak + gl.log2(gl.maximum(total, 1e-30)), partial >= 0)


@gluon.jit
def mix_items(ring, share, out, partials, HEADS: gl.constexpr, SIDE: gl.constexpr):
    BY_ROW: gl.constexpr = gl.SliceLayout(1, MIXED)
    offset, head = own_rows(HEADS)
    items_ptr, first_item, end_item = share
    turn = 0
    for index in range(first_item, end_item):
        item = items_ptr + index * ITEM_FIELDS
        token, partial = gl.load(item + FIRST_TOKEN) + offset, gl.load(item + PARTIAL)
        blocks = gl.cdiv(gl.load(item + END_KEY) - gl.load(item + FIRST_KEY), BLOCK_KEYS)
        if offset < gl.load(item + TOKENS):
            await_turn(ring.weighed, turn)  # The query has been taken.
            mixed = gl.zeros([ROWS, HALF], gl.float32, MIXED)
            for _ in range(blocks):
                free_place(ring, turn, SIDE)
                turn += 1
                await_turn(ring.weighed, turn)
                mixed = rescale(mixed, ring.decays.index(stage_of(turn)).load(BY_ROW))
                # The right half waits, to keep the tensor cores busy during the next softmax. The
                # left half cannot: its place is needed a turn sooner.
                if SIDE == RIGHT:
                    await_turn(ring.next_scored, turn)
                weights = ring.ropes.index(stage_of(turn))
                latents = ring.halves.index(place_of(turn, SIDE))
                pending = warpgroup_mma(weights, latents, mixed, is_async=True)
                mixed = warpgroup_mma_wait(0, deps=[pending])
            mixed *= ring.norms.index(stage_of(turn)).load(BY_ROW)[:, None]

            result = ring.halves.index(place_of(turn, SIDE))
            barrier()  # Every warp has read the last latents, whose place the result takes.
            result.store(mixed.to(result.dtype))
            publish_stores()
            if partial < 0:
                tma_store(out, [token, head, SIDE * HALF], _box(result))
            else:
                tma_store(partials, [partial, gl.program_id(0) * ROWS, SIDE * HALF], _box(result))
            tma.store_wait(0)
            free_place(ring, turn, SIDE)
            turn += 1
