import os
import subprocess
import sys
from itertools import accumulate, pairwise
from pathlib import Path

import pytest
import torch
from gpus import substitute_gpu

from model_executor.kernels.fp8_matrix import E4M3, to_e4m3
from model_executor.kernels.gpu import H100
from model_executor.kernels.interface import (
    HeadLayout,
    IndexQuery,
    LayerCache,
    Query,
    QueryTiles,
    Tokens,
)
from model_executor.specs.block import PagedState

PAGE = 4


@pytest.mark.parametrize(("interleaved", "fp8"), [(False, False), (True, False), (False, True)])
def test_index_keys_are_normed_rotated_and_stored(bench, interleaved, fp8):
    if fp8 and bench.device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 units")
    heads, dim, results = 19, 24, []
    rows, norm = bench.random(3, (heads + 2) * dim) + 0.5, bench.random(2, dim)
    cos_sin = bench.random(9, 12).float()
    tokens = Tokens(bench.ints([0] * 3), bench.ints([8, 0, 3]), bench.ints([5, 2, 11]))
    for kernels in (bench.triton, bench.reference):
        own = rows.clone()
        keys = own.new_zeros(3, 1, PAGE, dim, dtype=E4M3 if fp8 else None)
        cache = LayerCache(keys, keys[..., :0], cos_sin.new_full([2], 0.01) if fp8 else None)
        query, key = own[:, : heads * dim].unflatten(1, (heads, dim)), own[:, -dim:]
        kernels.rope_and_store_index(query, key, tokens, cos_sin, cache, norm, 1e-6, interleaved)
        results.append((own, keys.float()))
    (rotated, stored), (expected_rotated, expected_stored) = results
    bench.assert_close(rotated, expected_rotated)
    if fp8:  # A value near a tie may round either way.
        torch.testing.assert_close(stored, expected_stored, atol=0, rtol=0.13)
    else:
        bench.assert_close(stored, expected_stored)


def paged_step(bench, requests, width, dim):
    """Each request is (cached tokens, new tokens). Unwritten slots hold NaN."""
    lengths = [sum(request) for request in requests]
    pages = -(-max(lengths) // PAGE)
    table = bench.ints(torch.randperm(len(requests) * pages).view(len(requests), pages))
    keys = bench.unwritten(table.numel(), 1, PAGE, dim)
    for own, length in zip(table, lengths, strict=True):
        positions = torch.arange(length, device=bench.device)
        keys[own[positions // PAGE], 0, positions % PAGE] = bench.random(length, dim)
    firsts = [*accumulate((new for _, new in requests), initial=0)]
    starts = [start for first, end in pairwise(firsts) for start in range(first, end, width)]
    indices = [index for index, (_, new) in enumerate(requests) for _ in range(new)]
    positions = [cached + offset for cached, new in requests for offset in range(new)]
    starts = bench.ints([*starts, firsts[-1], firsts[-1]])
    return QueryTiles(starts, width, bench.ints(indices), bench.ints(positions), table), keys


@pytest.mark.parametrize(
    ("requests", "width", "heads", "dim", "top_k", "fp8"),
    [
        ([(3, 1), (8, 1), (200, 1)], 1, 20, 24, 8, False),
        ([(6, 3), (63, 3), (70, 2)], 3, 16, 16, 8, True),
        ([(2, 11), (62, 3)], 8, 20, 16, 8, False),
        *(
            pytest.param(requests, width, heads, 128, 2048, False, marks=pytest.mark.gpu)
            for heads in (32, 64)
            for requests, width in (([(70_000, 1), (5, 1), (2048, 1)], 1), ([(1900, 700)], 64))
        ),
    ],
)
def test_scores_match_the_reference(bench, monkeypatch, requests, width, heads, dim, top_k, fp8):
    if bench.device == "cpu":  # The interpreter is slow even for programs that have no work.
        substitute_gpu(monkeypatch, H100._replace(name="small", multiprocessors=2))
    tiles, keys = paged_step(bench, requests, width, dim)
    keys = to_e4m3(keys) if fp8 else keys
    count, cache = len(tiles.positions), LayerCache(keys, keys[..., :0])
    query = IndexQuery(bench.random(count, heads + 1, dim)[:, 1:], bench.random(count, heads))
    columns = torch.arange(int(tiles.positions.max()) + 1, device=bench.device)
    defined = (columns <= tiles.positions[:, None]) & (tiles.positions[:, None] >= top_k)
    actual, expected = (bench.unwritten(*defined.shape).float() for _ in range(2))
    bench.triton.plan_index_scores(tiles, top_k)(query, cache, actual)
    bench.reference.plan_index_scores(tiles, top_k)(query, cache, expected)
    assert expected[defined].isfinite().all()
    bench.assert_close(actual[defined], expected[defined])


@pytest.mark.parametrize(
    ("heads", "latent", "rope", "top_k", "counts"),
    [
        (3, 16, 8, 70, [1, 70, 33]),
        *(
            pytest.param(heads, 512, 64, 2048, counts, marks=pytest.mark.gpu)
            for heads in (16, 64, 128)
            for counts in ([2048], [1, 2, 63, 64, 65, 2047] * 4, [2048] * 300)
        ),
    ],
)
def test_attention_reads_only_the_chosen_slots(bench, heads, latent, rope, top_k, counts):
    keys, tokens = bench.random(4 * top_k, 1, 1, latent + rope), len(counts)
    keys[::2] = torch.nan
    chosen = bench.ints(torch.rand(tokens, 2 * top_k).argsort()[:, :top_k] * 2 + 1)
    for row, count in zip(chosen, counts, strict=True):
        row[count:] = 0
    numbers = bench.ints(range(tokens + 1))
    tiles = QueryTiles(numbers, 1, numbers[:-1], bench.ints(counts) - 1, chosen)
    state = PagedState(1, latent + rope, 0)
    layout = HeadLayout(heads, state, bench.dtype, 0.07, None, tail_dim=rope)
    tail = bench.random(tokens, heads + 1, 3 * rope)[:, 1:, -rope:]
    query = Query(bench.random(tokens, heads, latent), tail)
    actual, expected = (bench.unwritten(tokens, heads, latent) for _ in range(2))
    for kernels, out in ((bench.triton, actual), (bench.reference, expected)):
        kernels.plan_chosen_attention(tiles, layout)(query, LayerCache(keys, keys[..., :0]), out)
    assert expected.isfinite().all()
    bench.assert_close(actual, expected)


def test_each_kernel_compiles_once_for_hopper_and_fits():
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_sparse_attention.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([sys.executable, script], env=environment, text=True)
    kernels = [line.split() for line in output.splitlines()]
    assert [name for name, _ in kernels] == [
        *("_score_blocks", "_choose_keys", "_attend_gathered"),
        *("_bound_choice", "_list_choice", "_take_choice"),
    ]
    assert 2 * (int(kernels[0][1]) + 1024) <= 228 * 1024  # Two programs share a multiprocessor.
    assert max(int(shared_bytes) for _, shared_bytes in kernels) <= 227 * 1024
