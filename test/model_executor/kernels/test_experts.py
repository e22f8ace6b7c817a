import pytest
import torch

from model_executor.kernels.interface import ExpertWeights
from model_executor.specs.experts import Routing

GROUPED = Routing(4, normalize=False, scale=2.0, groups=3, top_groups=2)
BIASED = Routing(3, normalize=True, scale=2.5, biased_sigmoid=True, groups=4, top_groups=2)


@pytest.mark.parametrize(
    ("routing", "count", "own", "tokens", "hidden", "width"),
    [
        (Routing(2, normalize=True), 8, range(8), 1, 128, 64),
        (Routing(2, normalize=True), 4, range(4), 40, 128, 64),
        (Routing(2, normalize=True), 4, range(4), 100, 128, 64),
        (Routing(2, normalize=True), 4, range(4), 300, 128, 64),
        (Routing(3, normalize=True), 4, range(4), 16, 128, 64),
        (GROUPED, 12, range(6, 12), 9, 72, 40),
        (BIASED, 16, range(4, 8), 21, 64, 21),
    ],
)
def test_the_mixture_matches_the_reference(bench, routing, count, own, tokens, hidden, width):
    bias = torch.randn(count, device=bench.device) * 0.3 if routing.biased_sigmoid else None
    experts = ExpertWeights(
        own.start,
        bench.random(len(own), 2, width, hidden, scale=hidden**-0.5),
        bench.random(len(own), hidden, width, scale=width**-0.5),
        bias,
    )
    if routing is GROUPED:
        experts = experts._replace(activation="gelu", gains=bench.random(len(own)).float())
    if tokens == 40:
        biases = bench.random(len(own), 2, width), bench.random(len(own), hidden)
        experts = ExpertWeights(*experts[:4], "swiglu_oai", None, 1.5, *biases)
    x, logits = bench.random(tokens, hidden), torch.randn(tokens, count, device=bench.device)
    shared = bench.random(tokens, hidden) if routing.groups > 1 else None
    is_real = bench.ints(torch.arange(tokens) % 5 != 4)
    expected = bench.unwritten(tokens, hidden)
    bench.reference.mix_experts(x, logits, is_real, routing, experts, shared, expected)
    bench.triton.mix_experts(x, logits, is_real, routing, experts, shared, x)
    bench.assert_close(x, expected)


def test_padding_rows_reach_no_expert_whatever_they_hold(bench32):
    from model_executor.kernels.triton.routing import route

    logits = bench32.random(6, 8)
    logits[3:] = torch.nan
    experts = ExpertWeights(0, None, torch.empty(8), None)
    routes = route(
        logits, bench32.ints([1, 1, 0, 1, 0, 0]), Routing(2, normalize=True), experts, True
    )
    grouped = [pairs[:count] for pairs, count in zip(routes.pairs, routes.counts, strict=True)]
    assert sorted((torch.cat(grouped) // 2).tolist()) == [0, 0, 1, 1, 3, 3]
    assert not routes.weights[[2, 4, 5]].any()
