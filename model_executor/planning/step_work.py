"""The bytes, arithmetic and collectives of one rank's decode step, from what the specs declare."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from distributed.topology import round_up
from graph_runner.plan import row_alignment
from model_executor.planning.config import ExecutorConfig
from model_executor.specs.block import BlockSpec, DecodeCost
from model_executor.specs.model import EMBEDDING, LayerSpec
from model_executor.specs.parameters import Parameter

# "matrices" are those that no router chooses between. "other" is norms, and moving hidden rows.
Part = Literal["attention", "experts", "matrices", "other"]
PARTS: tuple[Part, ...] = ("attention", "experts", "matrices", "other")
LOGIT_BYTES = 4


class Work(NamedTuple):
    """One operation on the GPU: the least that it must read, write and compute."""

    part: Part
    nbytes: float
    flops: float = 0
    on_fp8_units: bool = False


class Collective(NamedTuple):
    op: Literal["all_gather", "all_reduce", "reduce_scatter"]
    ranks: int
    nbytes: int  # Of the whole buffer: what is gathered, or what is summed.


class StepWork:
    """The target's forward, when every group decodes `batch` requests of `context` tokens."""

    def __init__(self, config: ExecutorConfig, rank: int, batch: int, context: int) -> None:
        topology = config.topology
        gathers = config.target.gathers(topology)
        self._config = config
        self._spec = config.target.spec
        self._placement = config.target.placement(topology, rank)
        self._batch = batch
        self._context = context
        self._row_bytes = self._spec.hidden_size * config.item_size
        self._group_size = topology.attn_tp_size
        self._scattered = gathers.attn_tp_gather
        self._groups = topology.dp_size if gathers.mlp_tp_gather else 1
        align = row_alignment(self._group_size, any(gathers))
        self._group_rows = round_up(batch * config.limits.rows_per_request, align)
        self._held_rows = self._group_rows // (self._group_size if self._scattered else 1)

    def of_layer(self, layer: LayerSpec) -> Iterator[Work | Collective]:
        yield from self._block(layer.mixer, self._group_rows, self._group_rows)
        yield from self._exchange(1, self._row_bytes)
        splits_dense_mlps = self._placement.dense_mlp.parts > 1
        if layer.mlp.has_experts or splits_dense_mlps:
            gathered_rows = self._groups * self._group_rows
            yield from self._block(layer.mlp, gathered_rows, self._held_rows)
            hidden, item_size = self._spec.hidden_size, self._config.item_size
            sent = layer.mlp.gathered_row_bytes(hidden, self._placement, item_size)
            yield from self._exchange(self._groups, sent)
            if splits_dense_mlps and layer.mlp.decode_cost(self._placement).has_dense_mlp:
                yield from self._exchange(self._groups, self._row_bytes)
        else:
            yield from self._block(layer.mlp, self._held_rows, self._held_rows)
        for block in (layer.after_mixer, layer.after_mlp):
            if block is not None:
                yield from self._block(block, self._group_rows, self._group_rows)

    def outside_layers(self) -> Iterator[Work | Collective]:
        """The embedding, the head, which has the embedding's shape, and sampling."""
        rows, group_size = self._group_rows, self._group_size
        outer = self._spec.outer_parameters(self._placement)
        head = next(parameter for parameter in outer if parameter.name == EMBEDDING)
        logit_bytes = rows * head.allocated_shape[0] * group_size * LOGIT_BYTES
        yield from self._exchange(1, self._row_bytes)
        yield self._gemm(head, rows)
        if group_size > 1:
            yield Collective("all_gather", group_size, logit_bytes)
        yield Work("other", 2 * logit_bytes)

    def of_step(self) -> Iterator[Work | Collective]:
        for layer in self._spec.layers:
            yield from self.of_layer(layer)
        yield from self.outside_layers()

    def _block(self, block: BlockSpec, rows: int, own_rows: int) -> Iterator[Work | Collective]:
        """A matrix that ranks split meets all `rows`. A whole one need only meet `own_rows`."""
        config, placement, hidden = self._config, self._placement, self._spec.hidden_size
        cost = block.decode_cost(placement)
        for parameter in block.parameters(hidden, placement):
            if parameter.kind not in ("linear", "matrix") or not parameter.nbytes(1):
                continue
            is_whole = parameter.experts is None and parameter.own_shape == parameter.shape
            share = cost.row_shares.get(parameter.module)
            yield self._gemm(parameter, own_rows if is_whole else rows, share)
        yield from self._key_reads(cost)
        if cost.rewrites_slot_states:
            for state in block.slot_states(hidden, placement, config.limits.draft_steps):
                yield Work("other", 2 * self._batch * state.nbytes(config.item_size))
        if cost.summed_row_bytes and self._group_size > 1:
            yield Collective("all_reduce", self._group_size, rows * cost.summed_row_bytes)
        if cost.reads_other_rows and self._scattered:
            yield Collective("all_gather", self._group_size, rows * self._row_bytes)
        # The block reads and writes its rows, and the next norm its own rows and the residual.
        yield Work("other", (2 * rows + 4 * self._held_rows) * self._row_bytes)

    def _key_reads(self, cost: DecodeCost) -> Iterator[Work]:
        size, rows = self._config.cache_item_size, self._config.limits.rows_per_request
        for values, flops, most, tokens_per_key in cost.key_reads:
            keys = self._batch * min(self._context // tokens_per_key, most or self._context)
            yield Work("attention", keys * values * size, keys * rows * flops)

    def _gemm(self, matrix: Parameter, rows: int, share: float | None = None) -> Work:
        """With `share`, each row chooses each expert of `matrix` with that probability."""
        nbytes = matrix.nbytes(self._config.item_size)
        flops = 2 * rows * math.prod(matrix.allocated_shape)
        fp8 = matrix.format.needs_fp8_units
        if share is None:
            return Work("matrices" if matrix.experts is None else "experts", nbytes, flops, fp8)
        experts_read = 1 - (1 - share) ** rows
        return Work("experts", nbytes * experts_read, flops * share, fp8)

    def _exchange(self, groups: int, sent_row_bytes: int) -> Iterator[Collective]:
        """What a block needs when the ranks of `groups` attention groups split it."""
        ranks = groups * self._group_size
        nbytes = groups * self._group_rows * self._row_bytes
        if groups > 1 or self._scattered:
            yield Collective("all_gather", ranks, groups * self._group_rows * sent_row_bytes)
            yield Collective("reduce_scatter", ranks, nbytes)
        elif ranks > 1:
            yield Collective("all_reduce", ranks, nbytes)
