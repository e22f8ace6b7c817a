"""Kernels whose result for a token does not depend on the rest of the batch, in plain torch.

BLAS chooses a sum's order by the shape of the whole GEMM, so here each token gets its own GEMM.
The shapes are those of the reference kernels of the same names.
"""

from dataclasses import replace

import torch
from torch import Tensor

from model_executor.kernels.compressed import StreamGate
from model_executor.kernels.four_bit_matrix import FourBitMatrix
from model_executor.kernels.fp8_matrix import Fp8Heads, Fp8Matrix
from model_executor.kernels.interface import Attend, ExpertWeights, HeadLayout, QueryTiles, Score
from model_executor.kernels.reference import (
    activation,
    experts,
    gates,
    indexer,
    linear,
    paged_attention,
    routed_rows,
    streams,
)
from model_executor.kernels.reference.fp8 import dequantize_heads
from model_executor.kernels.reference.suite import REFERENCE_KERNELS
from model_executor.specs.experts import Routing


def _alone(x: Tensor) -> list[Tensor]:
    """A copy of each row, since even a row's alignment in memory can change the order of a sum."""
    return [row.clone() for row in x.split(1)]


def _linear(
    x: Tensor, weight: Tensor, out: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    result = torch.cat([linear.linear(row, weight, None, bias) for row in _alone(x)])
    return result if out is None else out.copy_(result)


def _gated_linear(x: Tensor, gate_up: Tensor) -> Tensor:
    return torch.cat([linear.gated_linear(row, gate_up) for row in _alone(x)])


def _silu_and_mul(gate_up: Tensor) -> Tensor:
    return torch.cat([activation.silu_and_mul(row) for row in _alone(gate_up)])


def _gelu_and_mul(gate_up: Tensor) -> Tensor:
    return torch.cat([activation.gelu_and_mul(row) for row in _alone(gate_up)])


def _mul_by_sigmoid(x: Tensor, gate: Tensor) -> None:
    for row, own in zip(x.split(1), _alone(gate), strict=True):
        gates.mul_by_sigmoid(row, own)


def _gate_rows(out: Tensor, x: Tensor, weight: Tensor) -> None:
    for row, own in zip(out.split(1), _alone(x), strict=True):
        gates.gate_rows(row, own, weight)


def _norm_heads(x: Tensor, weight: Tensor | None, gate: Tensor | None, eps: float) -> None:
    for index, row in enumerate(x.split(1)):
        gates.norm_heads(row, weight, None if gate is None else gate[index, None].clone(), eps)


def _per_head(x: Tensor, weights: Tensor, out: Tensor) -> None:
    for row, target in zip(_alone(x), out.split(1), strict=True):
        linear.per_head(row, weights, result := target.new_empty(target.shape))
        target.copy_(result)


def _fp8_linear(
    x: Tensor, weight: Fp8Matrix, out: Tensor | None = None, partials: bool = False
) -> Tensor:
    return _linear(x, weight.dequantize(x.dtype), out)


def _fp8_mlp(
    gate_up: Fp8Matrix,
    down: Fp8Matrix,
    x: Tensor,
    out: Tensor | None = None,
    partials: bool = False,
) -> Tensor:
    activated = _gated_linear(x, gate_up.dequantize(x.dtype))
    return _fp8_linear(activated, down, out)


def _fp8_per_head(x: Tensor, weights: Fp8Heads, out: Tensor) -> None:
    _per_head(x, dequantize_heads(x, weights), out)


def _four_bit_linear(
    x: Tensor,
    weight: FourBitMatrix,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    partials: bool = False,
) -> Tensor:
    return _linear(x, weight.dequantize(x.dtype), out, bias)


def _four_bit_gated(x: Tensor, gate_up: FourBitMatrix) -> Tensor:
    return _gated_linear(x, gate_up.dequantize(x.dtype))


def _mix_experts(
    x: Tensor,
    router_logits: Tensor,
    is_real: Tensor,
    routing: Routing,
    weights: ExpertWeights,
    shared: Tensor | None,
    out: Tensor,
) -> None:
    for index, (row, logits) in enumerate(zip(_alone(x), _alone(router_logits), strict=True)):
        own = slice(index, index + 1)
        extra = None if shared is None else shared[own]
        experts.mix_experts(row, logits, is_real[own], routing, weights, extra, out[own])


def _pack_routed(
    x: Tensor, router_logits: Tensor, is_real: Tensor, routing: Routing, weights: ExpertWeights
) -> Tensor:
    tokens = zip(_alone(x), _alone(router_logits), is_real.split(1), strict=True)
    return torch.cat([routed_rows.pack_routed(*token, routing, weights) for token in tokens])


def _mix_routed(
    packed: Tensor,
    expert_count: int,
    routing: Routing,
    weights: ExpertWeights,
    shared: Tensor | None,
    out: Tensor,
) -> None:
    for index in range(len(packed)):
        own = slice(index, index + 1)
        extra = None if shared is None else shared[own]
        routed_rows.mix_routed(packed[own], expert_count, routing, weights, extra, out[own])


def _mix_streams(branch: Tensor | None, own: Tensor, mixing: Tensor, gate: StreamGate) -> Tensor:
    branches = [None] * len(own) if branch is None else branch.split(1)
    rows = zip(branches, own.split(1), mixing.split(1), strict=True)
    return torch.cat([streams.mix_streams(*row, gate) for row in rows])


def _one_token_each(tiles: QueryTiles) -> QueryTiles:
    starts = torch.arange(int(tiles.starts[0]), int(tiles.starts[-1]) + 1)
    return tiles._replace(starts=starts, width=1)


def _plan_index_scores(tiles: QueryTiles, top_k: int) -> Score:
    return indexer.plan_index_scores(_one_token_each(tiles), top_k)


def _plan_paged_attention(tiles: QueryTiles, heads: HeadLayout) -> Attend:
    if not tiles.bidirectional:  # A bidirectional tile is a whole canvas in any batch.
        tiles = _one_token_each(tiles)
    return paged_attention.plan_paged_attention(tiles, heads)


INVARIANT_KERNELS = replace(
    REFERENCE_KERNELS,
    linear_partials=_linear,
    linear=_linear,
    gated_linear=_gated_linear,
    silu_and_mul=_silu_and_mul,
    gelu_and_mul=_gelu_and_mul,
    mul_by_sigmoid=_mul_by_sigmoid,
    gate_rows=_gate_rows,
    norm_heads=_norm_heads,
    per_head=_per_head,
    four_bit_linear=_four_bit_linear,
    four_bit_gated=_four_bit_gated,
    fp8_linear=_fp8_linear,
    fp8_mlp=_fp8_mlp,
    fp8_per_head=_fp8_per_head,
    mix_experts=_mix_experts,
    pack_routed=_pack_routed,
    mix_routed=_mix_routed,
    mix_streams=_mix_streams,
    plan_index_scores=_plan_index_scores,
    plan_paged_attention=_plan_paged_attention,
)
