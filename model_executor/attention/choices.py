"""Plans an indexer's scores and its choice of keys, in parts whose scratch memory is bounded."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distributed.topology import ceil_div, round_up
from model_executor.attention.backend import BackendContext, StepLayout
from model_executor.kernels.interface import IndexQuery, LayerCache, QueryTiles
from model_executor.specs.sparse_attention import MOST_SCORES
from scheduler.step_plan import PrefillChunk

PART_TOKENS = 1024  # The most tokens that are scored, or absorbed, at once.
# choose(query, cache) fills its tokens' rows of the step's choices.
Choose = Callable[[IndexQuery, LayerCache], None]


class Run(NamedTuple):
    """Consecutive tokens that choose their keys."""

    tokens: range
    tiles: Sequence[QueryTiles]
    most_keys: int


class ChoicePlanner:
    def __init__(self, context: BackendContext, top_k: int, tokens_per_key: int = 1) -> None:
        limits = context.config.limits
        self._kernels = context.kernels
        self._top_k = top_k
        self._tokens_per_key = tokens_per_key
        self._page_keys = limits.page_size // tokens_per_key
        self._longest_row = self._row_for(limits.context_length)

    def tiled_run(self, step: StepLayout) -> Run:
        return Run(range(step.tiled_tokens), step.tiles, self._longest_row)

    def chunk_run(self, chunks: Sequence[PrefillChunk], first: int, step: StepLayout) -> Run:
        tiles = step._replace(tiled_tokens=first, chunks=chunks).chunk_tiles()
        tokens = range(first, first + sum(len(chunk.token_ids) for chunk in chunks))
        return Run(tokens, [tiles], self._row_for(max(chunk.end for chunk in chunks)))

    def plan(
        self, runs: Sequence[Run], step: StepLayout, last_keys: Tensor
    ) -> tuple[Tensor, list[tuple[slice, Choose]]]:
        """Room for the choices, [tokens, top_k], and a function for each slice of the tokens.

        `last_keys` has the number of the last key that each token sees.
        """
        chosen = last_keys.new_empty(len(last_keys), self._top_k)
        step = step._replace(positions=last_keys)
        return chosen, [
            (part, self._plan_part(part, run, step, chosen[part]))
            for run in runs
            for part in parts_of(run.tokens, MOST_SCORES // run.most_keys or 1)
        ]

    def _row_for(self, tokens: int) -> int:
        return round_up(ceil_div(tokens, self._tokens_per_key), 16)

    def _plan_part(self, part: slice, run: Run, step: StepLayout, chosen: Tensor) -> Choose:
        kernels, count = self._kernels, len(chosen)
        indices, positions = step.request_indices, step.positions
        all_starts = [one.starts for one in run.tiles]
        if count < len(positions):
            # Copies, since Triton would compile a variant for a slice that is not aligned.
            indices, positions = indices[part].clone(), positions[part].clone()
            all_starts = [(starts - part.start).clamp_(0, count) for starts in all_starts]
        scorers = [
            kernels.plan_index_scores(
                QueryTiles(starts, tiles.width, indices, positions, step.page_table), self._top_k
            )
            for starts, tiles in zip(all_starts, run.tiles, strict=True)
        ]
        # The room does not depend on the lengths, so that warm-up meets the peak of memory.
        room = max(min(count * self._longest_row, MOST_SCORES), run.most_keys)

        def choose(query: IndexQuery, cache: LayerCache) -> None:
            scratch = chosen.new_empty(room, dtype=torch.float32)
            scores = scratch[: count * run.most_keys].view(count, -1)
            for score in scorers:
                score(query, cache, scores)
            kernels.choose_keys(
                scores, indices, positions, step.page_table, self._page_keys, chosen
            )

        return choose


def parts_of(tokens: range, most: int | None = None) -> list[slice]:
    size = min(PART_TOKENS, most or PART_TOKENS)
    return [slice(start, min(start + size, tokens.stop)) for start in tokens[::size]]
