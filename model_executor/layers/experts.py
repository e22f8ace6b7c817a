"""A mixture of experts that spans all ranks: split by expert, and then by width."""

import torch
from torch import Tensor

from model_executor.batch import Batch
from model_executor.kernels.reference.experts import ExpertWeights
from model_executor.layers.context import LayerContext
from model_executor.layers.mlp import MlpShard
from model_executor.models.spec import ExpertsSpec, MlpSpec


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
        self._shared = None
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
        return exchange.reduce_mlp(partial)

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
    names = [f"{layer}.{name}.weight" for name in (spec.names.gate, spec.names.up, spec.names.down)]

    if "{}" in spec.names.gate:
        layouts = [
            (gate, (width, hidden), (span,)),
            (up, (width, hidden), (span,)),
            (down, (hidden, width), (range(hidden), span)),
        ]
        for name, (target, shape, spans) in zip(names, layouts, strict=True):
            for expert in range(spec.count):
                if expert in own:
                    weights.bind(name.format(expert), shape, target[expert - own.start], *spans)
                else:
                    weights.expect(name.format(expert), shape)
    else:
        stacked = (spec.count, 2 * width, hidden)
        weights.bind(names[0], stacked, gate, own, span)
        weights.bind(names[1], stacked, up, own, range(width + span.start, width + span.stop))
        weights.bind(names[2], (spec.count, hidden, width), down, own, range(hidden), span)

    bias = None
    if spec.routing.biased_sigmoid:
        bias_name = f"{layer}.{spec.names.router}.e_score_correction_bias"
        bias = weights.whole(bias_name, spec.count, kind="bias", dtype=torch.float32)
    return ExpertWeights(own.start, gate_up, down, bias)
