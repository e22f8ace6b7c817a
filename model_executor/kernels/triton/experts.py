"""The experts' grouped matrix products and their weighted sum. Launch sizes ignore the routing."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.kernels.reference.experts import ExpertWeights
from model_executor.kernels.triton.blocks import block_for
from model_executor.kernels.triton.overlap import OVERLAP, await_inputs
from model_executor.kernels.triton.routing import Routes, route
from model_executor.models.spec import Routing

SUM_BLOCK = 512


class Tiling(NamedTuple):
    pairs: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def choose_tilings(pairs_per_expert: float, item_size: int) -> tuple[Tiling, Tiling]:
    """For the gated product and the down product, as measured on an H100."""
    if item_size == 4:
        return (Tiling(16, 32, 32, 4, 2),) * 2
    if pairs_per_expert <= 12:
        return (Tiling(16, 64, 128, 4, 4),) * 2
    if pairs_per_expert <= 26:
        return (Tiling(32, 64, 128, 4, 3),) * 2
    if pairs_per_expert <= 56:
        return (Tiling(64, 64, 128, 4, 3),) * 2
    return Tiling(128, 128, 64, 8, 4), Tiling(128, 128, 64, 8, 3)


@triton.jit(do_not_specialize=["token_count"])
def _expert_product(
    x_ptr, weights_ptr, out_ptr, counts_ptr, pairs_ptr, token_count,
    EXPERTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    GATED: tl.constexpr, TOP_K: tl.constexpr, BLOCK_EXPERTS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr, BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr,
):  # fmt: skip
    """One row of `out` for each pair. GATED reads its token's row, else the pair's own."""
    await_inputs()
    experts = tl.arange(0, BLOCK_EXPERTS)
    counts = tl.load(counts_ptr + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(counts, BLOCK_PAIRS)
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(1)
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    tile = tl.program_id(1) - tl.sum(tl.where(earlier, tiles, 0))
    places = tile * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)
    present = places < tl.load(counts_ptr + expert)
    pairs = tl.load(pairs_ptr + expert * token_count + places, present, 0).to(tl.int64)

    outputs = tl.program_id(0) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    inputs = tl.arange(0, BLOCK_IN)
    x_ptrs = x_ptr + (pairs // TOP_K if GATED else pairs)[:, None] * INPUTS + inputs[None, :]
    matrix = weights_ptr + expert.to(tl.int64) * (2 if GATED else 1) * OUTPUTS * INPUTS
    weight_ptrs = matrix + (outputs % OUTPUTS)[:, None] * INPUTS + inputs[None, :]
    # The weights are the left operand: Hopper's fastest product needs 64 rows on that side.
    result = tl.zeros([BLOCK_OUT, BLOCK_PAIRS], tl.float32)
    up = tl.zeros_like(result)
    for start in range(0, INPUTS, BLOCK_IN):
        inside = (inputs < (BLOCK_IN if INPUTS % BLOCK_IN == 0 else INPUTS - start))[None, :]
        x = tl.trans(tl.load(x_ptrs + start, present[:, None] & inside, 0.0))
        weight = tl.load(weight_ptrs + start, inside, 0.0)
        result = tl.dot(weight, x, result, input_precision="ieee")
        if GATED:
            weight = tl.load(weight_ptrs + OUTPUTS * INPUTS + start, inside, 0.0)
            up = tl.dot(weight, x, up, input_precision="ieee")
    if GATED:
        result *= tl.sigmoid(result) * up
    result = tl.trans(result.to(out_ptr.dtype.element_ty))
    targets = out_ptr + pairs[:, None] * OUTPUTS + outputs[None, :]
    tl.store(targets, result, present[:, None] & (outputs < OUTPUTS)[None, :])


@triton.jit
def _weighted_sum(
    results_ptr, weights_ptr, shared_ptr, out_ptr,
    HIDDEN: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        weight = tl.load(weights_ptr + pair)
        result = tl.load(results_ptr + pair * HIDDEN + columns, inside).to(tl.float32)
        total += tl.where(weight != 0, weight * result, 0.0)  # An untaken pair was never written.
    if shared_ptr is not None:
        total += tl.load(shared_ptr + token * HIDDEN + columns, inside).to(tl.float32)
    tl.store(out_ptr + token * HIDDEN + columns, total, inside)


def expert_product(
    x: Tensor, weights: Tensor, routes: Routes, tiling: Tiling, gated: bool
) -> Tensor:
    tokens, top_k = routes.weights.shape
    experts, outputs, inputs = weights.shape
    outputs //= 2 if gated else 1
    out = x.new_empty(tokens * top_k, outputs)
    # Each expert in use can leave one tile partly filled.
    in_use = min(experts, len(out))
    most_tiles = min(
        in_use + (len(out) - in_use) // tiling.pairs, experts * ceil_div(tokens, tiling.pairs)
    )
    _expert_product[(ceil_div(outputs, tiling.outputs), most_tiles)](
        x, weights, out, routes.counts, routes.pairs, tokens,
        experts, outputs, inputs, gated, top_k, block_for(experts),
        tiling.pairs, tiling.outputs, tiling.inputs,
        num_warps=tiling.warps, num_stages=tiling.stages, launch_pdl=OVERLAP,
    )  # fmt: skip
    return out


def mix_experts(
    x: Tensor,
    router_logits: Tensor,
    is_real: Tensor,
    routing: Routing,
    experts: ExpertWeights,
    shared: Tensor | None,
    out: Tensor,
    tile_for: float | None = None,
) -> None:
    """`tile_for` replaces the real number of pairs an expert, in choosing the tiles."""
    tokens, hidden = x.shape
    routes = route(router_logits, is_real, routing, experts)
    first, second = choose_tilings(
        tile_for or tokens * routing.top_k / router_logits.shape[1], x.element_size()
    )
    activated = expert_product(x, experts.gate_up, routes, first, gated=True)
    results = expert_product(activated, experts.down, routes, second, gated=False)
    _weighted_sum[(tokens, ceil_div(hidden, SUM_BLOCK))](
        results,
        routes.weights,
        shared,
        out,
        hidden,
        routing.top_k,
        SUM_BLOCK,
        num_warps=2,
        launch_pdl=OVERLAP,
    )
