"""MLA over the keys that an indexer chooses for each token. `sparse_backend` plans its steps."""

from functools import partial

from torch import Tensor

from distributed.row_exchange import LayerOutput
from model_executor.attention.sparse_backend import SparsePlan
from model_executor.batch import ForwardBatch, StepAttention
from model_executor.kernels.interface import IndexQuery, LayerCache
from model_executor.layers.context import BlockContext
from model_executor.layers.latent_attention import LatentAttention
from model_executor.layers.linear import Linear, project_heads
from model_executor.specs.sparse_attention import INDEXER, SharedChoiceSpec, SparseAttentionSpec

KEY_NORM_EPS = 1e-6


class _ChosenKeysAttention(LatentAttention):
    def _attend(self, cache: LayerCache, step: StepAttention, query: Tensor, out: Tensor) -> None:
        plan: SparsePlan = step[self._spec]
        slots = cache.keys.flatten(0, 2)[:, None, None]  # Each KV slot as a page of its own.
        for tokens, attend in plan.attends:
            self._attend_absorbed(query[tokens], cache._replace(keys=slots), out[tokens], [attend])
        self._follow(plan.dense, cache, query, out)


class SharedChoiceAttention(_ChosenKeysAttention):
    def __init__(self, spec: SharedChoiceSpec, context: BlockContext) -> None:
        super().__init__(spec.chooser, context)


class SparseAttention(_ChosenKeysAttention):
    def __init__(self, spec: SparseAttentionSpec, context: BlockContext) -> None:
        super().__init__(spec, context, more_down=[f"{INDEXER}.wk"], more_up=[f"{INDEXER}.wq_b"])
        parameters = context.parameters
        self._indexer = spec.indexer
        self._head_weights = Linear.of(parameters, f"{INDEXER}.weights_proj")
        norm = parameters.tensor(f"{INDEXER}.k_norm.weight", f"{INDEXER}.k_norm.bias")
        self._key_norm = norm.view(2, -1)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> LayerOutput:
        context, x = self._context, batch.exchange.gather_group(x)
        cache, index_cache = (batch.caches[index] for index in context.cache_indices)
        query, key, heads = self._project(x, batch)
        heads = heads.unflatten(1, (self._indexer.heads, -1))
        context.kernels.rope_and_store_index(
            heads,
            key,
            batch.tokens,
            context.rotary.cos_sin,
            index_cache,
            self._key_norm,
            KEY_NORM_EPS,
            self._indexer.interleaved_rope,
        )
        # The model's two positive factors on a score are left out, since they change no choice.
        weights, attended = self._head_weights(x), self._new_output(query)
        choose_and_attend = partial(self._choose_and_attend, cache, index_cache)
        batch.breaks.eager(choose_and_attend, heads, weights, query, attended)
        return project_heads(self._out, attended, batch.exchange)

    def _choose_and_attend(
        self,
        cache: LayerCache,
        index_cache: LayerCache,
        step: StepAttention,
        heads: Tensor,
        weights: Tensor,
        query: Tensor,
        out: Tensor,
    ) -> None:
        plan: SparsePlan = step[self._spec]
        for tokens, choose in plan.choices:
            choose(IndexQuery(heads[tokens], weights[tokens]), index_cache)
        self._attend(cache, step, query, out)
