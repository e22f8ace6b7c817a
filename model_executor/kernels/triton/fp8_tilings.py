"""Chooses the kernel and the tiles for a dense FP8 GEMM, as measured on an H100.

`rows` is rounded up to a power of two, since those are the sizes that start-up compiles for.
"""

from functools import cache
from typing import NamedTuple

import torch

from distributed.topology import ceil_div
from model_executor.kernels.gpu import Gpu
from model_executor.weights.formats.fp8_spec import FP8_BLOCK

# From this many input groups, split-K repays the extra kernel that sums its partials.
WORTH_A_SUM = 32
# How much of its weights a GEMM of few rows fetches into L2 while it waits for the kernels before.
PREFETCH_BYTES = 8 << 20
# `fp8_hopper` beats cuBLAS with this many waves of its large tiles. A gated GEMM needs fewer, since
# it saves a pass over the activations.
HOPPER_WAVES, HOPPER_GATED_WAVES = 6, 2
HOPPER_INPUTS = range(1024, 8192 + 1, FP8_BLOCK)  # With more, the two are level.
SHORT_INPUTS, MANY_OUTPUTS = range(512, 1024, FP8_BLOCK), 8192


class Tiling(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int
    splits: int = 1  # Split-K: each split of the inputs gives one partial of the result.
    prefetch: int = 0  # How many groups of its weights each program fetches early.


# The tiles of deterministic mode, and of GPUs with less shared memory than an H100.
UNIFORM = Tiling(rows=64, outputs=64, warps=4, stages=3)
UNIFORM_GATED = Tiling(rows=64, outputs=128, warps=8, stages=2)


@cache
def gated_tiling(gpu: Gpu, rows: int, width: int, inputs: int) -> Tiling | None:
    """The gated GEMM's tiles, or None where a plain GEMM and a second kernel are faster.

    A tile's outputs are one whole group, so the kernel can quantise them. A narrow MLP therefore
    has too few programs to read its weights quickly.
    """
    if not gpu.has_full_shared_memory:
        return UNIFORM_GATED
    is_narrow = ceil_div(width, FP8_BLOCK) < gpu.wave // 2 and inputs >= WORTH_A_SUM * FP8_BLOCK
    if is_narrow or (rows > 64 and _suits_cublas(gpu, width, inputs)):
        return None
    return Tiling(16, FP8_BLOCK, 4, 6) if rows <= 16 else Tiling(64, FP8_BLOCK, 8, 5)


@cache
def plain_tiling(
    gpu: Gpu, rows: int, outputs: int, inputs: int, partials: bool, by_row: bool = False
) -> Tiling | None:
    """A plain GEMM's tiles, or None where cuBLAS is faster.

    `partials` says that the caller sums split-K partials itself, so splitting costs no extra
    kernel. cuBLAS cannot pair a matrix's scales `by_row` with the activations' scales by group.
    """
    suits_cublas = not by_row and _suits_cublas(gpu, outputs, inputs)
    if not gpu.has_full_shared_memory:
        return UNIFORM
    if rows > 128:
        tiling = Tiling(64, 128, 4, 4) if rows <= 256 else Tiling(128, 128, 8, 4)
        return None if suits_cublas else tiling
    tiling = Tiling(16, 64, 4, 8) if rows <= 16 else Tiling(64, 64, 4, 6)
    programs = ceil_div(rows, tiling.rows) * ceil_div(outputs, tiling.outputs)
    groups = ceil_div(inputs, FP8_BLOCK)
    for splits in (8, 4, 2) if partials or groups >= WORTH_A_SUM else ():
        if programs * splits <= 2 * gpu.wave and groups % splits == 0 and groups >= 4 * splits:
            return _with_prefetch(gpu, tiling._replace(splits=splits), outputs, inputs)
    if rows > 16 and suits_cublas:
        return None
    return _with_prefetch(gpu, tiling, outputs, inputs)


def _with_prefetch(gpu: Gpu, tiling: Tiling, outputs: int, inputs: int) -> Tiling:
    if gpu.capability != (9, 0) or inputs % FP8_BLOCK:
        return tiling
    groups = min(PREFETCH_BYTES // outputs, inputs) // (tiling.splits * FP8_BLOCK)
    return tiling._replace(prefetch=groups)


@cache
def suits_hopper_gemm(
    gpu: Gpu, rows: int, outputs: int, inputs: int, gated: bool, by_row: bool = False
) -> bool:
    """Whether `fp8_hopper`'s kernel takes the GEMM. If `gated`, `outputs` is the MLP's width."""
    if gpu.capability != (9, 0) or outputs % (FP8_BLOCK if gated else 8):
        return False
    if inputs in SHORT_INPUTS:
        # MLA's expansion. Warm-up may give it fewer rows than a request, so waves don't count.
        return not gated and outputs >= MANY_OUTPUTS and rows > FP8_BLOCK
    tiles = ceil_div(rows, FP8_BLOCK) * ceil_div(outputs, FP8_BLOCK * (1 if gated else 2))
    if by_row:  # Its only rival is then the Triton kernel.
        return inputs % FP8_BLOCK == 0 and rows > 2 * FP8_BLOCK and 2 * tiles >= gpu.wave
    waves = HOPPER_GATED_WAVES if gated else HOPPER_WAVES
    return inputs in HOPPER_INPUTS and rows > 2 * FP8_BLOCK and tiles >= waves * gpu.wave


def _suits_cublas(gpu: Gpu, outputs: int, inputs: int) -> bool:
    """cuBLAS takes block scales only on Hopper, from CUDA 12.9, and reads them in fours."""
    cuda_version = tuple(map(int, (torch.version.cuda or "0").split(".")))
    takes_block_scales = gpu.capability == (9, 0) and cuda_version >= (12, 9)
    return takes_block_scales and outputs % 16 == 0 and inputs % (4 * FP8_BLOCK) == 0
