"""Chooses, for each prefill chunk of an MLA step, between the absorbed path and expansion.

Expanding a key costs the same for any number of new tokens. The absorbed path costs three times
the arithmetic for each pair of a token and a key. So it wins for a short extension of a prefix.
"""

from collections.abc import Sequence

from distributed.topology import round_up
from model_executor.attention.kv_chunks import PlacedChunk, place
from model_executor.kernels.reference.latent_prefill import KEY_BLOCK
from scheduler.step_plan import PrefillChunk

# Costs on an H100, in units of one head of one token meeting one key on the absorbed path.
EXPANDED_KEY_COST = 100  # To expand a key, and attend to it with one tile.
ABSORBED_TOKEN_COST = 512  # To project a token's query and output.
SECOND_PATH_COST = 25_000_000  # About 0.1 ms, for the launches that using both paths adds.


def absorbing_saves(chunk: PrefillChunk) -> int:
    """For each head. It is negative if expansion is cheaper."""
    expanding = EXPANDED_KEY_COST * round_up(chunk.end, KEY_BLOCK)
    return expanding - len(chunk.token_ids) * (chunk.end + ABSORBED_TOKEN_COST)


def split_by_path(
    chunks: Sequence[PrefillChunk], first_token: int, heads: int
) -> tuple[list[PlacedChunk], list[PlacedChunk]]:
    """The chunks to absorb, and those to expand."""
    absorbed, expanded, total_saving = list[PlacedChunk](), list[PlacedChunk](), 0
    for placed in place(chunks, first_token):
        saving = absorbing_saves(placed.chunk)
        (absorbed if saving > 0 else expanded).append(placed)
        total_saving += max(saving, 0) * heads
    if expanded and total_saving < SECOND_PATH_COST:
        return [], expanded + absorbed
    return absorbed, expanded
