"""A mixture of experts: routing, the chosen experts' MLPs, and their weighted sum."""

import torch
from torch import Tensor

from model_executor.kernels.interface import ExpertWeights, Matrix
from model_executor.kernels.reference.activation import gated_product
from model_executor.specs.experts import Routing


def mix_experts(
    x: Tensor,
    router_logits: Tensor,
    is_real: Tensor,
    routing: Routing,
    experts: ExpertWeights,
    shared: Tensor | None,
    out: Tensor,
) -> None:
    """Write `shared` plus this rank's part of the mixture to `out`, which may be `x`.

    `x`, `shared` and `out` are [tokens, hidden], and `router_logits` is float32 [tokens, experts].
    `is_real`, [tokens], is 0 for padding, which goes to no expert.
    """
    ids, weights = choose_experts(router_logits, is_real, routing, experts.choice_bias)
    mix_choices(x, ids, weights, experts, shared, out)


def mix_choices(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: ExpertWeights,
    shared: Tensor | None,
    out: Tensor,
) -> None:
    """As `mix_experts`, with the `ids` and `weights` of `choose_experts`."""
    ids = ids - experts.first
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        if 0 <= expert < experts.down.shape[0]:
            rows, choices = (ids == expert).nonzero(as_tuple=True)
            gate_up = _apply(x[rows], experts.gate_up, experts.gate_up_bias, expert)
            activated = gated_product(gate_up, experts.activation, experts.limit)
            result = _apply(activated, experts.down, experts.down_bias, expert)
            if experts.gains is not None:
                result = result * experts.gains[expert]
            total[rows] += result * weights[rows, choices, None]
    out.copy_(total if shared is None else total + shared)


def _apply(x: Tensor, matrices: Matrix, biases: Tensor | None, expert: int) -> Tensor:
    own = matrices[expert]
    weight = own if isinstance(own, Tensor) else own.dequantize(x.dtype)
    result = x @ weight.flatten(0, -2).T
    return result if biases is None else result + biases[expert].flatten()


def choose_experts(
    logits: Tensor, is_real: Tensor, routing: Routing, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights, both [rows, top_k]. A row of padding has the id -1."""
    scores = logits
    if not routing.prescored:
        scores = logits.sigmoid() if routing.biased_sigmoid else logits.softmax(-1)
    merit = scores if bias is None else scores + bias
    if routing.groups > 1:
        grouped = merit.unflatten(-1, (routing.groups, -1))
        group_merit = grouped.topk(2 if routing.biased_sigmoid else 1).values.sum(-1)
        closed = torch.ones_like(group_merit, dtype=torch.bool)
        closed.scatter_(1, group_merit.topk(routing.top_groups).indices, False)
        merit = grouped.masked_fill(closed[..., None], -torch.inf).flatten(1)
    ids = merit.topk(routing.top_k).indices
    weights = scores.gather(1, ids)
    if routing.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return torch.where(is_real[:, None] != 0, ids, -1), weights * routing.scale
