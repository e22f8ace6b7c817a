"""The spans that move pages between servers whose heads are split differently."""

import ctypes
from itertools import product

import pytest
import torch
from in_process import config_for

from model_executor.planning.layer_tables import PageLayout
from model_executor.state.kv_cache import allocate_caches
from model_executor.state.page_map import PageMap, pieces_of, plan_write

PAGES, SOURCES, TARGETS = 8, [3, 4, 5, 1], [6, 7, 2, 4]


def group_of(path, ranks):
    """Each rank's map, and its tensors, which are [pages, heads, ...] and hold zeros."""
    config, group = config_for(path, tp_size=ranks, page_size=2), []
    for rank in range(ranks):
        layout = PageLayout.of(config, config.topology.placement(rank))
        caches = allocate_caches(layout, config.limits, PAGES, torch.int32, "cpu", [None])
        history = torch.zeros(PAGES + 1, 2, dtype=torch.int32)
        parts = [part.zero_() for one in caches[0] for part in one[:2] if part.numel()]
        page_map = PageMap("", b"", "DRAM", 0, pieces_of(config, rank, history, caches))
        group.append((page_map, [history[:, None], *parts]))
    return group


@pytest.mark.parametrize("family", ["llama", "deepseek_v32"])
@pytest.mark.parametrize(("writers", "readers"), [(1, 4), (4, 1), (2, 4), (4, 2)])
def test_each_head_is_written_once_to_every_rank_that_holds_it(tiny, family, writers, readers):
    ((_, whole),) = group_of(tiny(family).path, 1)
    prefill, decode = (group_of(tiny(family).path, ranks) for ranks in (writers, readers))
    for tensor in whole:
        tensor.random_(1, 2**30)

    def share(rank, ranks):
        """These models have one or two KV heads."""
        return [one.chunk(ranks, 1)[rank * min(one.shape[1], ranks) // ranks] for one in whole]

    for rank, (_, tensors) in enumerate(prefill):
        torch._foreach_copy_(tensors, share(rank, writers))
    moved = 0
    for (own, _), (turn, (peer, _)) in product(prefill, enumerate(decode)):
        for here, there in zip(*plan_write(own, SOURCES, peer, TARGETS, turn) or (), strict=True):
            ctypes.memmove(int(there[0]), int(here[0]), int(here[1]))
            moved += int(here[1])

    assert moved == sum(one[TARGETS].nbytes for _, tensors in decode for one in tensors)
    for rank, (_, tensors) in enumerate(decode):
        for tensor, expected in zip(tensors, share(rank, readers), strict=True):
            assert torch.equal(tensor[TARGETS], expected[SOURCES])
