"""Times the expert GEMMs under many tilings, and keeps the fastest."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import product

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from model_executor.kernels.fp8_matrix import Fp8Matrix
from model_executor.kernels.gpu import current_gpu
from model_executor.kernels.interface import ExpertWeights
from model_executor.kernels.triton.expert_tiles import Epilogue
from model_executor.kernels.triton.expert_tilings import (
    FEW_TOKENS,
    ExpertShape,
    Tiling,
    Tilings,
    sorts_from,
)
from model_executor.kernels.triton.experts import expert_gemm
from model_executor.kernels.triton.fp8_experts import fp8_activations, fp8_expert_gemm
from model_executor.kernels.triton.fp8_rows import quantize
from model_executor.kernels.triton.routing import Routes, route
from model_executor.specs.experts import ExpertsSpec, Routing
from model_executor.startup.dry_run import compile_dry_run
from model_executor.startup.phases import phase
from model_executor.weights.formats.fp8_spec import FP8_BLOCK

# Each timed launch has its own routing, so that the weights come from memory and not from L2.
ROUTINGS = 12
REPEATS = 3
# Every distinct tiling is a kernel to compile, so a new one must be faster by this factor.
WORTH_A_KERNEL = 1.01
Gemm = Callable[[Routes, Tiling], object]


def candidates(shape: ExpertShape, tokens: int) -> Iterator[Tiling]:
    load = tokens * shape.top_k / shape.experts
    if shape.fp8:
        yield from _fp8_candidates(load)
        return
    if load <= 16:
        for outputs, inputs, stages in product((32, 64), (64, 128, 256), (3, 4, 6)):
            yield Tiling(16, outputs, inputs, 4, stages)
    for pairs in (pairs for pairs in (32, 64) if pairs / 8 <= load <= pairs * 2):
        for outputs, inputs, stages in product((64, 128), (64, 128), (3, 4)):
            yield Tiling(pairs, outputs, inputs, 4 if outputs == 64 else 8, stages)
    if load >= 48:
        for (outputs, warps), stages in product(((64, 4), (128, 8), (256, 8)), (3, 4)):
            yield Tiling(128, outputs, 64, warps, stages)


def _fp8_candidates(load: float) -> Iterator[Tiling]:
    suits = {16: load <= 32, 32: 4 <= load <= 64, 64: load >= 8}
    for pairs, warps, stages in product(filter(suits.get, suits), (4, 8), (3, 4, 5)):
        yield Tiling(pairs, FP8_BLOCK, FP8_BLOCK, warps, stages)


@torch.inference_mode()
def tune(shape: ExpertShape) -> dict[int, Tilings]:
    """The fastest tilings for each token count that is a power of two."""
    random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    gate_up = _random_weight(shape, 2, shape.width, shape.hidden)
    weights = ExpertWeights(0, gate_up, _random_weight(shape, shape.hidden, shape.width), None)
    trials: dict[tuple[int, bool], Callable[[Tiling], None]] = {}
    least_sorted = sorts_from(current_gpu(), shape, torch.bfloat16.itemsize)
    # Batches of up to FEW_TOKENS are not tuned: their time depends on the neighbouring kernels.
    for power in range(FEW_TOKENS.bit_length(), ExpertsSpec.max_rows.bit_length()):
        most, tokens = 2**power, 2**power * 7 // 8
        if least_sorted is not None and most >= least_sorted:  # That kernel has one tiling.
            break
        routings = [_random_routes(shape, weights, tokens) for _ in range(ROUTINGS)]
        inputs = random(tokens, shape.hidden), random(tokens * shape.top_k, shape.width)
        for gated, x, matrices in zip(
            (True, False), inputs, (weights.gate_up, weights.down), strict=True
        ):
            assert isinstance(matrices, Tensor | Fp8Matrix)
            trials[most, gated] = partial(_run, _gemm_of(x, matrices, gated), routings)
    with phase("Compiling the candidates") as current, compile_dry_run(current):
        for (most, _), trial in trials.items():
            for tiling in candidates(shape, most):
                trial(tiling)
    best: dict[tuple[int, bool], Tiling] = {}
    with phase("Timing them") as current:
        for (most, gated), trial in trials.items():
            current.status = f"up to {most} tokens"
            times = {tiling: _time(partial(trial, tiling)) for tiling in candidates(shape, most)}
            if (previous := best.get((most // 2, gated))) in times:
                times[previous] /= WORTH_A_KERNEL
            best[most, gated] = min(times, key=times.__getitem__)
    return {most: Tilings(best[most, True], best[most, False]) for most, _ in best}


def _random_routes(shape: ExpertShape, weights: ExpertWeights, tokens: int) -> Routes:
    logits = torch.randn(tokens, shape.experts, device="cuda")
    is_real = torch.ones(tokens, dtype=torch.int32, device="cuda")
    return route(logits, is_real, Routing(shape.top_k, True), weights, grouped=True)


def _random_weight(shape: ExpertShape, *sizes: int) -> Tensor | Fp8Matrix:
    weight = torch.randn(shape.own_experts, *sizes, device="cuda", dtype=torch.bfloat16) * 0.02
    return Fp8Matrix.quantize(weight) if shape.fp8 else weight


def _gemm_of(x: Tensor, weights: Tensor | Fp8Matrix, gated: bool) -> Gemm:
    epilogue = Epilogue(activation="silu" if gated else None)
    if isinstance(weights, Tensor):
        return partial(expert_gemm, x, weights, epilogue=epilogue)
    if gated:
        return partial(fp8_activations, x, weights, epilogue=epilogue)
    return partial(fp8_expert_gemm, quantize(x), weights, epilogue=epilogue, dtype=x.dtype)


def _run(multiply: Gemm, routings: Sequence[Routes], tiling: Tiling) -> None:
    for routes in routings:
        multiply(routes, tiling)


def _time(work: Callable[[], None]) -> float:
    """The milliseconds that `work` takes in a CUDA graph, or infinity if it does not fit."""
    with suppress(OutOfResources):
        work()
        graph, times = torch.cuda.CUDAGraph(), []
        with torch.cuda.graph(graph):
            work()
        for _ in range(REPEATS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
        return float(min(times))
    return math.inf
