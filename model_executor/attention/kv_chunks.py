"""Cuts the keys of a step's expanded MLA prefill into KV chunks, which bounds its memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distributed.topology import round_up
from model_executor.kernels.reference.latent_prefill import KEY_BLOCK, TILE_TOKENS
from scheduler.step_plan import PrefillChunk


class PlacedChunk(NamedTuple):
    chunk: PrefillChunk
    first_token: int  # Its index among the step's tokens.


def place(chunks: Sequence[PrefillChunk], first_token: int) -> list[PlacedChunk]:
    firsts = accumulate((len(chunk.token_ids) for chunk in chunks), initial=first_token)
    return list(map(PlacedChunk, chunks, firsts))


class Tile(NamedTuple):
    """A row of `KvChunk.tiles`: some tokens of one request, and the keys that the last one sees."""

    first_token: int
    tokens: int
    position: int
    first_key: int
    keys: int
    key_position: int


@dataclass
class KvChunkPlan:
    """A request has at most one run of keys in a KV chunk, so its tiles never race."""

    runs: list[tuple[int, range]] = field(default_factory=list)  # Request index and positions.
    tiles: list[Tile] = field(default_factory=list)
    key_count: int = 0

    def add(self, placed: PlacedChunk, run: range) -> None:
        chunk = placed.chunk
        for position in range(chunk.start, chunk.end, TILE_TOKENS):
            end = min(position + TILE_TOKENS, chunk.end)
            if (keys := min(end, run.stop) - run.start) > 0:
                token = placed.first_token + position - chunk.start
                tile = Tile(token, end - position, position, self.key_count, keys, run.start)
                self.tiles.append(tile)
        self.runs.append((chunk.request_index, run))
        self.key_count += round_up(len(run), KEY_BLOCK)

    def keys(self) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
        """Each key's request index and position.

        A run repeats its last key to fill a block, so one request's NaN cannot reach another.
        """
        positions = [
            np.minimum(run.start + np.arange(round_up(len(run), KEY_BLOCK)), run[-1])
            for _, run in self.runs
        ]
        indices = np.repeat([index for index, _ in self.runs], [len(run) for run in positions])
        return indices, np.concatenate(positions)

    def longest_tiles_first(self) -> NDArray[np.integer]:
        """`KvChunk.tiles`, flat. In this order, a kernel's programs finish together."""
        return np.array(sorted(self.tiles, key=lambda tile: -tile.keys)).ravel()


def plan_kv_chunks(chunks: Sequence[PlacedChunk], max_keys: int) -> Iterator[KvChunkPlan]:
    """`max_keys` is a multiple of `KEY_BLOCK`."""
    current = KvChunkPlan()
    for placed in chunks:
        keys = range(placed.chunk.end)
        while keys:
            if current.key_count == max_keys:
                yield current
                current = KvChunkPlan()
            room = max_keys - current.key_count
            current.add(placed, keys[:room])
            keys = keys[room:]
    if current.runs:
        yield current
