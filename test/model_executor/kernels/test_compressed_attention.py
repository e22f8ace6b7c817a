"""DeepSeek-V4's kernels."""

import pytest
import torch

from model_executor.kernels.compressed import Compressor, Entries, Recent, StreamGate, WindowHeads
from model_executor.kernels.fp8_matrix import E4M3, to_e4m3
from scheduler.step_plan import NO_SNAPSHOT

GPU = pytest.mark.gpu
PAGE = 128


def recent_step(bench, requests, history, columns):
    """Each request is (cached tokens, new tokens). Rows that no token may read hold NaN."""
    length = history + 2
    ring = bench.unwritten(len(requests) + 3, length, columns + 16)[..., 16:]
    for index, (cached, _) in enumerate(requests, start=1):
        kept = torch.arange(max(cached - history + 1, 0), cached)
        ring[index, kept % length] = bench.random(len(kept), columns)
    indices = [index for index, (_, new) in enumerate(requests, start=1) for _ in range(new)]
    positions = [cached + offset for cached, new in requests for offset in range(new)]
    rows = bench.random(len(indices), columns + 32)[:, 32:]
    return Recent(rows, ring, bench.ints(indices), bench.ints(positions))


def rotary_table(bench, positions, rope):
    angles = torch.rand(positions, rope // 2, device=bench.device) * 6
    return torch.cat([angles.cos(), angles.sin()], dim=1)


@pytest.mark.parametrize(
    ("rows", "hidden", "partials", "gates"),
    [
        (3, 200, None, 24),
        (33, 48, (), 24),
        (2, 48, (3,), 4),
        *(pytest.param(rows, 4096, (), 24, marks=GPU) for rows in (1, 700)),
    ],
)
def test_streams_are_mixed_and_collapsed(bench, rows, hidden, partials, gates):
    def wide(*shape, scale=1.0):
        return torch.randn(shape, device=bench.device) * scale

    matrix, norm = wide(gates, 4 * hidden, scale=hidden**-0.5), bench.random(hidden)
    gate = StreamGate(matrix, wide(gates), wide(3 if gates > 4 else 1), 0.01, 3, norm, 0.1)
    branch = None if partials is None else bench.random(rows, *partials, hidden)
    streams, mixing = bench.random(rows, 4, hidden), wide(rows, 5, 4, scale=0.5)
    actual, expected = ([streams.clone(), mixing.clone()] for _ in range(2))
    actual.append(bench.triton.mix_streams(branch, *actual, gate))
    expected.append(
        bench.reference.mix_streams(branch.sum(1) if partials else branch, *expected, gate)
    )
    for pair in zip(actual, expected, strict=True):
        bench.assert_close(*pair)


@pytest.mark.parametrize(("heads", "dim", "normed"), [(1, 24, True), (35, 128, False)])
def test_the_last_channels_are_turned(bench, heads, dim, normed):
    rows, table = bench.random(2, heads + 1, dim), rotary_table(bench, 9, 12)
    norm, actual, expected = bench.random(dim) if normed else None, rows.clone(), rows.clone()
    for kernels, own in ((bench.triton, actual), (bench.reference, expected)):
        kernels.norm_and_turn(own[:, 1:], bench.ints([8, 3]), table, norm, 0.1)
    bench.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("ratio", "groups", "dim", "requests"),
    [
        (4, 2, 24, [(0, 9), (6, 3), (15, 1), (16, 1)]),
        (32, 1, 16, [(20, 13), (63, 1)]),
        pytest.param(4, 2, 512, [(0, 300), (1001, 7), (3, 1)], marks=GPU),
        pytest.param(128, 1, 512, [(100, 300), (1023, 1)], marks=GPU),
    ],
)
@pytest.mark.parametrize("fp8", [False, True])
def test_each_whole_group_is_pooled(bench, ratio, groups, dim, requests, fp8):
    if fp8 and bench.device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 units")
    projected = recent_step(bench, requests, ratio * groups, 2 * groups * dim)
    bias = bench.random(ratio, groups * dim).float()
    compressor = Compressor(bias, bench.random(dim), 0.1, rotary_table(bench, 1024, 8))
    kv_slots = projected.request_indices * 1024 + projected.positions
    shape = (len(requests) + 1) * 1024 // ratio, dim
    actual, expected = (bias.new_zeros(shape, dtype=E4M3 if fp8 else bench.dtype) for _ in range(2))
    bench.triton.compress(projected, kv_slots, compressor, actual)
    bench.reference.compress(projected, kv_slots, compressor, expected)
    assert expected.float().isfinite().all()
    if fp8:  # A value near a tie may round either way.
        torch.testing.assert_close(actual.float(), expected.float(), atol=2e-3, rtol=0.13)
    else:
        bench.assert_close(actual, expected)


def test_rings_and_snapshots_keep_the_last_rows(bench):
    step = recent_step(bench, [(7, 3), (0, 25), (30, 2)], 20, 24)
    snapshots, kv_slots = bench.ints([NO_SNAPSHOT] * 30), bench.ints([PAGE] * 29 + [0])
    snapshots[1], snapshots[25] = 4, 5
    actual, expected = (step._replace(ring=step.ring.clone()) for _ in range(2))
    bench.triton.keep_recent(actual, kv_slots, PAGE, snapshots, 20)
    bench.reference.keep_recent(expected, kv_slots, PAGE, snapshots, 20)
    assert [int(slot.isfinite().all(1).sum()) for slot in expected.ring] == [0, 10, 22, 20, 9, 20]
    torch.testing.assert_close(actual.ring, expected.ring, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("heads", "dim", "window", "page", "most", "requests", "fp8"),
    [
        (3, 24, 20, None, 0, [(0, 2), (30, 2)], False),
        (18, 16, 4, 2, 40, [(2, 3)], True),
        (2, 24, 8, 1, 9, [(0, 70)], False),
        *(
            pytest.param(heads, 512, 128, page, most, requests, False, marks=GPU)
            for heads, page, most in ((64, None, 0), (64, 1, 512), (16, 32, 2000))
            for requests in ([(5, 1), (900, 3)], [(70, 300)])
        ),
    ],
)
def test_attention_sees_the_window_the_entries_and_the_sink(
    bench, heads, dim, window, page, most, requests, fp8
):
    recent, entries = recent_step(bench, requests, window, dim), None
    tokens = len(recent.rows)
    if page:
        pages = -(-most // page)
        keys, table = bench.random(3 * pages, page, dim), torch.randperm(3 * pages).view(3, -1)
        rows, counts = torch.randint(3, [tokens]), torch.linspace(0, most, tokens)
        entries = Entries(to_e4m3(keys) if fp8 else keys, *map(bench.ints, (table, rows, counts)))
    own = WindowHeads(
        bench.random(heads, scale=3).float(), window, 0.1, rotary_table(bench, 1024, 8)
    )
    query = bench.random(tokens, heads + 2, dim, scale=2)[:, 2:]
    actual, expected = (bench.unwritten(tokens, heads, dim) for _ in range(2))
    bench.triton.attend_compressed(query, recent, entries, own, actual)
    bench.reference.attend_compressed(query, recent, entries, own, expected)
    assert expected.isfinite().all()
    bench.assert_close(actual, expected)


@pytest.mark.parametrize("hashed", [False, True])
def test_expert_scores_are_accurate_even_when_tiny(bench32, hashed):
    logits, ids = (
        torch.linspace(-40, 30, 150).view(3, 50).to(bench32.device),
        bench32.ints([1, 0, 1]),
    )
    table = bench32.ints([[3, 49, 7], [5, 0, 5]]).long() if hashed else None
    actual, expected = logits.clone(), logits.clone()
    bench32.triton.score_experts(actual, ids, table)
    bench32.reference.score_experts(expected, ids, table)
    torch.testing.assert_close(actual, expected, atol=0, rtol=2e-4)
