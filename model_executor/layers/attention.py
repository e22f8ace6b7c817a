"""Grouped-query attention, with its heads split over the attention group."""

from functools import partial

from torch import Tensor

from model_executor.batch import Batch, StepAttention
from model_executor.kv_cache import LayerCache
from model_executor.layers.context import LayerContext
from model_executor.layers.linear import Part, column_parallel, row_parallel
from model_executor.models.spec import AttentionSpec


class Attention:
    def __init__(self, spec: AttentionSpec, name: str, context: LayerContext) -> None:
        self._spec = spec
        self._context = context
        weights, hidden, dim = context.weights, context.model.hidden_size, spec.head_dim
        query_heads, kv_heads = spec.heads(context.placement.attention)
        self._query_heads = len(query_heads)
        projections = [
            Part.of_heads(f"{name}.q_proj", spec.query_heads, query_heads, dim),
            Part.of_heads(f"{name}.k_proj", spec.kv_heads, kv_heads, dim),
            Part.of_heads(f"{name}.v_proj", spec.kv_heads, kv_heads, dim),
        ]
        self._qkv = column_parallel(weights, hidden, projections, spec.qkv_bias)
        out = Part.of_heads(f"{name}.o_proj", spec.query_heads, query_heads, dim)
        self._out = row_parallel(weights, out, hidden, spec.out_bias)
        self._qk_norm = weights.allocate(2, dim) if spec.qk_norm else None
        if self._qk_norm is not None:
            weights.bind(f"{name}.q_norm.weight", (dim,), self._qk_norm[0], kind="norm")
            weights.bind(f"{name}.k_norm.weight", (dim,), self._qk_norm[1], kind="norm")

    def __call__(self, x: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        context, exchange = self._context, batch.exchange
        x = exchange.gather_group(x)
        qkv = self._qkv(x).view(len(x), -1, self._spec.head_dim)
        context.kernels.rope_and_store(
            qkv, batch.tokens, context.cos_sin, cache, self._qk_norm, context.model.norm_eps
        )
        query = qkv[:, : self._query_heads]
        attended = query.new_empty(query.shape)
        batch.breaks.eager(partial(self._attend, cache), query, attended)
        return exchange.reduce_group(
            self._out(attended.flatten(1), exchange.partial_sum_buffer(len(x)))
        )

    def _attend(self, cache: LayerCache, step: StepAttention, query: Tensor, out: Tensor) -> None:
        for attend in step.work[self._spec]:
            attend(query, cache, out, None)
