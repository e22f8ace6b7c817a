"""The indexer's top-k, with one program for each row and with rows split into parts."""

import pytest
import torch
from gpus import substitute_gpu

from model_executor.kernels.gpu import current_gpu

PAGE = 4
UNCHOSEN = -7
GPU = pytest.mark.gpu


def score_rows(length):
    """Rows that take each way through the top-k."""
    noise, ramp = torch.randn(length), torch.arange(length).float()
    yield noise
    yield noise.round()  # Ties at the threshold, among them 0 and -0.
    yield -noise.abs() * 1e30
    yield torch.zeros(length)
    yield ramp
    yield 1 + torch.randperm(length) * 2.0**-23  # Neighbouring floats.
    yield noise + 100 * (ramp % 32 < 5)  # With 8 choices, the best share a few lanes.
    yield noise.where(noise.abs() < 1.5, noise * torch.inf)


def substitute_wave(monkeypatch, multiprocessors):
    """With one multiprocessor for each row, no row is split."""
    substitute_gpu(monkeypatch, current_gpu()._replace(name="any", multiprocessors=multiprocessors))


def choose(bench, monkeypatch, rows, top_k, multiprocessors_per_row):
    """Triton's choices, and the reference's."""
    substitute_wave(monkeypatch, multiprocessors_per_row * len(rows))
    longest = max(len(row) for row in rows)
    scores = bench.unwritten(len(rows), longest + -longest % 4)
    for target, row in zip(scores, rows, strict=True):
        target[: len(row)] = row
    table = bench.ints(torch.randperm(3 * scores.shape[1] // PAGE).view(3, -1))
    indices = bench.ints([index % 3 for index in range(len(rows))])
    positions = bench.ints([len(row) - 1 for row in rows])
    actual, expected = (bench.ints([[UNCHOSEN] * top_k] * len(rows)) for _ in range(2))
    bench.triton.choose_keys(scores, indices, positions, table, PAGE, actual)
    bench.reference.choose_keys(scores, indices, positions, table, PAGE, expected)
    return actual, expected


@pytest.mark.parametrize(
    ("top_k", "lengths", "multiprocessors_per_row"),
    [
        *((8, [0, 1, 8, 9, 32, 33, 301], share) for share in (1, 4)),
        *((5, [4, 70], share) for share in (1, 5)),
        (3, [14, 40], 4),  # The samples' shares of three choices are rounded up.
        (1, [21], 4),
        *(
            pytest.param(k, [0, 1, k, k + 1, 4 * k, 4 * k + 1, 70_001, 2**20], share, marks=GPU)
            for k in (512, 2048)
            for share in (1, 4, 16)
        ),
    ],
)
def test_the_choice_is_exact_and_ties_go_to_the_earlier_key(
    bench32, monkeypatch, top_k, lengths, multiprocessors_per_row
):
    rows = [row for length in lengths for row in score_rows(length)]
    assert torch.equal(*choose(bench32, monkeypatch, rows, top_k, multiprocessors_per_row))


def test_parts_may_list_their_scores_in_any_order(bench32, monkeypatch):
    if bench32.device == "cpu":  # The interpreter would run the parts from first to last.
        from triton.runtime.interpreter import InterpreterBuilder

        def backwards(builder, x, y, z, forwards=InterpreterBuilder.set_grid_idx):
            forwards(builder, builder.grid_dim[0] - 1 - x, y, z)

        monkeypatch.setattr(InterpreterBuilder, "set_grid_idx", backwards)
    rows = [*score_rows(20), *score_rows(30), *score_rows(45)]
    assert torch.equal(*choose(bench32, monkeypatch, rows, 8, 4))


@pytest.mark.parametrize("length", [32, 33])
def test_the_last_score_of_a_full_or_overflowing_shortlist_is_chosen(bench32, monkeypatch, length):
    rows = [(torch.arange(length) == length - 1).float(), torch.zeros(36)]
    assert torch.equal(*choose(bench32, monkeypatch, rows, 8, 4))


@pytest.mark.parametrize("multiprocessors_per_row", [1, 4])
def test_scores_that_are_nan_still_choose_real_keys(bench32, monkeypatch, multiprocessors_per_row):
    scores, out = bench32.unwritten(1, 100), bench32.ints([[UNCHOSEN] * 8])
    scores[0, ::2] *= -1
    table = bench32.ints([range(25)])
    substitute_wave(monkeypatch, multiprocessors_per_row)
    bench32.triton.choose_keys(scores, bench32.ints([0]), bench32.ints([98]), table, PAGE, out)
    assert len(set(out[0].tolist()) & set(range(99))) == 8
