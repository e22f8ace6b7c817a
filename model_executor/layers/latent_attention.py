"""Multi-head latent attention (MLA), with its heads split over the attention group.

Decoding absorbs the up-projection into the query and the output, and attends to the latents
themselves. So does a short extension of a cached prefix. A longer prefill has enough queries to
repay expanding the latents to per-head keys and values.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from distributed.row_exchange import LayerOutput
from model_executor.attention.latent_backend import KvChunk, LatentPlan
from model_executor.batch import ForwardBatch, StepAttention
from model_executor.kernels.interface import Attend, LayerCache, Query
from model_executor.layers.context import BlockContext
from model_executor.layers.linear import Linear, SplitLinear, project_heads
from model_executor.specs.attention import EXPANDED_HEADS, LatentAttentionSpec

# The inner norms use this whatever `rms_norm_eps` says, as in the published model code.
LATENT_NORM_EPS = 1e-6


class LatentAttention:
    def __init__(
        self,
        spec: LatentAttentionSpec,
        context: BlockContext,
        more_down: Sequence[str] = (),
        more_up: Sequence[str] = (),
    ) -> None:
        """A subclass may add projections of the input, and of the query's latent, to the GEMMs."""
        parameters = context.parameters
        self._spec = spec.without_formats()
        self._context = context
        self._cache_index = context.cache_indices[0]
        self._heads = heads = len(spec.own_heads(context.placement.attention))

        query_down = "self_attn.q_proj"
        if spec.query_rank is not None:
            query_down = "self_attn.q_a_proj"
            self._query_norm = parameters.tensor("self_attn.q_a_layernorm.weight")
            self._query_up = SplitLinear(parameters, "self_attn.q_b_proj", *more_up)
        # The latent's projection is last, since it may end within a block of quantised weights.
        self._down = SplitLinear(parameters, query_down, *more_down, "self_attn.kv_a_proj_with_mqa")
        self._norm = parameters.tensor("self_attn.kv_a_layernorm.weight")

        # Each head's rows of the up-projection are those of its key, then those of its value.
        up = Linear.of(parameters, "self_attn.kv_b_proj").weight
        rows = range(spec.nope_dim + spec.value_dim)
        key_rows, value_rows = rows[: spec.nope_dim], rows[spec.nope_dim :]
        self._key_up = up.per_head(heads, key_rows, rows_are_inputs=True)
        self._value_up = up.per_head(heads, value_rows, rows_are_inputs=False)
        self._expansions = []  # Some heads, and their rows of the up-projection.
        for first in range(0, heads, EXPANDED_HEADS):
            end = min(first + EXPANDED_HEADS, heads)
            weight = up.rows(slice(first * len(rows), end * len(rows)))
            self._expansions.append((slice(first, end), weight))
        self._out = Linear.of(parameters, "self_attn.o_proj")

    def __call__(self, x: Tensor, batch: ForwardBatch) -> LayerOutput:
        (query,) = self._project(batch.exchange.gather_group(x), batch)
        cache, attended = batch.caches[self._cache_index], self._new_output(query)
        batch.breaks.eager(partial(self._attend, cache), query, attended)
        return project_heads(self._out, attended, batch.exchange)

    def _project(self, x: Tensor, batch: ForwardBatch) -> list[Tensor]:
        """Store the latents. Returns the query, and the outputs of `more_down` and `more_up`."""
        spec, kernels = self._spec, self._context.kernels
        query, *more, latent = self._down(x)
        if spec.query_rank is not None:
            normed = kernels.rms_norm(query, self._query_norm, LATENT_NORM_EPS)
            query, *more_up = self._query_up(normed)
            more += more_up
        query = query.unflatten(1, (self._heads, -1))
        kernels.rope_and_store_latent(
            query[..., spec.nope_dim :],
            latent,
            batch.tokens,
            self._context.rotary.cos_sin,
            batch.caches[self._cache_index],
            self._norm,
            LATENT_NORM_EPS,
            spec.interleaved_rope,
        )
        return [query, *more]

    def _new_output(self, query: Tensor) -> Tensor:
        return query.new_empty(len(query), self._heads, self._spec.value_dim)

    def _attend(self, cache: LayerCache, step: StepAttention, query: Tensor, out: Tensor) -> None:
        self._follow(step[self._spec], cache, query, out)

    def _follow(self, plan: LatentPlan, cache: LayerCache, query: Tensor, out: Tensor) -> None:
        if count := plan.absorbed_tokens:
            self._attend_absorbed(query[:count], cache, out[:count], plan.absorbed)
        for tokens, attend in plan.extensions:
            attended = out.new_empty(len(tokens), *out.shape[1:])
            self._attend_absorbed(query.index_select(0, tokens), cache, attended, [attend])
            out.index_copy_(0, tokens, attended)
        if plan.kv_chunks:
            self._attend_expanded(query, cache, out, plan.kv_chunks)

    def _attend_absorbed(
        self, query: Tensor, cache: LayerCache, out: Tensor, attends: Sequence[Attend]
    ) -> None:
        nope, rope = query.split([self._spec.nope_dim, self._spec.rope_dim], dim=-1)
        absorbed = query.new_empty(len(query), self._heads, self._spec.latent_dim)
        self._key_up(nope, absorbed)
        mixed = torch.empty_like(absorbed)
        for attend in attends:
            attend(Query(absorbed, tail=rope), cache, mixed)
        self._value_up(mixed, out)

    def _attend_expanded(
        self, query: Tensor, cache: LayerCache, out: Tensor, kv_chunks: Sequence[KvChunk]
    ) -> None:
        spec, attend = self._spec, self._context.kernels.attend_expanded
        log_sum = out.new_empty(out.shape[:2], dtype=torch.float32)
        for kv_slots, tiles in kv_chunks:
            entries = cache.keys.flatten(0, 2).index_select(0, kv_slots)
            if cache.scales is not None:
                entries = entries.to(out.dtype).mul_(cache.scales[0])
            latent, key_rope = entries.split([spec.latent_dim, spec.rope_dim], dim=1)
            for heads, weight in self._expansions:
                expanded = weight.linear(latent).unflatten(1, (-1, spec.nope_dim + spec.value_dim))
                results = out[:, heads], log_sum[:, heads]
                attend(query[:, heads], expanded, key_rope, tiles, *results, spec.scale)
                del expanded  # So that the next expansion reuses its memory.
