"""Gated MLPs, split by width."""

import torch
from torch import Tensor

from distributed.topology import Shard, ceil_div
from model_executor.batch import Batch
from model_executor.layers.context import LayerContext
from model_executor.layers.linear import Part, column_parallel, row_parallel
from model_executor.models.spec import MlpSpec


class MlpShard:
    """One rank's term of an MLP's output."""

    def __init__(self, spec: MlpSpec, name: str, shard: Shard, context: LayerContext) -> None:
        weights, hidden = context.weights, context.model.hidden_size
        span = shard.width_span(spec.width)
        gate, up, down = (
            Part(f"{name}.{x}_proj", spec.width, span) for x in ("gate", "up", "down")
        )
        self._gate_up = column_parallel(context, hidden, [gate, up], spec.bias)
        self._down = row_parallel(context, down, hidden, spec.bias)
        self._scale = (
            weights.whole(f"{name}.global_scale", 1, kind="norm") if spec.learned_scale else None
        )

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        out = self._down(self._gate_up.gated(x), out)
        return out if self._scale is None else out.mul_(self._scale)

    def into_norm(self, x: Tensor) -> Tensor:
        return self(x) if self._scale is not None else self._down.into_norm(self._gate_up.gated(x))


class Mlp:
    def __init__(self, spec: MlpSpec, name: str, context: LayerContext) -> None:
        shard = context.placement.dense_mlp
        self._shard = MlpShard(spec, f"{name}.mlp", shard, context)
        self._is_whole = shard.parts == 1
        self._is_convolved = bool(context.model.conv_taps)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if self._is_whole and len(x) > MlpSpec.most_rows:
            out, parts = torch.empty_like(x), ceil_div(len(x), MlpSpec.most_rows)
            for rows, target in zip(x.chunk(parts), out.chunk(parts), strict=True):
                self._shard(rows, target)
            return out
        if self._is_whole:
            return self._shard(x) if self._is_convolved else self._shard.into_norm(x)
        exchange = batch.exchange
        x = exchange.gather_mlp(x)
        return exchange.reduce_mlp(self._shard(x, exchange.partial_sum_buffer(len(x))))
