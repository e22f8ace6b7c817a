"""The experts' grouped matrix products and their weighted sum. Launch sizes ignore the routing."""

import triton
import triton.language as tl
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.kernels.reference.experts import ExpertWeights
from model_executor.kernels.triton.blocks import block_for
from model_executor.kernels.triton.expert_tilings import (
    FEW_TOKENS,
    ExpertShape,
    Tiling,
    choose_tilings,
    tilings_by_rule,
)
from model_executor.kernels.triton.overlap import OVERLAP, await_inputs
from model_executor.kernels.triton.routing import Routes, route
from model_executor.models.spec import Routing

SUM_BLOCK = 512
UNIFORM_LOAD = 32


@triton.jit
def _filed_tile(
    counts_ptr, pairs_ptr, token_count,
    EXPERTS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_PAIRS: tl.constexpr,
):  # fmt: skip
    """This program's expert, or -1, and its pairs. Tiles are numbered through the experts."""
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
def _unfiled_tile(
    choices_ptr, token_count, TOP_K: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_PAIRS: tl.constexpr
):
    """The same for a few tokens. There is a program for each pair, and an expert's first works."""
    tokens, choices = tl.arange(0, BLOCK_PAIRS)[:, None], tl.arange(0, BLOCK_K)[None, :]
    pairs = tokens * TOP_K + choices
    chosen = tl.load(choices_ptr + pairs, (tokens < token_count) & (choices < TOP_K), -1)
    expert = tl.load(choices_ptr + tl.program_id(1))
    own = tl.max(tl.where(chosen == expert, pairs, -1), 1)
    is_first = tl.min(tl.where(own < 0, tl.program_id(1), own)) == tl.program_id(1)
    return tl.where(is_first, expert, -1), own


@triton.jit(do_not_specialize=["token_count"])
def _expert_product(
    x_ptr, weights_ptr, out_ptr, counts_ptr, pairs_ptr, token_count,
    EXPERTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    GATED: tl.constexpr, TOP_K: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr, BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr,
):  # fmt: skip
    """One row of `out` for each pair. GATED reads its token's row, else the pair's own."""
    await_inputs()
    if counts_ptr is None:
        expert, pairs = _unfiled_tile(pairs_ptr, token_count, TOP_K, BLOCK_K, BLOCK_PAIRS)
    else:
        expert, pairs = _filed_tile(
            counts_ptr, pairs_ptr, token_count, EXPERTS, BLOCK_EXPERTS, BLOCK_PAIRS
        )
    if expert < 0:
        return
    present, pairs = pairs >= 0, tl.maximum(pairs, 0).to(tl.int64)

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
    tiles = len(out) if routes.counts is None else most_tiles
    _expert_product[(ceil_div(outputs, tiling.outputs), tiles)](
        x, weights, out, routes.counts, routes.pairs, tokens,
        experts, outputs, inputs, gated, top_k, block_for(experts), block_for(top_k),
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
    uniform: bool = False,
) -> None:
    """If `uniform`, any number of tokens gets the same tiles."""
    tokens, hidden = x.shape
    routes = route(router_logits, is_real, routing, experts, uniform or tokens > FEW_TOKENS)
    if uniform:
        first, second = tilings_by_rule(UNIFORM_LOAD, x.element_size())
    else:
        own, _, width = experts.down.shape
        shape = ExpertShape(router_logits.shape[1], own, routing.top_k, hidden, width)
        first, second = choose_tilings(shape, block_for(tokens), x.element_size())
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
