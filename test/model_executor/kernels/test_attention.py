import math
from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch

from model_executor.kernels.fp8_matrix import to_e4m3
from model_executor.kernels.interface import HeadLayout, LayerCache, Query, QueryTiles
from model_executor.specs.block import PagedState
from scheduler.step_plan import PrefillChunk

PAGE = 16


class Step:
    """Requests of (cached tokens, new tokens) over shuffled pages. Unwritten slots hold NaN.

    With a window, so do the pages behind it, and other layers' heads lie between the pages.
    """

    def __init__(self, bench, layout, requests, tile):
        lengths = [cached + new for cached, new in requests]
        width = -(-max(lengths) // PAGE)
        self.pages = bench.ints(torch.randperm(len(requests) * width).view(-1, width))
        dims = (layout.cache.key_dim, layout.cache.value_dim)
        others = 3 if layout.window else 0
        shape = (self.pages.numel(), others + layout.cache.heads, PAGE)
        self.cache = LayerCache(*(bench.unwritten(*shape, dim)[:, others:] for dim in dims))
        for request_index, (cached, new) in enumerate(requests):
            first = layout.first_key(cached) // PAGE * PAGE
            slots = torch.arange(first, cached + new, device=bench.device)
            for pool in self.cache[:2]:
                entries = bench.random(len(slots), layout.cache.heads, pool.shape[-1])
                pool[self.pages[request_index, slots // PAGE], :, slots % PAGE] = entries
        if layout.fp8_cache:
            scales = torch.tensor([0.02, 0.05], device=bench.device)
            pools = (pool / scale for pool, scale in zip(self.cache, scales, strict=False))
            self.cache = LayerCache(*map(to_e4m3, pools), scales)
        request_indices = [
            request_index for request_index, (_, new) in enumerate(requests) for _ in range(new)
        ]
        positions = [p for cached, new in requests for p in range(cached, cached + new)]
        firsts = [0, *accumulate(new for _, new in requests)]
        starts = [s for a, b in pairwise(firsts) for s in range(a, b, tile)]
        self.tokens = len(request_indices)
        self.tiles = QueryTiles(
            bench.ints([*starts, len(request_indices)]),
            tile,
            bench.ints(request_indices),
            bench.ints(positions),
            self.pages,
        )


DECODE = [(0, 1), (15, 1), (16, 1), (200, 1), (700, 1)]
VERIFY = [(0, 4), (62, 4), (300, 3)]
PREFILL = [(0, 70), (100, 1), (33, 130)]


@pytest.mark.parametrize(
    ("query_heads", "kv_heads", "dim", "window", "requests", "tile"),
    [
        (8, 2, 128, None, DECODE, 1),
        (8, 2, 128, None, [(2500, 1)], 1),
        (3, 1, 64, 100, DECODE, 1),
        (2, 2, 24, 70, VERIFY, 4),
        (3, 1, 64, None, PREFILL, 64),
        (2, 2, 8, 20, PREFILL, 64),
        (8, 1, 512, None, [(70, 4), (5, 4)], 4),
    ],
)
@pytest.mark.parametrize("fp8", [False, True])
def test_paged_attention_matches_the_reference(
    bench, query_heads, kv_heads, dim, window, requests, tile, fp8
):
    cache = PagedState(kv_heads, dim, dim)
    layout = HeadLayout(query_heads, cache, bench.dtype, dim**-0.5, window, fp8)
    step = Step(bench, layout, requests, tile)
    query = bench.random(step.tokens, query_heads + 2, dim)[:, :query_heads]
    actual, expected = bench.unwritten(2, *query.shape)
    bench.triton.plan_paged_attention(step.tiles, layout)(Query(query), step.cache, actual)
    bench.reference.plan_paged_attention(step.tiles, layout)(Query(query), step.cache, expected)
    assert expected.isfinite().all()
    bench.assert_close(actual, expected)


def test_an_fp8_cache_is_read_in_pairs_in_half_precision(bench32):
    half = replace(bench32, dtype=torch.float16)  # The interpreter has that, and no bfloat16.
    test_paged_attention_matches_the_reference(half, 8, 2, 128, 90, VERIFY, 4, fp8=True)
    test_latent_attention_matches_the_reference(half, 2, 96, 8, fp8=True)


@pytest.mark.parametrize(("requests", "tile"), [(VERIFY, 4), ([(700, 20)], 16)])
def test_rows_that_share_a_merging_program_match_the_reference(bench, monkeypatch, requests, tile):
    monkeypatch.setattr("model_executor.kernels.triton.split_merge.MOST_PROGRAMS", 0)
    test_paged_attention_matches_the_reference(bench, 3, 1, 24, None, requests, tile, fp8=False)


@pytest.mark.parametrize("used", [4, 0])
def test_empty_tiles_touch_nothing(bench, used):
    layout = HeadLayout(2, PagedState(1, 24, 24), bench.dtype, 0.2, None)
    step = Step(bench, layout, [(300, 40), (0, 3), (9, 1)], 32)
    starts = step.tiles.starts.tolist()[: used + 1]
    tiles = step.tiles._replace(starts=bench.ints(starts + starts[-1:] * 3))
    query, (actual, expected) = bench.random(44, 2, 24), bench.unwritten(2, 44, 2, 24)
    bench.triton.plan_paged_attention(tiles, layout)(Query(query), step.cache, actual)
    bench.reference.plan_paged_attention(tiles, layout)(Query(query), step.cache, expected)
    bench.assert_close(actual, expected)


@pytest.mark.parametrize(("heads", "latent", "rope"), [(16, 512, 64), (80, 512, 64), (2, 24, 8)])
@pytest.mark.parametrize("fp8", [False, True])
def test_latent_attention_matches_the_reference(bench, heads, latent, rope, fp8):
    layout = HeadLayout(heads, PagedState(1, latent + rope, 0), bench.dtype, 0.07, None, fp8)
    step = Step(bench, layout, DECODE, 1)
    query, tail = bench.random(5, heads, latent), bench.random(5, heads, 16 + rope)[..., 16:]
    actual, expected = bench.unwritten(2, *query.shape)
    bench.triton.plan_paged_attention(step.tiles, layout)(Query(query, tail), step.cache, actual)
    bench.reference.plan_paged_attention(step.tiles, layout)(
        Query(query, tail), step.cache, expected
    )
    assert expected.isfinite().all()
    bench.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("requests", "tile", "window"), [(DECODE, 1, None), (VERIFY, 4, 90), (PREFILL, 64, None)]
)
def test_biased_attention_matches_the_reference(bench, requests, tile, window):
    layout = HeadLayout(4, PagedState(2, 64, 64), bench.dtype, 1 / 64, window)
    step = Step(bench, layout, requests, tile)
    query = Query(bench.random(step.tokens, 4, 64), bias=bench.random(step.tokens, 4, 70, scale=2))
    actual, expected = bench.unwritten(2, *query.main.shape)
    bench.triton.plan_paged_attention(step.tiles, layout)(query, step.cache, actual)
    bench.reference.plan_paged_attention(step.tiles, layout)(query, step.cache, expected)
    assert expected.isfinite().all()
    bench.assert_close(actual, expected)


@pytest.mark.parametrize(("requests", "tile", "window"), [(DECODE, 1, None), (VERIFY, 4, 90)])
def test_a_sink_counts_once_however_the_keys_are_split(bench, requests, tile, window):
    layout = HeadLayout(4, PagedState(2, 16, 16), bench.dtype, 0.25, window)
    step = Step(bench, layout, requests, tile)
    sinks = torch.tensor([-200, 0, 6, 200.0], device=bench.device)
    query = Query(bench.random(step.tokens, 4, 16), sinks=sinks)
    actual, expected = bench.unwritten(2, *query.main.shape)
    bench.triton.plan_paged_attention(step.tiles, layout)(query, step.cache, actual)
    bench.reference.plan_paged_attention(step.tiles, layout)(query, step.cache, expected)
    bench.assert_close(actual, expected)


def test_sinks_added_afterwards_take_their_share_of_the_softmax(bench):
    from model_executor.kernels.triton.sinks import add_sinks

    out, log_sums, sinks = bench.random(13, 3, 64), bench.random(13, 3).float(), bench.random(3)
    expected = out * (log_sums * math.log(2) - sinks).sigmoid()[..., None]
    add_sinks(out, log_sums, sinks.float())
    bench.assert_close(out, expected)


def test_bidirectional_attention_matches_the_reference(bench):
    layout = HeadLayout(8, PagedState(2, 64, 64), bench.dtype, 0.125, None)
    step = Step(bench, layout, [(1, 32), (250, 32)], 32)
    query, tiles = Query(bench.random(64, 8, 64)), step.tiles._replace(bidirectional=True)
    actual, expected, causal = bench.unwritten(3, 64, 8, 64)
    bench.triton.plan_paged_attention(tiles, layout)(query, step.cache, actual)
    bench.reference.plan_paged_attention(tiles, layout)(query, step.cache, expected)
    bench.reference.plan_paged_attention(step.tiles, layout)(query, step.cache, causal)
    assert torch.equal(expected[31], causal[31]) and not torch.equal(expected[30], causal[30])
    bench.assert_close(actual, expected)


def test_one_long_request_among_many_short_ones_is_cut_up(bench32):
    from model_executor.kernels.triton.split_plan import plan_splits

    lengths = [40] * 300 + [100_000]
    request_indices = bench32.ints(range(len(lengths)))
    starts = bench32.ints(range(len(lengths) + 1))
    plan = plan_splits(
        QueryTiles(starts, 1, request_indices, bench32.ints(lengths) - 1, None), None, 64
    )
    items = plan.items[: plan.first_items[-1]].tolist()
    keys = [range(item[4], item[5]) for item in items]
    assert len(items) <= len(lengths) + 64
    assert keys[:300] == [range(40)] * 300
    assert [key for run in keys[300:] for key in run] == list(range(100_000))
    assert max(map(len, keys)) < 100_000 / 40


@pytest.mark.gpu
@pytest.mark.parametrize("bench", [torch.bfloat16], indirect=True)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window"), [(8, 2, 128, None), (9, 3, 64, 50)]
)
def test_flashinfer_prefill_matches_the_reference(bench, heads, kv_heads, dim, window):
    from model_executor.attention.flashinfer_prefill import FlashInferPrefill

    layout = HeadLayout(heads, PagedState(kv_heads, dim, dim), bench.dtype, dim**-0.5, window)
    step = Step(bench, layout, PREFILL, 64)
    query = bench.random(step.tokens, heads + 2, dim)[:, :heads]
    actual, expected = bench.unwritten(2, *query.shape)
    chunks = [
        PrefillChunk(request_index, cached, [0] * new, True)
        for request_index, (cached, new) in enumerate(PREFILL)
    ]
    prefill = FlashInferPrefill(layout, step.pages, PAGE)
    sinks = bench.random(heads).float() + 3 if window else None
    # Two plans are alive at once, as when the host is a step ahead.
    for attend in (prefill.plan(chunks[:1], 0), prefill.plan(chunks[1:], PREFILL[0][1])):
        attend(Query(query, sinks=sinks), step.cache, actual)
    bench.reference.plan_paged_attention(step.tiles, layout)(
        Query(query, sinks=sinks), step.cache, expected
    )
    bench.assert_close(actual, expected)
