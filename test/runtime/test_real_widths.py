"""Two layers of real models' shapes, so that the kernels are those that real models run."""

import copy
import json
import re
from itertools import product
from pathlib import Path

import pytest
import torch
import transformers
from in_process import start
from oracle import generate, half_precision_errors, random_prompts
from quantized_models import save_in_format, save_mxfp4_model

from benchmark.fp8 import SETTINGS
from benchmark.suite import model_path
from model_executor.kernels.fp8_matrix import Fp8Matrix
from model_executor.sampling.deferred import allow_all
from runtime import Engine
from scheduler.requests import LogitAdjustments, LogprobQuery, RequestSpec, Sampling
from scheduler.scheduler import Scheduler

pytestmark = pytest.mark.gpu
RELEASES = Path(__file__).parents[1] / "support/model_configs"
LIMITS = {"context_length": 4096, "max_total_tokens": 32_768, "skip_tokenizer_init": True}
# Two layers of a hybrid model must be one of each kind.
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"]}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"]}
COMPRESSED = {"compress_ratios": [4, 128], "num_hash_layers": 1}
SHARED_CHOICE = {"indexer_types": ["full", "shared"], "mlp_layer_types": ["dense", "sparse"]}
# transformers 5.17 ignores MiniMax's `rotary_dim`, and reads only this spelling of it.
MINIMAX_ROPE = {"partial_rotary_factor": 0.5}
# Each benchmarked shape, and the keys that its test changes.
BENCHMARKED = {
    "qwen3-0.6b": {},
    "llama-3.1-8b": {},
    "qwen3-30b-a3b": {},
    "deepseek-v2-lite": {},
    "deepseek-v3-rank": {},
    "qwen3-235b-rank": {},
    "qwen3-next-12": DELTA_NET,
    "deepseek-v3.2-rank": {},
    "deepseek-v4-flash": COMPRESSED | {"n_routed_experts": 16},
}
FOUR_BIT = {"gpt-oss-20b": WINDOWED | {"num_local_experts": 8}, "llama-3.1-8b-int4": {}}
RELEASED = {
    "Qwen--Qwen3.5-27B": DELTA_NET,
    "zai-org--GLM-4.5-Air": {"n_routed_experts": 16, "num_nextn_predict_layers": 0},
    "zai-org--GLM-5.2": SHARED_CHOICE | {"n_routed_experts": 16, "num_nextn_predict_layers": 0},
    "MiniMaxAI--MiniMax-M2.7": {"num_local_experts": 16, "attn_type_list": [1, 1]} | MINIMAX_ROPE,
    "google--gemma-4-26B-A4B": WINDOWED | {"num_experts": 16},
    "nvidia--Gemma-4-31B-IT-NVFP4": WINDOWED,
}
# The defaults of this config class are that model's sizes.
GLM_FLASH = {"model_type": "glm4_moe_lite", "n_routed_experts": 16}
SHAPES = [*BENCHMARKED, *RELEASED, "GLM-4.7-Flash"]


def two_layers(shape):
    if shape in (changes := BENCHMARKED | FOUR_BIT):
        config = json.loads(Path(model_path(shape), "config.json").read_text()) | changes[shape]
    elif shape in RELEASED:
        config = json.loads((RELEASES / f"{shape}.json").read_text())
        config = config.get("text_config", config) | RELEASED[shape]
    else:
        config = GLM_FLASH
    dropped = ("token_id", "quantization_config", "auto_map")
    config = {key: value for key, value in config.items() if not key.endswith(dropped)}
    return transformers.AutoConfig.for_model(
        **config | {"num_hidden_layers": 2, "vocab_size": 8192}
    )


def save_two_layers(shape, folder):
    torch.manual_seed(0)
    with torch.device("cuda"):
        half = transformers.AutoModelForCausalLM.from_config(
            two_layers(shape), dtype=torch.bfloat16
        )
    for name, table in half.named_buffers():
        if name.endswith("tid2eid"):  # It starts by sending every token to one expert.
            table.random_(half.config.n_routed_experts)
    half.save_pretrained(folder)
    return half.eval()


def assert_within_twice_the_error(shape, folder, exact, rival, **flags):
    """Checks each path's small sample, and returns our median and theirs over all the paths."""
    batches = {
        "one graph": [100],
        "a few rows": [9] * 8,
        "breaks": [12] * 60,
        "many rows": [5] * 120,
        "eager": [3000, 1700],
    }
    flags |= {"cuda_graph_bs": [1, 8, 64, 128], "log_level": "warning", **LIMITS}
    errors = []
    with Engine(folder, **flags) as engine:
        for seed, (path, lengths) in enumerate(batches.items()):
            prompts = random_prompts(*lengths, seed=seed)
            results = generate(engine, prompts, 24)[-8:]
            ours, theirs = half_precision_errors(exact, rival, prompts[-8:], results)
            print(f"{shape}, {path}: median {ours.median():.4f}, theirs {theirs.median():.4f}")
            assert ours.median() <= 2 * theirs.median()
            assert ours.quantile(0.9) <= 2 * theirs.quantile(0.9)
            errors.append(torch.stack([ours, theirs]))
        assert all(plan["replays"] for plan in engine.server_info()["capture_plans"])
    ours, theirs = torch.cat(errors, dim=1).median(dim=1).values
    print(f"{shape}, every path: median {ours:.4f}, theirs {theirs:.4f}")
    return ours, theirs


@pytest.mark.parametrize("shape", SHAPES)
def test_bf16_is_as_accurate_as_transformers_on_every_path(shape, tmp_path):
    half = save_two_layers(shape, tmp_path)
    ours, theirs = assert_within_twice_the_error(shape, tmp_path, copy.deepcopy(half).float(), half)
    assert ours <= theirs


@pytest.mark.parametrize("shape", [*BENCHMARKED, "MiniMaxAI--MiniMax-M2.7"])
@torch.no_grad()
def test_fp8_activations_and_cache_cost_about_what_fp8_weights_do(shape, tmp_path):
    plain = save_two_layers(shape, tmp_path).float()
    rounded = copy.deepcopy(plain)
    for name, weight in rounded.named_parameters():
        is_pooling = re.search(r"compressor.*(kv|gate)_proj", name)
        if re.search(r"(?<!weights)_proj(?!_ba)|indexer\.w[qk]", name) and not is_pooling:
            weight.copy_(Fp8Matrix.quantize(weight).dequantize(torch.float32))
    assert_within_twice_the_error(shape, tmp_path, rounded, plain, **SETTINGS["both"])


@pytest.mark.parametrize("shape", FOUR_BIT)
def test_four_bits_are_as_accurate_as_transformers_on_the_same_weights(shape, tmp_path):
    save_two_layers(shape, plain := tmp_path / "plain")
    if shape == "gpt-oss-20b":
        saved = save_mxfp4_model(plain, tmp_path)
    else:
        saved = save_in_format(plain, "int4_zeros", tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    half = load(tmp_path / "restored", dtype=torch.bfloat16)
    assert_within_twice_the_error(shape, saved.path, saved.model.cuda(), half.cuda())


@pytest.mark.parametrize(
    ("precision", "shape"),
    [*product(["unquantised", "both"], BENCHMARKED), *product(["unquantised"], FOUR_BIT)],
)
def test_no_request_compiles_a_kernel_once_the_server_is_ready(shape, precision, monkeypatch):
    from triton import knobs

    overrides = {"num_hidden_layers": 2} | (BENCHMARKED | FOUR_BIT)[shape]
    flags = {"json_model_override_args": overrides, **SETTINGS[precision], **LIMITS}
    executor, pages = start(model_path(shape), load_format="dummy", **flags)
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
