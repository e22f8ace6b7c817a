"""A mixture of experts that spans all ranks: split by expert, and then by width."""

import torch
from torch import Tensor

from model_executor.batch import Batch
from model_executor.kernels.reference.experts import ExpertWeights
from model_executor.layers.context import LayerContext
from model_executor.layers.mlp import MlpShard
from model_executor.models.spec import ExpertsSpec, MlpSpec

# No score outweighs it, so a shared expert is routed like any other.
ALWAYS_CHOSEN_BIAS = 1e30


class Experts:
    def __init__(self, spec: ExpertsSpec, name: str, context: LayerContext) -> None:
        self._routing = spec.routing
        self._kernels = context.kernels
        self._router = context.weights.whole(
            f"{name}.{spec.names.router}.weight",
            spec.count,
            context.model.hidden_size,
            kind="matrix",
        )
        self._experts = _bind_experts(spec, name, context)
        self._scale = self._shared = None
        if spec.learned_scale:
            self._scale = context.weights.whole(
                f"{name}.{spec.names.router}.global_scale", 1, kind="norm"
            )
        if spec.shared_width:
            shared, everywhere = MlpSpec(spec.shared_width), context.placement.world
            self._shared = MlpShard(shared, f"{name}.mlp.shared_experts", everywhere, context)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        exchange = batch.exchange
        x = exchange.gather_mlp(x)
        partial = exchange.partial_sum_buffer(len(x))
        for start in range(0, len(x), ExpertsSpec.most_rows):
            rows = slice(start, start + ExpertsSpec.most_rows)
            self._mix(x[rows], batch.is_real[rows], partial[rows])
        return exchange.reduce_mlp(partial if self._scale is None else partial.mul_(self._scale))

    def _mix(self, x: Tensor, is_real: Tensor, out: Tensor) -> None:
        logits = x.new_empty(len(x), len(self._router), dtype=torch.float32)
        self._kernels.project(x, self._router, logits)
        shared = self._shared(x) if self._shared else None
        self._kernels.mix_experts(x, logits, is_real, self._routing, self._experts, shared, out)


def _bind_experts(spec: ExpertsSpec, layer: str, context: LayerContext) -> ExpertWeights:
    weights, hidden, width = context.weights, context.model.hidden_size, spec.width
    own = context.placement.experts.span(spec.count)
    span = context.placement.expert_width.width_span(width)
    gate_up = weights.allocate(len(own), 2 * len(span), hidden)
    down = weights.allocate(len(own), hidden, len(span))
    gate, up = gate_up.chunk(2, dim=1)
    routed = spec.count - spec.always_chosen
    layouts = [
        ("gate", gate, (width, hidden), (span,)),
        ("up", up, (width, hidden), (span,)),
        ("down", down, (hidden, width), (range(hidden), span)),
    ]
    for kind, target, shape, spans in layouts:
        name = f"{layer}.{getattr(spec.names, kind)}.weight"
        if "{}" in name:
            for expert in range(routed):
                if expert in own:
                    weights.bind(name.format(expert), shape, target[expert - own.start], *spans)
                else:
                    weights.expect(name.format(expert), shape)
            continue
        stacks = {name: range(routed)}
        if spec.always_chosen:
            stacks[f"{layer}.mlp.shared_experts.{kind}_proj.weight"] = range(routed, spec.count)
        for name, held in stacks.items():
            start = max(own.start, held.start)
            end = max(min(own.stop, held.stop), start)
            part, in_stack = (
                target[start - own.start : end - own.start],
                range(start - held.start, end - held.start),
            )
            weights.bind(name, (len(held), *shape), part, in_stack, *spans)

    bias = None
    if spec.routing.biased_sigmoid:
        bias = weights.allocate(spec.count, dtype=torch.float32).fill_(ALWAYS_CHOSEN_BIAS)
        name = f"{layer}.{spec.names.router}.e_score_correction_bias"
        weights.bind(name, (routed,), bias[:routed], kind="bias")
    return ExpertWeights(own.start, gate_up, down, bias)
