"""Gemma 4's own blocks."""

from dataclasses import replace

import torch
from torch import Tensor

from distributed.row_exchange import LayerOutput, ReduceOver
from model_executor.batch import ForwardBatch
from model_executor.kernels.interface import LayerCache, Query
from model_executor.layers.attention import Attention
from model_executor.layers.context import BlockContext
from model_executor.layers.experts import Experts
from model_executor.layers.mlp import Mlp
from model_executor.layers.norm import RmsNorm
from model_executor.specs import gemma


def _norm(context: BlockContext, name: str) -> RmsNorm:
    return RmsNorm(context.parameters.tensor(name), context.model, context.kernels)


class GemmaAttention(Attention):
    def __init__(self, spec: gemma.GemmaAttentionSpec, context: BlockContext) -> None:
        self._borrows = spec.borrowed_cache is not None
        if spec.borrowed_cache is not None:
            context = replace(context, cache_indices=[spec.borrowed_cache])
        super().__init__(spec, context)

    def _encode_and_store(
        self, x: Tensor, qkv: Tensor, cache: LayerCache, batch: ForwardBatch
    ) -> Query:
        if self._borrows:  # Given a cache of no heads, the kernel encodes only the queries.
            cache = cache._replace(keys=cache.keys[:, :0], values=cache.values[:, :0])
        else:
            values = qkv[:, -cache.values.shape[1] :]
            self._context.kernels.norm_heads(values, None, None, self._context.model.norm_eps)
        return super()._encode_and_store(x, qkv, cache, batch)


class GemmaExperts(Experts):
    def __init__(self, spec: gemma.GemmaExpertsSpec, context: BlockContext) -> None:
        parameters = context.parameters
        super().__init__(spec, context, parameters.tensor(gemma.EXPERT_GAINS))
        self._dense = Mlp(spec.dense, context)
        self._router_scale = parameters.tensor(gemma.ROUTER_SCALE)
        self._input_weight = parameters.tensor(gemma.EXPERTS_INPUT_NORM)
        ones = torch.ones_like(self._input_weight)
        self._plain_norm = RmsNorm(ones, context.model, context.kernels)
        self._dense_norm, self._experts_norm = (_norm(context, one) for one in gemma.BRANCH_NORMS)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> LayerOutput:
        assert batch.residual is not None
        reduce = batch.exchange.reduce
        dense = self._dense_norm(reduce(self._dense(x, batch)))
        routed = self._dispatch(self._plain_norm(batch.residual), self._route, batch)
        routed.rows.mul_(self._input_weight)
        mixed = reduce(self._dispatcher.combine(self._compute(routed), routed))
        return LayerOutput(dense.add_(self._experts_norm(mixed)), ReduceOver.NONE)

    def _route(self, x: Tensor) -> Tensor:
        return super()._route(x * self._router_scale).mul_(x.shape[1] ** -0.5)


class OutputNorm:
    def __init__(self, spec: gemma.OutputNormSpec, context: BlockContext) -> None:
        self._norm = _norm(context, gemma.ATTENTION_NORM)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> LayerOutput:
        return LayerOutput(self._norm(x), ReduceOver.NONE)


class LayerEnd:
    def __init__(self, spec: gemma.LayerEndSpec, context: BlockContext) -> None:
        parameters = context.parameters
        self._kernels = context.kernels
        self._norm = _norm(context, gemma.MLP_NORM)
        self._scale = parameters.tensor(gemma.LAYER_SCALE)
        self._input_columns = spec.input_columns and slice(*spec.input_columns)
        if spec.input_columns:
            self._gate = parameters.matrix(gemma.INPUT_GATE)
            self._projection = parameters.matrix(gemma.INPUT_PROJECTION)
            self._input_norm = _norm(context, gemma.INPUT_NORM)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> LayerOutput:
        assert batch.residual is not None
        residual, out = batch.residual, self._norm(x)
        if batch.layer_inputs is not None:
            gate = self._gate.linear(residual.add_(out))
            gate_up = torch.cat([gate, batch.layer_inputs[:, self._input_columns]], dim=1)
            out = self._input_norm(self._projection.linear(self._kernels.gelu_and_mul(gate_up)))
        # The decoder adds the last output to the residual, so each is scaled apart.
        residual.mul_(self._scale)
        return LayerOutput(out.mul_(self._scale), ReduceOver.NONE)


class LayerInputs:
    def __init__(self, spec: gemma.LayerInputsSpec, context: BlockContext) -> None:
        self._dim = spec.dim
        self._table = context.parameters.tensor(gemma.INPUTS_TABLE)
        self._projection = context.parameters.matrix(gemma.INPUTS_PROJECTION)
        self._norm = _norm(context, gemma.INPUTS_NORM)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> LayerOutput:
        """[rows, layers * dim], from the tokens' embeddings."""
        projected = self._projection.linear(x).mul_(x.shape[1] ** -0.5)
        inputs = self._norm(projected.view(-1, self._dim)).view_as(projected)
        looked_up = self._table.index_select(0, batch.exchange.held_rows(batch.tokens.ids))
        inputs.add_(looked_up, alpha=self._dim**0.5)
        return LayerOutput(inputs.mul_(0.5**0.5), ReduceOver.NONE)
