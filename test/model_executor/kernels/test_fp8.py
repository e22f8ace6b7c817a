"""The FP8 GEMMs. The reference leaves activations unrounded, and the kernels round them."""

import pytest
import torch
from fp8_operands import GATED_MLP, ONE_GEMM, assert_within, rounded, uneven, weight, weight_by_row

from model_executor.kernels.fp8_matrix import Fp8Heads
from model_executor.kernels.interface import ExpertWeights
from model_executor.kernels.reference.activation import silu_and_mul
from model_executor.specs.experts import Routing


@pytest.mark.parametrize("rows", [1, 7, 20, 130, 200, 301])
@pytest.mark.parametrize(("outputs", "inputs"), [(192, 4096), (200, 300)])
def test_a_gemm_is_that_of_the_rounded_activations(bench, rows, outputs, inputs):
    matrix = weight(bench, outputs, inputs)
    x = (uneven(bench, rows, inputs + 16) * bench.random(rows, 1))[:, 16:]
    x[0, :128] = 0
    exact = bench.reference.fp8_linear(rounded(x), matrix)
    partials = bench.triton.fp8_linear(x, matrix, partials=True).view(rows, -1, outputs).sum(1)
    assert_within(partials, exact, 0.006)
    assert_within(partials, bench.reference.fp8_linear(x, matrix), ONE_GEMM)
    out = bench.unwritten(rows + 1, outputs)
    bench.triton.fp8_linear(x, matrix, out[:rows])
    assert_within(out[:rows], exact, 0.006)
    assert out[rows].isnan().all()


@pytest.mark.parametrize(
    ("rows", "hidden", "width"), [(1, 512, 512), (50, 512, 512), (130, 512, 512), (3, 4096, 256)]
)
def test_an_mlp_matches_the_reference(bench, rows, hidden, width):
    gate_up, down = weight(bench, 2 * width, hidden), weight(bench, hidden, width)
    x = uneven(bench, rows, hidden)
    expected = bench.reference.fp8_mlp(gate_up, down, x)
    activated = silu_and_mul(bench.reference.fp8_linear(rounded(x), gate_up))
    exact = bench.reference.fp8_linear(rounded(activated), down)
    actual = bench.triton.fp8_mlp(gate_up, down, x, x)
    assert_within(actual, expected, GATED_MLP)
    assert_within(actual, exact, 0.025)


@pytest.mark.parametrize(
    ("count", "own", "tokens", "hidden", "width"),
    [
        (8, range(8), 1, 256, 128),
        (3, range(3), 1, 200, 1024),
        (8, range(2, 6), 16, 200, 152),
        (8, range(8), 30, 256, 256),
        (4, range(4), 50, 128, 200),
        (4, range(4), 100, 256, 128),
        (4, range(4), 300, 256, 152),
    ],
)
def test_the_mixture_matches_the_reference(bench, count, own, tokens, hidden, width):
    gate_up, down = (
        weight(bench, len(own), 2, width, hidden),
        weight(bench, len(own), hidden, width),
    )
    experts, routing = ExpertWeights(own.start, gate_up, down, None), Routing(2, normalize=True)
    if tokens == 50:
        experts = experts._replace(activation="gelu", gains=bench.random(len(own)).float())
    x, logits = uneven(bench, tokens, hidden), torch.randn(tokens, count, device=bench.device)
    is_real = bench.ints(torch.arange(tokens) % 5 != 4)
    x[4::5] = torch.nan
    expected = bench.unwritten(tokens, hidden)
    bench.reference.mix_experts(x, logits, is_real, routing, experts, None, expected)
    bench.triton.mix_experts(x, logits, is_real, routing, experts, None, x)
    assert_within(x, expected, GATED_MLP)


@pytest.mark.parametrize(
    ("rows", "hidden", "width"),
    [(3, 200, 152), (140, 256, 256), pytest.param(4099, 2048, 1024, marks=pytest.mark.gpu)],
)
def test_scales_by_row_match_the_reference(bench, rows, hidden, width):
    x = uneven(bench, rows, hidden)
    mlp = weight_by_row(bench, 2 * width, hidden), weight_by_row(bench, hidden, width), x
    assert_within(bench.triton.fp8_mlp(*mlp), bench.reference.fp8_mlp(*mlp), GATED_MLP)

    matrices = weight_by_row(bench, 3, 2, width, hidden), weight_by_row(bench, 3, hidden, width)
    experts = ExpertWeights(0, *matrices, None)
    if rows == 3:
        biases = bench.random(3, 2, width), bench.random(3, hidden)
        experts = ExpertWeights(*experts[:4], "swiglu_oai", None, 3.0, *biases)
    logits, is_real = torch.randn(rows, 3, device=bench.device), bench.ints([1] * rows)
    actual, expected = bench.unwritten(2, rows, hidden)
    for kernels, out in ((bench.triton, actual), (bench.reference, expected)):
        kernels.mix_experts(x, logits, is_real, Routing(2, normalize=True), experts, None, out)
    assert_within(actual, expected, GATED_MLP)


@pytest.mark.parametrize("tokens", [3, 70, 260])
def test_a_long_product_by_group_matches_the_reference_in_each_tile(bench, tokens):
    heads = Fp8Heads(weight(bench, 2 * 128, 2048), range(128), rows_are_inputs=False)
    x, (actual, expected) = bench.random(tokens, 2, 2048), bench.unwritten(2, tokens, 2, 128)
    bench.triton.fp8_per_head(x, heads, actual)
    bench.reference.fp8_per_head(x, heads, expected)
    bench.assert_close(actual, expected)


@pytest.mark.parametrize(("nope", "value", "latent"), [(128, 128, 512), (72, 40, 144)])
def test_the_absorbed_gemms_match_the_reference(bench, nope, value, latent):
    matrix, rows = weight(bench, 3 * (nope + value), latent), range(nope + value)
    for heads, inputs, outputs in (
        (Fp8Heads(matrix, rows[:nope], rows_are_inputs=True), nope, latent),
        (Fp8Heads(matrix, rows[nope:], rows_are_inputs=False), latent, value),
    ):
        x = bench.random(70, 3, inputs + 16)[..., :inputs]
        actual, expected = bench.unwritten(2, 70, 3, outputs)
        bench.triton.fp8_per_head(x, heads, actual)
        bench.reference.fp8_per_head(x, heads, expected)
        bench.assert_close(actual, expected)
