"""Seeded reads on a tiny Nemotron, against transformers."""

import random

import pytest
import torch
from oracle import TIGHT, assert_matches, generate, greedy, is_clean, random_prompts, within_seconds
from tiny_models import VOCAB
from tiny_nemotron import canvas_logprobs, save_tiny_nemotron

from runtime import Engine, RequestError

MASK, LENGTH, EOS = 100, 8, 2
CANDIDATES = [i for i in range(128) if i != MASK]


@pytest.fixture(scope="module")
def nemotron(tmp_path_factory):
    return save_tiny_nemotron(tmp_path_factory.mktemp("nemotron"), VOCAB, MASK, LENGTH)


def seeds(count, seed=0):
    rng = random.Random(seed)
    return [[MASK, EOS, *rng.choices([MASK, MASK, 7, 50, 150], k=LENGTH - 2)] for _ in range(count)]


def read_params(canvas, **changes):
    extra = {"diffusion_read_only": True, "diffusion_seed_canvas": canvas}
    return {"temperature": 0, "max_new_tokens": LENGTH, "extra_args": extra} | changes


def read(engine, prompts, canvases, **fields):
    params = [read_params(canvas) for canvas in canvases]
    scoring = {"return_logprob": True, "token_ids_logprob": CANDIDATES}
    return engine.generate(input_ids=prompts, sampling_params=params, **scoring, **fields)


def assert_reads_match(model, prompts, canvases, results):
    for prompt, canvas, result in zip(prompts, canvases, results, strict=True):
        expected, meta = canvas_logprobs(model, prompt, canvas, MASK), result["meta_info"]
        filled = [
            best if t == MASK else t
            for t, best in zip(canvas, expected.argmax(-1).tolist(), strict=True)
        ]
        assert result["output_ids"] == filled
        emitted = torch.tensor([entry[0] for entry in meta["output_token_logprobs"]])
        torch.testing.assert_close(emitted, expected[range(LENGTH), filled], atol=1e-3, rtol=0)
        scored = torch.tensor([[e[0] for e in row] for row in meta["output_token_ids_logprobs"]])
        torch.testing.assert_close(
            scored[:, : len(CANDIDATES)], expected[:, CANDIDATES], atol=1e-3, rtol=0
        )
        assert scored.min() < -18


def canvases_read(engine):
    plans = {plan["runner"]: plan for plan in engine.server_info()["capture_plans"]}
    assert (plans["canvas"]["rows_per_request"], plans["canvas"]["eager_steps"]) == (LENGTH, 0)
    return sum(int(size) * rounds for size, rounds in plans["canvas"]["batch_sizes"].items())


@pytest.mark.parametrize(
    ("device", "graphs", "more"),
    [
        ("cpu", "off", {}),
        ("cpu", "static", {}),
        ("cpu", "static", {"tp_size": 2, "attn_dp_size": 2}),
        ("cpu", "static", {"tp_size": 4, "attn_dp_size": 2}),
        pytest.param("cuda", "cuda", {}, marks=pytest.mark.gpu),
    ],
)
def test_reads_and_generation_match_transformers_side_by_side(nemotron, device, graphs, more):
    flags = TIGHT | {"device": device, "dtype": "float32", "graph_backend": graphs, **more}
    model, prompts, canvases = nemotron.model, random_prompts(40, 3, 1, 18, 7, 2, 4), seeds(7)
    with Engine(nemotron.path, **flags) as engine:
        assert_reads_match(model, prompts, canvases, read(engine, prompts, canvases))
        if graphs != "off":
            assert canvases_read(engine) == len(prompts)

        # Generation from a prompt that repeats a read's tokens must not find the canvas's KV.
        (first,) = read(engine, prompts[:1], canvases[:1], routed_dp_rank=0)
        longer = [prompts[0] + first["output_ids"] + [5]]
        results = generate(engine, longer, 4, routed_dp_rank=0)
        assert results[0]["meta_info"]["cached_tokens"] == len(prompts[0])
        assert_matches(model, longer, results)

        params = [greedy(25) if index % 2 else read_params(canvases[index]) for index in range(7)]
        scoring = {"return_logprob": True, "top_logprobs_num": 3, "token_ids_logprob": CANDIDATES}
        mixed = engine.generate(input_ids=prompts, sampling_params=params, **scoring)
        assert_reads_match(model, prompts[::2], canvases[::2], mixed[::2])
        assert_matches(model, prompts[1::2], mixed[1::2])
        assert is_clean(engine.server_info())


@pytest.mark.parametrize(
    ("device", "graphs"), [("cpu", "static"), pytest.param("cuda", "cuda", marks=pytest.mark.gpu)]
)
def test_a_slot_keeps_nothing_of_an_aborted_read(nemotron, device, graphs):
    flags = TIGHT | {"device": device, "dtype": "float32", "graph_backend": graphs}
    flags |= {"max_running_requests": 1, "chunked_prefill_size": 1}
    prompts, canvases = random_prompts(9, 5), seeds(2, seed=1)
    with Engine(nemotron.path, **flags) as engine:
        for follow_up in ("read", "generate"):
            stream = read(engine, random_prompts(*[100] * 50), seeds(50), stream=True)
            within_seconds(
                60, lambda: engine.server_info()["internal_states"][0]["num_running_reqs"]
            )
            engine.abort_request(abort_all=True)
            assert list(stream)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
            if follow_up == "read":
                assert_reads_match(
                    nemotron.model, prompts, canvases, read(engine, prompts, canvases)
                )
            else:
                assert_matches(nemotron.model, prompts, generate(engine, prompts, 12))


@pytest.fixture(scope="module")
def engine(nemotron):
    with Engine(nemotron.path, device="cpu", **TIGHT) as engine:
        yield engine


def test_output_is_cut_to_the_tokens_asked_for(engine):
    (canvas,) = seeds(1)
    whole, cut = (
        engine.generate(input_ids=[1], sampling_params=read_params(canvas, max_new_tokens=count))
        for count in (LENGTH, 3)
    )
    assert cut["output_ids"] == whole["output_ids"][:3]


@pytest.mark.parametrize(
    ("extra", "params", "rule"),
    [
        ({"diffusion_seed_canvas": [MASK] * 7}, {}, "diffusion_seed_canvas: needs exactly 8 ids"),
        ({"diffusion_seed_canvas": [1] * 8}, {}, "needs at least one mask"),
        ({"diffusion_seed_canvas": [MASK] * 7 + [VOCAB]}, {}, "outside the vocabulary"),
        ({"diffusion_seed_canvas": [MASK] * 7 + [True]}, {}, "got `bool`"),
        ({"diffusion_seed_canvas": None}, {}, "needs diffusion_seed_canvas"),
        ({"diffusion_read_only": 0}, {}, "needs diffusion_read_only"),
        ({"diffusion_canvas_length": 16}, {}, "diffusion_canvas_length: must be 8"),
        ({"diffusion_max_steps": 2}, {}, "exactly one step"),
        ({"diffusion_pinned": [1]}, {}, "diffusion_pinned"),
        ({}, {"temperature": 0.5}, "temperature: a read is greedy"),
        ({}, {"top_k": 5}, "top_k: a read is greedy"),
        ({}, {"sampling_seed": 1}, "sampling_seed"),
        ({}, {"max_new_tokens": 9}, "max_new_tokens: a read needs it set, to at most 8"),
        ({}, {"max_new_tokens": None}, "max_new_tokens: a read needs it set"),
    ],
)
def test_a_bad_read_is_refused_with_its_rule(engine, extra, params, rule):
    sampling = read_params(seeds(1)[0], **params)
    sampling["extra_args"] |= extra
    with pytest.raises(RequestError, match=rule):
        engine.generate(input_ids=[1], sampling_params=sampling)


def test_a_canvas_must_fit_the_context_and_needs_a_diffusion_model(engine, tiny):
    params = read_params(seeds(1)[0], max_new_tokens=1)
    assert engine.generate(input_ids=[1] * 120, sampling_params=params)["output_ids"]
    with pytest.raises(RequestError, match="no room for 8 more"):
        engine.generate(input_ids=[1] * 121, sampling_params=params)
    with (
        Engine(tiny("llama").path, device="cpu", **TIGHT) as causal,
        pytest.raises(RequestError, match="is causal"),
    ):
        causal.generate(input_ids=[1], sampling_params=params)
