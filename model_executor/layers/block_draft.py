"""The attention of a DFlash or DSpark draft, and its backend."""

from collections.abc import Sequence

from msgspec.structs import replace
from torch import Tensor

from model_executor.attention.backend import BackendContext, StepLayout
from model_executor.attention.paged_backend import PagedBackend
from model_executor.kernels.interface import Attend, LayerCache, Tokens
from model_executor.layers.attention import Attention
from model_executor.layers.context import BlockContext
from model_executor.layers.linear import Linear
from model_executor.specs.block_draft import DraftAttentionSpec


class DraftAttention(Attention):
    def __init__(self, spec: DraftAttentionSpec, context: BlockContext) -> None:
        super().__init__(spec, context)
        assert isinstance(self._qkv, Linear)  # Unquantised projections always share one matrix.
        after_queries = slice(self._query_heads * spec.head_dim, None)
        bias = None if self._qkv.bias is None else self._qkv.bias[after_queries]
        self._keys_and_values = Linear(self._qkv.weight.rows(after_queries), bias)

    def store(
        self, features: Tensor, table_tokens: Sequence[Tokens], caches: Sequence[LayerCache]
    ) -> None:
        """Cache keys and values that are made from `features`, [tokens, hidden]."""
        context = self._context
        heads = self._keys_and_values(features).view(len(features), -1, self._spec.head_dim)
        cache, cos_sin = caches[self._cache_index], context.rotary.cos_sin
        context.kernels.rope_and_store(
            heads, table_tokens[cache.table], cos_sin, cache, self._qk_norm, context.model.norm_eps
        )


class DraftBackend(PagedBackend):
    def __init__(self, spec: DraftAttentionSpec, context: BackendContext) -> None:
        # The draft never attends in a prefill, so FlashInfer is not built for it.
        config = replace(context.config, attention_backend="triton")
        super().__init__(spec, context._replace(config=config))
        self._bidirectional = not spec.causal

    def plan(self, step: StepLayout) -> dict[int, list[Attend]]:
        tiles = [one._replace(bidirectional=self._bidirectional) for one in step.tiles]
        return super().plan(step._replace(tiles=tiles))
