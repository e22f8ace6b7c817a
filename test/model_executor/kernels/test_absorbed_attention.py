import os
import subprocess
import sys
from itertools import accumulate, pairwise
from pathlib import Path

import pytest
import torch

from model_executor.kernels.interface import HeadLayout, LayerCache, Query, QueryTiles
from model_executor.specs.block import PagedState

pytest.importorskip("triton")
from model_executor.kernels.triton import absorbed_attention
from model_executor.kernels.triton.share_plan import plan_shares

on_hopper = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0),
    reason="needs a Hopper GPU",
)
# Each request is (cached tokens, new tokens).
EDGES = [(cached, 1) for cached in (0, 1, 14, 15, 16, 62, 63, 64, 127, 700)]
RAGGED = [(cached * 37 % 500, 1) for cached in range(300)] + [(9000, 1)]
VERIFY = [(0, 4), (61, 4), (62, 4), (126, 3), (300, 1), (3000, 4)]
EXTEND = [(0, 70), (2000, 1), (33, 40)]


def make_tiles(bench, requests, width, page_table=None):
    """The tokens before and after those of the tiles belong to no tile, and two tiles are empty."""
    firsts = [*accumulate((new for _, new in requests), initial=1)]
    starts = [start for first, end in pairwise(firsts) for start in range(first, end, width)]
    indices = [index for index, (_, new) in enumerate(requests) for _ in range(new)]
    positions = [cached + offset for cached, new in requests for offset in range(new)]
    starts = sorted([*starts, starts[-1], firsts[-1], firsts[-1]])
    by_token = (bench.ints([0, *values, 0]) for values in (indices, positions))
    return QueryTiles(bench.ints(starts), width, *by_token, page_table)


class Step:
    """The pages are shuffled, and unwritten slots hold NaN."""

    def __init__(self, bench, requests, width, heads=128, page_size=16):
        self.bench = bench
        self.layout = HeadLayout(
            heads, PagedState(1, 576, 0), bench.dtype, 0.07, None, page_size=page_size, tail_dim=64
        )
        lengths = bench.ints([sum(request) for request in requests])
        slots = torch.arange(int(lengths.max()) + page_size, device=bench.device)
        used = slots[::page_size] < lengths[:, None]
        table = torch.zeros_like(used, dtype=torch.int32)
        table[used] = bench.ints(torch.randperm(int(used.sum())) + 1)
        keys = bench.unwritten(int(used.sum()) + 1, 1, page_size, 576)
        index, slot = (slots < lengths[:, None]).nonzero().T
        keys[table[index, slot // page_size], 0, slot % page_size] = self.random(len(slot), 576)
        self.cache = LayerCache(keys, keys[..., :0])
        self.tiles = make_tiles(bench, requests, width, table)
        shape = len(self.tiles.positions), heads
        self.query = Query(self.random(*shape, 512), self.random(*shape, 192)[..., 128:])
        self.out = bench.unwritten(*shape, 512)
        assert absorbed_attention.suits(self.tiles, self.layout)

    def random(self, *shape):
        return torch.randn(shape, device=self.bench.device, dtype=self.bench.dtype)

    def attend(self, kernels, out):
        kernels.plan_paged_attention(self.tiles, self.layout)(self.query, self.cache, out)

    def check(self):
        expected = self.bench.unwritten(*self.out.shape)
        self.attend(self.bench.reference, expected)
        assert expected[self.tiles.starts[0] : self.tiles.starts[-1]].isfinite().all()
        self.bench.assert_close(self.out, expected)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(
    ("bench", "heads", "page_size"),
    [(torch.bfloat16, 128, 16), (torch.float16, 64, 96)],
    indirect=["bench"],
)
@pytest.mark.parametrize(
    ("requests", "width"),
    [
        (EDGES, 1),
        (RAGGED, 1),
        ([(5000, 1)], 1),
        ([(200, 1)] * 130, 1),
        (VERIFY, 4),
        (EXTEND, 32),
    ],
)
def test_absorbed_attention_matches_the_reference(bench, heads, page_size, requests, width):
    step = Step(bench, requests, width, heads, page_size)
    step.attend(bench.triton, step.out)
    step.check()


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("bench", [torch.bfloat16, torch.float16], indirect=True)
def test_scores_far_above_the_earlier_ones_rescale_the_sum(bench):
    step = Step(bench, [(600, 1)] * 132, 1)
    step.cache.keys[::9, 0, 3, 512:] *= 16
    step.attend(bench.triton, step.out)
    step.check()


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("bench", [torch.bfloat16], indirect=True)
@pytest.mark.parametrize(("requests", "width"), [(VERIFY, 4), (EXTEND, 32)])
def test_a_graph_follows_the_lengths_on_the_device(bench, requests, width):
    step, graph = Step(bench, requests, width), torch.cuda.CUDAGraph()
    step.attend(bench.triton, step.out)
    with torch.cuda.graph(graph):
        step.attend(bench.triton, step.out)
    for last_position, end_token in ((1500, 1000), (62, 1000), (62, 5), (0, 1)):
        step.tiles.positions.clamp_(max=last_position)
        step.tiles.starts.clamp_(max=end_token)
        step.out.fill_(torch.nan)
        graph.replay()
        step.check()


@pytest.mark.parametrize(
    ("requests", "width", "cut"),
    [(RAGGED, 1, True), (VERIFY, 4, True), ([(5000, 1)], 1, True), ([(500, 1)] * 13, 1, False)],
)
def test_shares_are_even_and_hold_every_key_once(bench32, requests, width, cut):
    tiles, shares = make_tiles(bench32, requests, width), 7
    items, spans, cuts = (part.tolist() for part in plan_shares(tiles, shares))
    keys, partials, costs = {}, {}, [0] * shares
    for share, (first, end) in enumerate(spans):
        for token, tokens, _, first_key, end_key, partial, *_ in items[first:end]:
            if tokens:
                keys.setdefault((token, tokens), []).extend(range(first_key, end_key))
                partials.setdefault((token, tokens), []).append(partial)
                costs[share] += -((first_key - end_key) // 64) + 1
    assert keys == {
        (first, end - first): [*range(tiles.positions[end - 1] + 1)]
        for first, end in pairwise(sorted(set(tiles.starts.tolist())))
    }
    assert max(costs) <= sum(costs) / shares + 3
    merged = {
        (token, tokens): [first * 2 + 1, *range(first * 2 + 2, end * 2, 2)]
        for token, tokens, first, end in cuts
        if tokens
    }
    assert merged == {tile: own for tile, own in partials.items() if own != [-1]}
    assert bool(merged) == cut


def test_one_compilation_for_hopper_serves_every_step():
    script = Path(__file__).with_name("compile_absorbed_attention.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([sys.executable, script], env=environment, text=True)
    kernels = [line.split() for line in output.splitlines()]
    assert [name for name, _ in kernels] == ["_plan_shares", "_attend_absorbed", "_merge_shares"]
    assert max(int(shared_bytes) for _, shared_bytes in kernels) <= 227 * 1024
