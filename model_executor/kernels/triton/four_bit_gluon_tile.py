"""Where a tile of `four_bit_gluon` finds its operands, and where its results go.

`tensors` is the kernel's pointers, and `routes` is its counts, pairs and token count. A `tile` is
its expert, and the start and the stop of its span of tokens, or of the expert's list of pairs.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from distributed.topology import ceil_div
from model_executor.kernels.triton.four_bit_gluon_ring import NVFP4_SHORTFALL
from model_executor.kernels.triton.four_bit_tile import CHUNK, finish, source_rows
from model_executor.weights.formats import four_bit_spec


@dataclass(frozen=True)
class Problem:
    """A launch's constants, which the kernel's functions take as `P`."""

    encoding: str
    group: int
    x_stride: int
    inputs: int
    outputs: int
    rows: int
    bias_rows: int
    gated: bool
    activation: str | None
    limit: float | None
    experts: int
    top_k: int
    block_experts: int
    block_k: int
    tile_tokens: int
    tile_rows: int
    stages: int
    splits: int
    chunks: int  # In a stage.
    has_zeros: bool
    has_bias: bool
    has_gains: bool
    is_routed: bool
    is_grouped: bool
    by_warpgroup: bool  # Hopper's asynchronous products. Otherwise each warp makes its own.

    @property
    def stacked(self) -> bool:
        return self.gated and self.is_routed

    @property
    def tile_outputs(self) -> int:
        return self.tile_rows // (1 + self.gated)

    @property
    def columns(self) -> int:
        """The tiles of rows."""
        return ceil_div(self.outputs, self.tile_outputs)

    @property
    def all_chunks(self) -> int:
        return ceil_div(self.inputs, four_bit_spec.CHUNK)

    @property
    def all_groups(self) -> int:
        return ceil_div(self.inputs, self.group)

    @property
    def step_groups(self) -> int:
        return self.chunks * four_bit_spec.CHUNK // self.group

    @property
    def whole_steps(self) -> int:
        return self.all_chunks // self.splits // self.chunks

    @property
    def last_chunks(self) -> int:
        """The chunks that are left after the whole steps."""
        return self.all_chunks // self.splits % self.chunks


@gluon.constexpr_function
def _copy_layout(width, vector, warps):
    """For copying rows of `width` elements, `vector` of them at a time."""
    lanes = min(width // vector, 32)
    across = min(width // (vector * lanes), warps)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [warps // across, across], [1, 0])


@gluon.jit
def _in_warp(SIZE: gl.constexpr):
    """Indices that every warp holds whole, so that none waits for another to reduce over them."""
    return gl.arange(0, SIZE, gl.BlockedLayout([(SIZE + 31) // 32], [32], [gl.num_warps()], [0]))


@gluon.jit
def _add(left, right):
    return left + right


@gluon.jit
def find_tile(index, routes, P: gl.constexpr):
    """The tile of tokens that `expert_tiles.own_tile` gives this index. Its expert may be -1."""
    counts_ptr, pairs_ptr, token_count = routes
    if not P.is_routed:
        start = index * P.tile_tokens
        tile = gl.where(start < token_count, 0, -1), start, token_count
    elif not P.is_grouped:
        pairs, expert = _in_warp(P.tile_tokens * P.block_k), gl.load(pairs_ptr + index)
        is_repeat = gl.load(pairs_ptr + pairs, pairs < index, -1) == expert
        tile = gl.where(gl.max(is_repeat.to(gl.int32), 0) > 0, -1, expert), 0, token_count
    else:
        experts = _in_warp(P.block_experts)
        counts = gl.load(counts_ptr + experts, experts < P.experts, 0)
        tiles = (counts + P.tile_tokens - 1) // P.tile_tokens
        earlier = gl.associative_scan(tiles, 0, _add) <= index
        expert = gl.sum(earlier.to(gl.int32), 0)
        start = (index - gl.sum(gl.where(earlier, tiles, 0), 0)) * P.tile_tokens
        stop = gl.sum(gl.where(experts == expert, counts, 0), 0)
        tile = gl.where(expert < P.experts, expert, -1), start, stop
    return tile


@gluon.jit
def count_tiles(routes, P: gl.constexpr):
    counts_ptr, _, token_count = routes
    if P.is_routed:
        experts = _in_warp(P.block_experts)
        counts = gl.load(counts_ptr + experts, experts < P.experts, 0)
        count = gl.sum((counts + P.tile_tokens - 1) // P.tile_tokens, 0)
    else:
        count = (token_count + P.tile_tokens - 1) // P.tile_tokens
    return count * P.columns


@gluon.jit
def _targets(slots, routes, tile, P: gl.constexpr):
    """The row of the result for each of a tile's token `slots`, or -1: a token, or else a pair."""
    _, pairs_ptr, token_count = routes
    expert, start, stop = tile
    places = start + slots
    if not P.is_routed:
        targets = gl.where(places < stop, places, -1)
    elif not P.is_grouped:
        targets = gl.full_like(places, -1)
        for choice in gl.static_range(P.top_k):
            pairs = places * P.top_k + choice
            is_own = gl.load(pairs_ptr + pairs, places < stop, -1) == expert
            targets = gl.where(is_own, pairs, targets)
    else:
        targets = gl.load(pairs_ptr + expert * token_count + places, places < stop, -1)
    return targets


@gluon.jit
def _steps_until(firsts, exists, stop, PER_STEP: gl.constexpr):
    """The first step at which `firsts`, advancing by PER_STEP, is not below `stop`."""
    return gl.where(exists, (stop - firsts + PER_STEP - 1) // PER_STEP, 0)


@gluon.jit
def weight_sources(tensors, expert, column, P: gl.constexpr):
    """For `copy_weights`, of the tile of rows numbered `column`."""
    codes_ptr, scales_ptr, zeros_ptr = tensors[1], tensors[2], tensors[3]
    first_matrix, first = expert.to(gl.int64) * (1 + P.gated), column * P.tile_outputs
    chunks: gl.constexpr = P.all_chunks // P.splits
    groups: gl.constexpr = P.all_groups // P.splits

    layout: gl.constexpr = _copy_layout(8, 4, gl.num_warps())
    places = gl.arange(0, P.chunks * P.tile_rows, gl.SliceLayout(1, layout))[:, None]
    own_chunks, words = places // P.tile_rows, gl.arange(0, 8, gl.SliceLayout(0, layout))[None, :]
    matrices, rows, exists = source_rows(places % P.tile_rows, first, P.outputs, P.gated, P.stacked)
    codes = (
        codes_ptr + (first_matrix * P.all_chunks + gl.program_id(2) * chunks) * (P.rows * 8),
        ((matrices * P.all_chunks + own_chunks) * P.rows + rows) * 8 + words,
        P.chunks * P.rows * 8,
        _steps_until(own_chunks, exists, chunks, P.chunks),
    )

    by_group: gl.constexpr = _copy_layout(P.tile_rows, 8, gl.num_warps())
    places = gl.arange(0, P.tile_rows, gl.SliceLayout(0, by_group))[None, :]
    own_groups = gl.arange(0, P.step_groups, gl.SliceLayout(1, by_group))[:, None]
    matrices, rows, exists = source_rows(places, first, P.outputs, P.gated, P.stacked)
    skipped = (first_matrix * P.all_groups + gl.program_id(2) * groups) * P.rows
    offsets = (matrices * P.all_groups + own_groups) * P.rows + rows
    ends = _steps_until(own_groups, exists, groups, P.step_groups)
    scales = (scales_ptr + skipped, offsets, P.step_groups * P.rows, ends)
    return codes, scales, (zeros_ptr + skipped, offsets, P.step_groups * P.rows, ends)


@gluon.jit
def token_source(x_ptr, routes, tile, P: gl.constexpr):
    """For `copy_tokens`."""
    inputs: gl.constexpr = P.inputs // P.splits
    layout: gl.constexpr = _copy_layout(CHUNK, 8, gl.num_warps())
    places = gl.arange(0, P.chunks * P.tile_tokens, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, CHUNK, gl.SliceLayout(0, layout))[None, :]
    targets, own_chunks = _targets(places % P.tile_tokens, routes, tile, P), places // P.tile_tokens
    rows = gl.maximum(targets // P.top_k if P.stacked else targets, 0)
    # The ends are counted in eights of inputs, so that Triton can tell that eight share a mask.
    ends = _steps_until(own_chunks * 8 + columns // 8, targets >= 0, inputs // 8, P.chunks * 8)
    offsets = rows * P.x_stride + own_chunks * CHUNK + columns
    return x_ptr + gl.program_id(2) * inputs, offsets, P.chunks * CHUNK, ends


@gluon.jit
def store_results(totals, tensors, routes, tile, first_output, P: gl.constexpr):
    """Finish the sums, each [rows, tile's tokens], and write them from `first_output` on."""
    factors_ptr, bias_ptr, gain_ptr, out_ptr = tensors[4], tensors[5], tensors[6], tensors[7]
    width: gl.constexpr = totals[0].shape[0] // (1 + P.gated)
    dtype: gl.constexpr = out_ptr.dtype.element_ty
    layout: gl.constexpr = _copy_layout(width, 128 // dtype.primitive_bitwidth, gl.num_warps())
    slots = gl.arange(0, P.tile_tokens, gl.SliceLayout(1, layout))[:, None]
    targets = _targets(slots, routes, tile, P)
    out_ptrs = out_ptr + (targets.to(gl.int64) * P.splits + gl.program_id(2)) * P.outputs
    places = gl.arange(0, totals[0].shape[0], gl.SliceLayout(1, totals[0].type.layout))
    for part in gl.static_range(len(totals)):
        first, total = first_output + part * width, totals[part]
        if P.encoding == "nvfp4":
            total *= NVFP4_SHORTFALL
        matrices, rows, exists = source_rows(places, first, P.outputs, P.gated, P.stacked)
        result = finish(
            total, None if P.encoding == "int4" else factors_ptr, bias_ptr if P.has_bias else None,
            gain_ptr if P.has_gains else None, tile[0] * (1 + P.gated), matrices, rows, exists,
            P.rows, P.bias_rows, P.gated, P.activation, P.limit,
        )  # fmt: skip
        outputs = first + gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]
        result = gl.convert_layout(result.to(dtype), layout)
        gl.store(out_ptrs + outputs, result, (targets >= 0) & (outputs < P.outputs))
