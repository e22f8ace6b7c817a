"""Chooses the kernel and the tiles for a 4-bit GEMM, by rules that were measured on an H100.

With few tokens, one program is too slow to use its multiprocessor's share of the bandwidth. So the
rules make several programs for each, and size their rings so that all of them run at once.
"""

from functools import cache
from typing import NamedTuple

from distributed.topology import ceil_div
from model_executor.kernels.gpu import Gpu
from model_executor.weights.formats.four_bit_spec import CHUNK

SPLIT_UNIT = 256  # A split of the inputs is a multiple of this, so it holds whole groups.
# Above this many tokens, cuBLAS repays writing the whole matrix out.
HOPPER_MOST_PACKED, MOST_PACKED = 4096, 128
MOST_RESIDENT = 4  # Programs on a multiprocessor. With more, they would run short of registers.
RESERVED_BYTES = 1024  # The shared memory that CUDA keeps for each program.
FEWEST_STAGES, MOST_STAGES, FEWEST_CHUNKS = 3, 6, 2
# A persistent program's results pass through this much memory beside its ring, by their item size.
STORE_BYTES = {2: 5120, 4: 17408}


class Tiling(NamedTuple):
    tokens: int
    rows: int  # Of the matrix. A gated tile gives half as many outputs.
    warps: int
    stages: int
    chunks: int = 0  # Of inputs, in each stage of `four_bit_gluon`. 0 takes the portable kernel.
    splits: int = 1  # Split-K: each split of the inputs gives one partial of the result.
    persistent: bool = False  # Whether it takes `four_bit_persistent`.


class GemmShape(NamedTuple):
    tokens: int  # Rounded up to a power of two, since start-up compiles for those sizes.
    rows: int
    inputs: int
    row_bytes: int  # Of one row's chunk, with its scales and zeros.
    suits_gluon: bool  # If not, it takes the portable kernel.
    result_size: int = 2  # An LM head's results are float32.


UNIFORM = Tiling(tokens=32, rows=64, warps=4, stages=3)  # For deterministic mode, and for float32.
SQUARE = Tiling(128, 128, 4, 5, chunks=2, persistent=True)
MANY_ROWS = Tiling(128, 256, 4, 4, chunks=2, persistent=True)
MANY_TOKENS = Tiling(256, 128, 4, 3, chunks=2, persistent=True)
TILE_US = {SQUARE: 26, MANY_ROWS: 47, MANY_TOKENS: 43}  # One tile's time, for 4,096 inputs.


def has_warpgroups(gpu: Gpu) -> bool:
    """Whether it has Hopper's products, which read the tokens once for every four warps."""
    return gpu.capability == (9, 0)


@cache
def dense_tiling(gpu: Gpu, shape: GemmShape, partials: bool) -> Tiling | None:
    """None where it is faster to unpack the matrix for cuBLAS."""
    on_hopper = shape.suits_gluon and has_warpgroups(gpu)
    if shape.tokens > (HOPPER_MOST_PACKED if on_hopper else MOST_PACKED):
        return None
    is_large = shape.tokens >= SQUARE.tokens and 2 * _tiles(shape, SQUARE) > gpu.wave
    if on_hopper and is_large and (fitting := [one for one in TILE_US if _fits(gpu, shape, one)]):
        return min(fitting, key=lambda one: TILE_US[one] * ceil_div(_tiles(shape, one), gpu.wave))
    least, most = 8 if shape.suits_gluon else 16, 128 if on_hopper else 64
    tiling = Tiling(min(max(shape.tokens, least), most), 64, 4, 4)
    # Many tokens' partials cost as much to write and read as a fuller GPU would save.
    room = gpu.wave * (MOST_RESIDENT if shape.tokens <= 16 else 2)
    for splits in (8, 4, 2) if partials else ():
        if _tiles(shape, tiling) * splits <= room and shape.inputs % (splits * SPLIT_UNIT) == 0:
            tiling = tiling._replace(splits=splits)
            break
    if not shape.suits_gluon:
        return tiling
    if tiling.tokens >= 64 and _tiles(shape, tiling) > room:  # More rows then share each token.
        tiling = tiling._replace(rows=128, warps=8)
    return _with_ring(gpu, shape, tiling, _tiles(shape, tiling) * tiling.splits)


@cache
def expert_tiling(gpu: Gpu, shape: GemmShape, top_k: int, experts: int, grouped: bool) -> Tiling:
    """`experts` counts all that were scored. A tile has room for twice an expert's mean pairs."""
    pairs = shape.tokens * top_k
    tokens = next((size for size in (8, 16, 32, 64) if 2 * pairs <= size * experts), 128)
    if not grouped:  # An expert's pairs are then not cut into tiles.
        tokens = max(tokens, shape.tokens)
    if not shape.suits_gluon:
        return Tiling(min(max(tokens, 16), 64), 64 if tokens <= 32 else 128, 4, 3)
    if tokens == 128 and has_warpgroups(gpu):
        return MANY_ROWS
    if tokens >= 64:
        return Tiling(64, 128, 4, 3, chunks=2)
    if tokens == 32:
        return Tiling(32, 128, 8, 4, chunks=2)
    tiling = Tiling(tokens, 64, 4, 4, chunks=4)
    programs = min(pairs, experts) * ceil_div(shape.rows, tiling.rows)
    return (
        _with_ring(gpu, shape, tiling, programs) if programs <= MOST_RESIDENT * gpu.wave else tiling
    )


def _tiles(shape: GemmShape, tiling: Tiling) -> int:
    return ceil_div(shape.tokens, tiling.tokens) * ceil_div(shape.rows, tiling.rows)


def _chunk_bytes(shape: GemmShape, tiling: Tiling) -> int:
    return tiling.rows * shape.row_bytes + tiling.tokens * CHUNK * 2


def _fits(gpu: Gpu, shape: GemmShape, tiling: Tiling) -> bool:
    ring = tiling.stages * tiling.chunks * _chunk_bytes(shape, tiling)
    return ring + STORE_BYTES[shape.result_size] <= gpu.shared_memory


def _with_ring(gpu: Gpu, shape: GemmShape, tiling: Tiling, programs: int) -> Tiling:
    """`tiling`, with the largest ring that lets its `programs` share the multiprocessors."""
    resident = min(ceil_div(programs, gpu.wave), MOST_RESIDENT)
    own_bytes = (gpu.shared_memory + RESERVED_BYTES) // resident - RESERVED_BYTES
    held = max(own_bytes // _chunk_bytes(shape, tiling), FEWEST_STAGES * FEWEST_CHUNKS)
    chunks = next(size for size in (8, 4, FEWEST_CHUNKS) if held >= FEWEST_STAGES * size)
    return tiling._replace(stages=min(held // chunks, MOST_STAGES), chunks=chunks)
