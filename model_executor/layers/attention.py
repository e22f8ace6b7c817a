"""Grouped-query attention, with its heads split over the attention group."""

from functools import partial

from torch import Tensor

from distributed.row_exchange import LayerOutput
from model_executor.batch import ForwardBatch, StepAttention
from model_executor.kernels.interface import LayerCache, Query
from model_executor.layers.context import BlockContext
from model_executor.layers.linear import Linear, fused_linear, project_heads
from model_executor.specs.attention import SINKS, AttentionSpec


class Attention:
    def __init__(self, spec: AttentionSpec, context: BlockContext) -> None:
        parameters = context.parameters
        self._spec = spec.without_formats()
        self._context = context
        (self._cache_index,) = context.cache_indices
        self._query_heads = len(spec.heads(context.placement.attention)[0])
        self._qkv = fused_linear(parameters, *(f"self_attn.{name}_proj" for name in spec.projected))
        self._out = Linear.of(parameters, "self_attn.o_proj")
        self._sinks = parameters.tensor(SINKS) if spec.sinks else None
        self._qk_norm = None
        if spec.qk_norm:
            names = (f"self_attn.{name}_norm.weight" for name in "qk" if name in spec.projected)
            norms = parameters.tensor(*names)
            self._qk_norm = norms.view(2, spec.head_dim)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> LayerOutput:
        x = batch.exchange.gather_group(x)
        qkv = self._qkv(x).view(len(x), -1, self._spec.head_dim)
        return project_heads(self._out, self._attend_heads(x, qkv, batch), batch.exchange)

    def _attend_heads(self, x: Tensor, qkv: Tensor, batch: ForwardBatch) -> Tensor:
        """[tokens, query heads, dim], from `qkv`, [tokens, all heads, dim]."""
        cache = batch.caches[self._cache_index]
        query, _, bias, _ = self._encode_and_store(x, qkv, cache, batch)
        attended = query.new_empty(query.shape)
        batch.breaks.eager(partial(self._attend, cache), query, bias, attended)
        return attended

    def _encode_and_store(
        self, x: Tensor, qkv: Tensor, cache: LayerCache, batch: ForwardBatch
    ) -> Query:
        """Apply the positions, and store keys and values. `qkv` is [tokens, all heads, dim]."""
        context, query = self._context, qkv[:, : self._query_heads]
        cos_sin, query_gains = context.rotary
        context.kernels.rope_and_store(
            qkv,
            batch.table_tokens[cache.table],
            cos_sin,
            cache,
            self._qk_norm,
            context.model.norm_eps,
        )
        if query_gains is not None:
            query.mul_(query_gains.index_select(0, batch.tokens.positions))
        return Query(query)

    def _attend(
        self,
        cache: LayerCache,
        step: StepAttention,
        query: Tensor,
        bias: Tensor | None,
        out: Tensor,
    ) -> None:
        for attend in step[self._spec][cache.table]:
            attend(Query(query, bias=bias, sinks=self._sinks), cache, out)
