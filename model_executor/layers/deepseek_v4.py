"""DeepSeek-V4's own blocks. Their specs say what each keeps, and how it is split."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from distributed.row_exchange import LayerOutput
from model_executor.attention.compressed_backend import CompressedPlan
from model_executor.batch import ForwardBatch, StepAttention
from model_executor.kernels.compressed import Compressor, Entries, Recent, WindowHeads
from model_executor.kernels.interface import IndexQuery, LayerCache
from model_executor.layers.context import BlockContext
from model_executor.layers.dispatch import Router
from model_executor.layers.experts import Experts
from model_executor.layers.linear import Linear, SplitLinear, fused_linear, project_heads
from model_executor.specs.deepseek_v4 import INDEXER, CompressedAttentionSpec, SoftplusExpertsSpec
from model_executor.specs.experts import ExpertsSpec


class CompressedAttention:
    def __init__(self, spec: CompressedAttentionSpec, context: BlockContext) -> None:
        parameters = context.parameters
        eps, cos_sin = context.model.norm_eps, context.rotary.cos_sin
        self._spec, self._context = spec.without_formats(), context
        self._groups = spec.groups // context.placement.attention.parts
        self._down = SplitLinear(parameters, "attn.wq_a", "attn.wkv")
        self._query_norm = parameters.tensor("attn.q_norm.weight")
        self._key_norm = parameters.tensor("attn.kv_norm.weight")
        index_query = [f"{INDEXER}.wq_b"] if spec.indexer else []
        self._up = SplitLinear(parameters, "attn.wq_b", *index_query)
        self._heads = WindowHeads(parameters.tensor("attn.attn_sink"), spec.window, eps, cos_sin)
        by_group = Linear.of(parameters, "attn.wo_a").weight
        self._by_group = by_group.per_head(
            self._groups, range(spec.group_rank), rows_are_inputs=False
        )
        self._out = Linear.of(parameters, "attn.wo_b")

        self._compressors = [
            Compressor(
                parameters.tensor(f"{one}.ape"),
                parameters.tensor(f"{one}.norm.weight"),
                eps,
                cos_sin,
            )
            for one in spec.compressors
        ]
        if spec.ratio:
            modules = [f"{one}.{part}" for one in spec.compressors for part in ("wkv", "wgate")]
            head_weights = [f"{INDEXER}.weights_proj"] if spec.indexer else []
            self._project = fused_linear(parameters, *modules, *head_weights)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> LayerOutput:
        spec, context, kernels = self._spec, self._context, self._context.kernels
        x, positions = batch.exchange.gather_group(x), batch.tokens.positions
        _, _, eps, cos_sin = self._heads
        latent, key = self._down(x)
        kernels.norm_and_turn(key[:, None], positions, cos_sin, self._key_norm, eps)
        query, *index_query = self._up(kernels.rms_norm(latent, self._query_norm, eps))
        query = query.unflatten(1, (-1, spec.dim))
        caches = [
            batch.caches[index].keys.view(-1, context.page_size // spec.ratio, dim)
            for index, dim in zip(context.cache_indices, spec.compressors.values(), strict=True)
        ]
        if spec.ratio:
            projected, weights = self._project(x).tensor_split([spec.projected], dim=1)
            self._compress(projected, caches, batch)
        if spec.indexer:
            heads = index_query[0].unflatten(1, (spec.indexer.heads, -1))
            kernels.norm_and_turn(heads, positions, cos_sin, None, eps)
            index_query = [heads, weights]

        window = Recent(key, context.slot_states[0], batch.request_indices, positions)
        attended = query.new_empty(query.shape)
        batch.breaks.eager(partial(self._attend, caches), query, attended, *window, *index_query)
        self._keep(window, spec.window, batch)
        lows = x.new_empty(len(x), self._groups, spec.group_rank)
        self._by_group(attended.view(len(x), self._groups, -1), lows)
        return project_heads(self._out, lows, batch.exchange)

    def _compress(self, projected: Tensor, caches: list[Tensor], batch: ForwardBatch) -> None:
        spec, context, start = self._spec, self._context, 0
        whole = Recent(
            projected, context.slot_states[1], batch.request_indices, batch.tokens.positions
        )
        for compressor, cache in zip(self._compressors, caches, strict=True):
            columns = slice(start, start := start + 2 * compressor.position_bias.shape[1])
            own = whole._replace(rows=projected[:, columns], ring=whole.ring[..., columns])
            context.kernels.compress(own, batch.tokens.kv_slots, compressor, cache.flatten(0, 1))
        self._keep(whole, spec.pooled_groups * spec.ratio, batch)

    def _keep(self, recent: Recent, history: int, batch: ForwardBatch) -> None:
        kernels, page_size = self._context.kernels, self._context.page_size
        kernels.keep_recent(recent, batch.tokens.kv_slots, page_size, batch.snapshots, history)

    def _attend(
        self,
        caches: list[Tensor],
        step: StepAttention,
        query: Tensor,
        out: Tensor,
        *tensors: Tensor,
    ) -> None:
        """`tensors` are the window's fields, and then any indexer's query."""
        window, index_query = Recent(*tensors[:4]), tensors[4:]
        plan: CompressedPlan | None = step[self._spec]
        entries = None
        if plan is not None:
            for tokens, choose in plan.choices:
                keys = caches[1][:, None]
                choose(
                    IndexQuery(*(part[tokens] for part in index_query)),
                    LayerCache(keys, keys[..., :0]),
                )
            # A list of chosen entries is a page table whose pages hold one entry each.
            pages = caches[0].view(-1, 1, self._spec.dim) if index_query else caches[0]
            entries = Entries(pages, plan.table, plan.rows, plan.counts)
        self._context.kernels.attend_compressed(query, window, entries, self._heads, out)


class SoftplusExperts(Experts):
    def __init__(self, spec: SoftplusExpertsSpec, context: BlockContext) -> None:
        super().__init__(spec, context)
        self._score = context.kernels.score_experts
        self._routes_held_rows = spec.routes_before_gather(context.placement)
        self._table = (
            context.parameters.tensor(f"{spec.router}.tid2eid") if spec.hashed_ids else None
        )

    def _router_for(self, batch: ForwardBatch) -> Router:
        def route(x: Tensor) -> Tensor:
            scores, ids = self._route(x), batch.tokens.ids
            if self._routes_held_rows:
                ids = batch.exchange.held_rows(ids)
            self._score(scores, ids, self._table)
            return scores

        return route

    def _shared_mlp(self, spec: ExpertsSpec, context: BlockContext) -> Callable[[Tensor], Tensor]:
        assert spec.limit is not None
        names, parameters = spec.shared_names, context.parameters
        gate_up = fused_linear(parameters, names.gate, names.up)
        down = Linear.of(parameters, names.down)
        like, width = context.rotary.cos_sin, parameters[f"{names.gate}.weight"].own_shape[0]
        most = like.new_full([2 * width], spec.limit, dtype=parameters.dtype)
        least = torch.cat([most[:width] * -torch.inf, -most[width:]])  # A gate has no floor.
        return lambda x: down(context.kernels.silu_and_mul(gate_up(x).clamp_(least, most)))
