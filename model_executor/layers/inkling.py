"""Inkling's own blocks: attention biased by distance, and short convolutions."""

import torch
from torch import Tensor

from distributed.row_exchange import LayerOutput, ReduceOver
from model_executor.batch import ForwardBatch
from model_executor.kernels.interface import LayerCache, Query
from model_executor.layers.attention import Attention
from model_executor.layers.context import BlockContext
from model_executor.layers.linear import Linear
from model_executor.specs.inkling import InklingAttentionSpec, OutputConvolutionSpec


class ShortConvolution:
    """The checkpoint's convolutions `modules`, over adjacent channels, as one."""

    def __init__(self, context: BlockContext, *modules: str) -> None:
        weights = (f"{module}.conv1d.weight" for module in modules)
        self._weight = context.parameters.tensor(*weights)[:, 0]
        (self._state,) = context.slot_states
        self._context = context

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """`x` has all of the attention group's rows."""
        context = self._context
        return context.kernels.convolve(
            x, self._weight, self._state, batch, context.page_size, False
        )


class InklingAttention(Attention):
    def __init__(self, spec: InklingAttentionSpec, context: BlockContext) -> None:
        super().__init__(spec, context)
        self._relative = spec.relative
        self._convolve = ShortConvolution(context, "self_attn.k_sconv", "self_attn.v_sconv")
        self._bias_features = Linear.of(context.parameters, "self_attn.r_proj")
        self._bias_by_distance = context.parameters.tensor("self_attn.rel_logits_proj.proj")

    def _encode_and_store(
        self, x: Tensor, qkv: Tensor, cache: LayerCache, batch: ForwardBatch
    ) -> Query:
        context, query = self._context, qkv[:, : self._query_heads]
        keys_and_values = qkv[:, self._query_heads :].flatten(1)
        keys_and_values.copy_(self._convolve(keys_and_values, batch))
        # With no rotary table, this kernel only normalises and stores.
        context.kernels.rope_and_store(
            qkv, batch.table_tokens[cache.table], None, cache, self._qk_norm, context.model.norm_eps
        )
        return Query(query, bias=self._relative_bias(x, query, batch.tokens.positions))

    def _relative_bias(self, x: Tensor, query: Tensor, positions: Tensor) -> Tensor:
        """[tokens, heads, extent]. Past `log_floor`, the bias and `query` are both scaled up."""
        relative = self._relative
        features = self._bias_features(x).view(len(x), -1, relative.dim)
        if relative.log_floor is not None:
            growth = torch.log(((positions + 1) / relative.log_floor).clamp(min=1))
            gain = (1 + relative.log_alpha * growth)[:, None, None]
            query.mul_(gain)
            features.mul_(gain)
        bias = self._context.kernels.linear(features.flatten(0, 1), self._bias_by_distance.T)
        return bias.view(len(x), -1, relative.extent)


class OutputConvolution:
    """Convolves a block's reduced output. A group's ranks all run it, and keep equal state."""

    def __init__(self, spec: OutputConvolutionSpec, context: BlockContext) -> None:
        self._convolve = ShortConvolution(context, spec.module)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> LayerOutput:
        if not batch.exchange.scattered:
            return LayerOutput(self._convolve(x, batch), ReduceOver.NONE)
        # Taps reach rows that other ranks hold. `x` may lie in the workspace, so the rows are
        # gathered into a new tensor.
        group = batch.exchange.groups.attention
        convolved = self._convolve(group.all_gather(x), batch)
        return LayerOutput(convolved.chunk(group.size)[group.index], ReduceOver.NONE)
