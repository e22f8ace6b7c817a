"""Assigns each program of an expert GEMM one expert, and a tile of its (token, choice) pairs.

The grid's size does not depend on the routing, so a CUDA graph can hold the launch.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.kernels.triton.routing import Routes
from model_executor.specs.mlp import Activation


class Epilogue(NamedTuple):
    """What follows a GEMM's sum, in this order."""

    bias: Tensor | None = None  # [..., outputs], with the matrix's leading dimensions.
    activation: Activation | None = None  # Of a gated GEMM.
    limit: float | None = None  # As in `ExpertWeights`.
    gains: Tensor | None = None  # [experts]


@triton.jit
def _grouped_tile(
    counts_ptr, pairs_ptr, token_count,
    EXPERTS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_PAIRS: tl.constexpr,
):  # fmt: skip
    """For pairs grouped by expert. Tiles are numbered through expert 0, then expert 1, and on."""
    experts = tl.arange(0, BLOCK_EXPERTS)
    counts = tl.load(counts_ptr + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(counts, BLOCK_PAIRS)
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(1)
    expert = tl.sum(earlier.to(tl.int32))
    tile = tl.program_id(1) - tl.sum(tl.where(earlier, tiles, 0))
    places = tile * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)
    present = places < tl.load(counts_ptr + expert, expert < EXPERTS, 0)
    pairs = tl.load(pairs_ptr + expert * token_count + places, present, -1)
    return tl.where(expert < EXPERTS, expert, -1), pairs


@triton.jit
def _ungrouped_tile(
    choices_ptr, token_count, TOP_K: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_PAIRS: tl.constexpr
):
    """For ungrouped pairs. Each has a program, and an expert's first one takes all its pairs."""
    tokens, choices = tl.arange(0, BLOCK_PAIRS)[:, None], tl.arange(0, BLOCK_K)[None, :]
    pairs = tokens * TOP_K + choices
    chosen = tl.load(choices_ptr + pairs, (tokens < token_count) & (choices < TOP_K), -1)
    expert = tl.load(choices_ptr + tl.program_id(1))
    own = tl.max(tl.where(chosen == expert, pairs, -1), 1)
    is_first = tl.min(tl.where(own < 0, tl.program_id(1), own)) == tl.program_id(1)
    return tl.where(is_first, expert, -1), own


@triton.jit
def own_tile(
    counts_ptr, pairs_ptr, token_count, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_PAIRS: tl.constexpr,
):  # fmt: skip
    """The expert and the pairs, [BLOCK_PAIRS], for grid axis 1's index. -1 stands for none."""
    if counts_ptr is None:
        expert, pairs = _ungrouped_tile(pairs_ptr, token_count, TOP_K, BLOCK_K, BLOCK_PAIRS)
    else:
        expert, pairs = _grouped_tile(
            counts_ptr, pairs_ptr, token_count, EXPERTS, BLOCK_EXPERTS, BLOCK_PAIRS
        )
    return expert, pairs


def count_tiles(routes: Routes, experts: int, tile_pairs: int) -> int:
    """The most tiles that any routing of this many tokens can need."""
    tokens, pairs = len(routes.weights), routes.weights.numel()
    if routes.counts is None:
        return pairs
    in_use = min(experts, pairs)  # Each expert in use can leave one tile partly filled.
    return min(in_use + (pairs - in_use) // tile_pairs, experts * ceil_div(tokens, tile_pairs))
