"""A mixture of experts: the grouped GEMMs, and the weighted sum of their results."""

import triton
import triton.language as tl
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.kernels.four_bit_matrix import FourBitMatrix
from model_executor.kernels.fp8_matrix import Fp8Matrix
from model_executor.kernels.gpu import current_gpu
from model_executor.kernels.interface import ExpertWeights
from model_executor.kernels.triton.activation import gated_product
from model_executor.kernels.triton.blocks import block_for
from model_executor.kernels.triton.expert_sum import weighted_sum
from model_executor.kernels.triton.expert_tiles import Epilogue, count_tiles, own_tile
from model_executor.kernels.triton.expert_tilings import (
    FEW_TOKENS,
    ExpertShape,
    Tiling,
    choose_tilings,
    sorts_from,
    tilings_by_rule,
)
from model_executor.kernels.triton.four_bit import four_bit_expert_gemm
from model_executor.kernels.triton.fp8_experts import (
    fp8_activations,
    fp8_expert_gemm,
    sorted_expert_results,
)
from model_executor.kernels.triton.fp8_rows import Fp8Tokens
from model_executor.kernels.triton.launching import await_inputs, launch_options
from model_executor.kernels.triton.routing import Routes, route
from model_executor.specs.experts import Routing

UNIFORM_LOAD = 32  # Deterministic mode always takes the tiles for this many pairs an expert.


@triton.jit(do_not_specialize=["token_count"])
def _expert_gemm(
    x_ptr, weights_ptr, bias_ptr, gains_ptr, out_ptr, counts_ptr, pairs_ptr, token_count,
    ACTIVATION: tl.constexpr, LIMIT: tl.constexpr,
    X_STRIDE: tl.constexpr, EXPERTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    GATED: tl.constexpr, TOP_K: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr, BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr,
):  # fmt: skip
    """Compute one tile of `out`, [pairs, OUTPUTS], with one expert's weights.

    If GATED, `x` is [tokens, INPUTS] and the weights are [EXPERTS, 2, OUTPUTS, INPUTS]. Otherwise
    `x` is [pairs, INPUTS] and the weights are [EXPERTS, OUTPUTS, INPUTS].
    """
    await_inputs()
    expert, pairs = own_tile(
        counts_ptr, pairs_ptr, token_count, EXPERTS, TOP_K, BLOCK_EXPERTS, BLOCK_K, BLOCK_PAIRS
    )
    if expert < 0:
        return
    present, pairs = pairs >= 0, tl.maximum(pairs, 0).to(tl.int64)

    outputs = tl.program_id(0) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    inputs = tl.arange(0, BLOCK_IN)
    x_ptrs = x_ptr + (pairs // TOP_K if GATED else pairs)[:, None] * X_STRIDE + inputs[None, :]
    matrix = weights_ptr + expert.to(tl.int64) * (2 if GATED else 1) * OUTPUTS * INPUTS
    weight_ptrs = matrix + (outputs % OUTPUTS)[:, None] * INPUTS + inputs[None, :]
    # The weights are the left operand: Hopper's fastest dot needs 64 rows on that side.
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
    if bias_ptr is not None:
        biases = bias_ptr + expert * (2 if GATED else 1) * OUTPUTS + (outputs % OUTPUTS)[:, None]
        result += tl.load(biases)
        if GATED:
            up += tl.load(biases + OUTPUTS)
    if GATED:
        result = gated_product(result, up, ACTIVATION, LIMIT)
    if gains_ptr is not None:
        result *= tl.load(gains_ptr + expert)
    result = tl.trans(result.to(out_ptr.dtype.element_ty))
    targets = out_ptr + pairs[:, None] * OUTPUTS + outputs[None, :]
    tl.store(targets, result, present[:, None] & (outputs < OUTPUTS)[None, :])


def expert_gemm(
    x: Tensor,
    weights: Tensor,
    routes: Routes,
    tiling: Tiling,
    epilogue: Epilogue,
) -> Tensor:
    """Multiply each pair's row by its expert's weights. `_expert_gemm` has the shapes."""
    tokens, top_k = routes.weights.shape
    experts, *halves, outputs, inputs = weights.shape
    out = x.new_empty(tokens * top_k, outputs)
    _expert_gemm[(ceil_div(outputs, tiling.outputs), count_tiles(routes, experts, tiling.pairs))](
        x_ptr=x, weights_ptr=weights, out_ptr=out, counts_ptr=routes.counts, pairs_ptr=routes.pairs,
        bias_ptr=epilogue.bias, gains_ptr=epilogue.gains, token_count=tokens, X_STRIDE=x.stride(0),
        ACTIVATION=epilogue.activation, LIMIT=epilogue.limit,
        EXPERTS=experts, OUTPUTS=outputs, INPUTS=inputs, GATED=bool(halves), TOP_K=top_k,
        BLOCK_EXPERTS=block_for(experts), BLOCK_K=block_for(top_k), BLOCK_PAIRS=tiling.pairs,
        BLOCK_OUT=tiling.outputs, BLOCK_IN=tiling.inputs,
        num_warps=tiling.warps, num_stages=tiling.stages, **launch_options(overlap=True),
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
    """Write `shared` plus this rank's part of the mixture to `out`.

    `x`, `shared` and `out` are [tokens, hidden], `router_logits` is [tokens, experts], and
    `is_real` is [tokens]. If `uniform`, the tiles do not depend on the token count.
    """
    routes = route(router_logits, is_real, routing, experts, uniform or len(x) > FEW_TOKENS)
    apply_experts(x, routes, router_logits.shape[1], experts, shared, out, uniform)


def apply_experts(
    x: Tensor | Fp8Tokens,
    routes: Routes,
    expert_count: int,
    experts: ExpertWeights,
    shared: Tensor | None,
    out: Tensor,
    uniform: bool,
) -> None:
    """`mix_experts` after the routing. `expert_count` is of all the experts that were scored."""
    gated = Epilogue(experts.gate_up_bias, experts.activation, experts.limit, experts.gains)
    plain, gate_up, down = Epilogue(experts.down_bias), experts.gate_up, experts.down
    if isinstance(gate_up, FourBitMatrix) and isinstance(down, FourBitMatrix):
        assert isinstance(x, Tensor)
        x = four_bit_expert_gemm(x, gate_up, routes, expert_count, gated, uniform)
        results = four_bit_expert_gemm(x, down, routes, expert_count, plain, uniform)
        weighted_sum(results, routes.weights, None, shared, out, uniform)
        return
    (tokens, top_k), (own, hidden, width) = routes.weights.shape, down.shape
    shape = ExpertShape(expert_count, own, top_k, hidden, width, isinstance(down, Fp8Matrix))
    gpu, item_size = current_gpu(), 1 if shape.fp8 else out.element_size()
    if uniform:
        first, second = tilings_by_rule(gpu, UNIFORM_LOAD, item_size)
        least_sorted = None
    else:
        first, second = choose_tilings(gpu, shape, block_for(tokens), item_size)
        least_sorted = sorts_from(gpu, shape, out.element_size())
    pair_rows = None
    if isinstance(gate_up, Fp8Matrix) and isinstance(down, Fp8Matrix):
        # Hopper's own kernel has SiLU built in, and nothing else after its sums.
        extras = gated.bias, gated.limit, gated.gains, plain.bias
        suits_hopper = out.is_cuda and gated.activation == "silu" and all(e is None for e in extras)
        if least_sorted is not None and tokens >= least_sorted and suits_hopper:
            results, pair_rows = sorted_expert_results(x, gate_up, down, routes, out.dtype)
        else:
            activated = fp8_activations(x, gate_up, routes, first, gated)
            results = fp8_expert_gemm(activated, down, routes, second, plain, out.dtype)
    else:
        assert isinstance(x, Tensor) and isinstance(gate_up, Tensor) and isinstance(down, Tensor)
        activations = expert_gemm(x, gate_up, routes, first, gated)
        results = expert_gemm(activations, down, routes, second, plain)
    weighted_sum(results, routes.weights, pair_rows, shared, out, uniform)
