"""Compiles DeepSeek-V3.2's sparse attention for an H100, as `compile_absorbed_attention` does."""

import torch
from compile_absorbed_attention import launches

from model_executor.kernels.interface import HeadLayout, IndexQuery, LayerCache, Query, QueryTiles
from model_executor.kernels.triton.gathered_attention import plan_gathered_attention
from model_executor.kernels.triton.suite import TRITON_KERNELS
from model_executor.specs.block import PagedState

HEADS = HeadLayout(128, PagedState(1, 576, 0), torch.bfloat16, 0.1, None, tail_dim=64)


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def run_step(tokens, keys):
    ints, chosen = (torch.zeros(shape, dtype=torch.int32) for shape in (tokens + 1, (tokens, 2048)))
    tiles, scores = QueryTiles(ints, 64, ints, ints, chosen), torch.empty(tokens, keys)
    query = IndexQuery(empty(tokens, 64, 128), empty(tokens, 64))
    score = TRITON_KERNELS.plan_index_scores(tiles, 2048)
    score(query, LayerCache(empty(4, 1, 16, 128), empty(0)), scores)
    TRITON_KERNELS.choose_keys(scores, ints, ints, chosen, 16, chosen)
    main = empty(tokens, 128, 512)
    attend = plan_gathered_attention(tiles._replace(width=1), HEADS)
    attend(Query(main, main[..., :64]), LayerCache(empty(4, 1, 1, 576), empty(0)), main)


if __name__ == "__main__":
    with launches() as wanted:
        for step in ((1, 2064), (16, 8192), (67, 163_840), (1, 8208), (16, 163_840)):
            run_step(*step)
    for specialization, function in wanted.items():
        if not function.__name__.startswith(("_plan", "_merge")):
            print(function.__name__, function.preload(specialization).metadata.shared)
