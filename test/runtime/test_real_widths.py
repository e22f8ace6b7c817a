"""Two layers of each benchmarked shape, so that the kernels are those that the benchmark runs."""

import copy
import re

import pytest
import torch
import transformers
from in_process import start
from oracle import generate, half_precision_errors, random_prompts

from benchmark.fp8 import SETTINGS
from benchmark.suite import model_path
from model_executor.kernels.fp8_matrix import Fp8Matrix
from model_executor.sampling.deferred import allow_all
from runtime import Engine
from scheduler.requests import LogitAdjustments, LogprobQuery, RequestSpec, Sampling
from scheduler.scheduler import Scheduler

pytestmark = pytest.mark.gpu
SHAPES = ["qwen3-0.6b", "llama-3.1-8b", "qwen3-30b-a3b", "deepseek-v2-lite"]
SHAPES += ["deepseek-v3-rank", "qwen3-235b-rank", "qwen3-next-12", "deepseek-v3.2-rank"]
TWO_LAYERS = {"num_hidden_layers": 2}
# Two layers of a hybrid model must be one of each kind.
HYBRID = {"qwen3-next-12": {"layer_types": ["linear_attention", "full_attention"]}}
LIMITS = {"context_length": 4096, "max_total_tokens": 32_768, "skip_tokenizer_init": True}


def save_two_layers(shape, folder):
    config = transformers.AutoConfig.from_pretrained(model_path(shape)).to_dict()
    config |= TWO_LAYERS | {"vocab_size": 8192, "layer_types": None} | HYBRID.get(shape, {})
    config.pop("quantization_config", None)
    config = {key: value for key, value in config.items() if not key.endswith("token_id")}
    torch.manual_seed(0)
    with torch.device("cuda"):
        half = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16
        ).eval()
    half.save_pretrained(folder)
    return half


def assert_within_twice_the_error(shape, folder, exact, rival, **flags):
    batches = {
        "one graph": [100],
        "a few rows": [9] * 8,
        "breaks": [12] * 60,
        "many rows": [5] * 120,
        "eager": [3000, 1700],
    }
    flags |= {"cuda_graph_bs": [1, 8, 64, 128], "log_level": "warning", **LIMITS}
    with Engine(folder, **flags) as engine:
        for seed, (path, lengths) in enumerate(batches.items()):
            prompts = random_prompts(*lengths, seed=seed)
            results = generate(engine, prompts, 24)[-8:]
            ours, theirs = half_precision_errors(exact, rival, prompts[-8:], results)
            print(f"{shape}, {path}: median {ours.median():.4f}, theirs {theirs.median():.4f}")
            assert ours.median() <= 2 * theirs.median()
            assert ours.quantile(0.9) <= 2 * theirs.quantile(0.9)
        assert all(plan["replays"] for plan in engine.server_info()["capture_plans"])


@pytest.mark.parametrize("shape", SHAPES)
def test_bf16_is_as_accurate_as_transformers_on_every_path(shape, tmp_path):
    half = save_two_layers(shape, tmp_path)
    assert_within_twice_the_error(shape, tmp_path, copy.deepcopy(half).float(), half)


@pytest.mark.parametrize("shape", SHAPES)
@torch.no_grad()
def test_fp8_activations_and_cache_cost_about_what_fp8_weights_do(shape, tmp_path):
    plain = save_two_layers(shape, tmp_path).float()
    rounded = copy.deepcopy(plain)
    for name, weight in rounded.named_parameters():
        if re.search(r"(?<!weights)_proj(?!_ba)|indexer\.w[qk]", name):
            weight.copy_(Fp8Matrix.quantize(weight).dequantize(torch.float32))
    assert_within_twice_the_error(shape, tmp_path, rounded, plain, **SETTINGS["both"])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("precision", ["unquantised", "both"])
def test_no_request_compiles_a_kernel_once_the_server_is_ready(shape, precision, monkeypatch):
    from triton import knobs

    overrides = {"json_model_override_args": TWO_LAYERS | HYBRID.get(shape, {})} | SETTINGS[
        precision
    ]
    executor, pages = start(model_path(shape), load_format="dummy", **overrides, **LIMITS)
    compiled, vocab_size = [], executor.config.target.spec.vocab_size
    monkeypatch.setattr(
        knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
    )
    scheduler = Scheduler(executor.config.limits, pages)
    extras = [
        {},
        {"sampling": Sampling(0.7, 20, 0.9, 0.01), "logprobs": LogprobQuery(5, (), 1)},
        {"adjustments": LogitAdjustments(1.1), "grammar": 0},
    ]
    for index, length in enumerate([1, 17, 128, 300, 2049, 4000, *range(3, 60)]):
        prompt = random_prompts(length, seed=index)[0]
        scheduler.add(RequestSpec(index, prompt, 20, **extras[index % 3]))
        plan = scheduler.schedule()
        masks = allow_all(sum(one.grammar is not None for one in plan.deferrals), vocab_size)
        scheduler.complete(executor.run(plan, [plan.counts], True, lambda _, m=masks: m).wait())
    assert compiled == []
