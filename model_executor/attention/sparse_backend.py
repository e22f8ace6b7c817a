"""Plans sparse MLA: each token's scores, its choice of keys, and its attention to those.

Attention to chosen keys is paged attention in which each token is a request of its own, and its
page table is the list of the KV slots that it chose. A prompt's first `top_k` tokens have nothing
to choose between, so they may take MLA's expanded path.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from model_executor.attention.backend import BackendContext, StepLayout
from model_executor.attention.choices import ChoicePlanner, Choose, parts_of
from model_executor.attention.kv_chunks import PlacedChunk, place, plan_kv_chunks
from model_executor.attention.latent_backend import LatentBackend, LatentPlan
from model_executor.attention.latent_paths import absorbing_saves
from model_executor.kernels.interface import Attend, QueryTiles
from model_executor.specs.attention import KV_CHUNK_KEYS
from model_executor.specs.sparse_attention import SparseAttentionSpec


class SparsePlan(NamedTuple):
    """Each function is for its slice of the step's tokens."""

    choices: Sequence[tuple[slice, Choose]]
    attends: Sequence[tuple[slice, Attend]]
    dense: LatentPlan  # For the tokens that are in no slice.


class SparseBackend(LatentBackend):
    def __init__(self, spec: SparseAttentionSpec, context: BackendContext) -> None:
        super().__init__(spec, context)
        self._heads = self._heads._replace(page_size=1)
        self._top_k = self.warm_up_prefix = spec.indexer.top_k
        self._choices = ChoicePlanner(context, self._top_k)

    def plan(self, step: StepLayout) -> SparsePlan:  # type: ignore[override]
        runs, dense = [self._choices.tiled_run(step)], []
        for is_dense, group in groupby(self._pieces(step), key=lambda piece: piece[0]):
            pieces = [placed for _, placed in group]
            if is_dense:
                dense += pieces
            else:
                chunks = [placed.chunk for placed in pieces]
                runs.append(self._choices.chunk_run(chunks, pieces[0].first_token, step))
        chosen, choices = self._choices.plan(runs, step, step.positions)
        attends = [
            (part, self._plan_attention(step.positions[part], chosen[part]))
            for tokens in _joined([run.tokens for run in runs])
            for part in parts_of(tokens)
        ]
        kv_chunks = [self._kv_chunk(plan) for plan in plan_kv_chunks(dense, KV_CHUNK_KEYS)]
        return SparsePlan(choices, attends, LatentPlan(0, (), (), kv_chunks))

    def _pieces(self, step: StepLayout) -> Iterator[tuple[bool, PlacedChunk]]:
        """The chunks, cut at position `top_k`, and whether each piece takes the expanded path."""

        def could_expand(placed: PlacedChunk) -> bool:
            return placed.chunk.end <= self._top_k and absorbing_saves(placed.chunk) <= 0

        pieces = [
            replace(chunk, start=chunk.start + own.start, token_ids=ids)
            for chunk in step.chunks
            for cut in [max(self._top_k - chunk.start, 0)]
            for own in (slice(0, cut), slice(cut, None))
            if (ids := chunk.token_ids[own])
        ]
        for could, group in groupby(place(pieces, step.tiled_tokens), key=could_expand):
            run = list(group)
            # A few tokens would not repay the launches for parting their neighbours.
            is_long = 8 * sum(len(placed.chunk.token_ids) for placed in run) >= self._top_k
            yield from ((could and is_long and not self._absorbs_prefill, one) for one in run)

    def _plan_attention(self, positions: Tensor, chosen: Tensor) -> Attend:
        numbers = torch.arange(len(chosen) + 1, dtype=torch.int32, device=chosen.device)
        tiles = QueryTiles(numbers, 1, numbers[:-1], positions.clamp(max=self._top_k - 1), chosen)
        return self._context.kernels.plan_chosen_attention(tiles, self._heads)


def _joined(spans: Sequence[range]) -> list[range]:
    joined = [spans[0]]
    for span in spans[1:]:
        if joined[-1].stop == span.start:
            span = range(joined.pop().start, span.stop)
        joined.append(span)
    return joined
