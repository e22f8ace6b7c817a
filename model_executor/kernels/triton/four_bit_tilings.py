"""Chooses the kernel and the tiles for a 4-bit GEMM.

`tokens` is rounded up to a power of two, since those are the sizes that start-up compiles for.
"""

from functools import cache
from typing import NamedTuple

from distributed.topology import ceil_div
from model_executor.kernels.gpu import Gpu

SPLIT_UNIT = 256  # A split of the inputs is a multiple of this, so it holds whole groups.
UNPACKED_FROM = 2048  # From this many tokens, cuBLAS repays writing the whole matrix out.
PORTABLE_UNPACKED_FROM = 256


class Tiling(NamedTuple):
    tokens: int
    rows: int  # Of the matrix. A gated tile gives half as many outputs.
    warps: int
    stages: int
    chunks: int = 0  # Of inputs, in each stage of `four_bit_hopper`. 0 takes the portable kernel.
    splits: int = 1  # Split-K: each split of the inputs gives one partial of the result.
    persistent: bool = False  # Whether it takes `four_bit_hopper_warps`.


UNIFORM = Tiling(tokens=32, rows=64, warps=4, stages=3)  # For deterministic mode, and for float32.


@cache
def dense_tiling(
    gpu: Gpu, on_hopper: bool, tokens: int, rows: int, inputs: int, partials: bool
) -> Tiling | None:
    """None where it is faster to unpack the matrix for cuBLAS."""
    if tokens >= (UNPACKED_FROM if on_hopper else PORTABLE_UNPACKED_FROM):
        return None
    if not on_hopper:
        tiling = Tiling(min(max(tokens, 16), 64), 64, 4, 4)
    elif tokens <= 16:
        tiling = Tiling(max(tokens, 8), 64, 4, 4, chunks=4)
    else:
        tiling = Tiling(min(tokens, 128), 64, 4, 4, chunks=2)
    programs = ceil_div(tokens, tiling.tokens) * ceil_div(rows, tiling.rows)
    for splits in (8, 4, 2) if partials else ():
        if programs * splits <= 2 * gpu.wave and inputs % (splits * SPLIT_UNIT) == 0:
            return tiling._replace(splits=splits)
    return tiling


@cache
def expert_tiling(on_hopper: bool, least_tokens: int, pairs_per_expert: float) -> Tiling:
    """A tile has room for `least_tokens`, since ungrouped pairs are not cut into tiles."""
    tokens = next((size for size in (8, 16, 32, 64) if 2 * pairs_per_expert <= size), 128)
    tokens = max(tokens, least_tokens)
    if not on_hopper:
        return Tiling(min(max(tokens, 16), 64), 64 if tokens <= 32 else 128, 4, 3)
    if tokens <= 16:
        return Tiling(tokens, 64, 4, 4, chunks=4)
    if tokens <= 64:
        return Tiling(tokens, 128, 4, 3, chunks=2)
    return Tiling(128, 256, 4, 4, chunks=2, persistent=True)
