"""FP8 weights and caches against transformers, through real rank processes."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from fp8_models import save_fp8_model
from oracle import (
    TIGHT,
    assert_matches,
    check_serving_paths,
    generate,
    random_prompts,
    reference_logprobs,
    reported,
)
from safetensors.torch import load_file, save_file
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from runtime import Engine

CPU = TIGHT | {"device": "cpu", "graph_backend": "static"}
SPLIT = {"tp_size": 4, "attn_dp_size": 2}
PROMPTS = random_prompts(5, 45, 30)


def errors(model, prompts, results):
    distances = []
    for prompt, result in zip(prompts, results, strict=True):
        steps, ids, logprobs = reported(result)
        expected = reference_logprobs(model, prompt, result["output_ids"])
        distances.append((logprobs - expected[steps, ids]).abs())
    return torch.cat(distances)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3_moe", {}),
        ("deepseek_v3", {}),
        ("qwen3_moe", SPLIT),
        ("qwen3_next", {"tp_size": 2}),
        ("minimax_m2", {}),
        ("glm5", {}),
        # Two of the ranks get no block of the shared expert.
        ("deepseek_v3", SPLIT | {"ep_size": 2}),
    ],
)
def test_a_checkpoint_matches_transformers_on_its_dequantised_weights(tiny_fp8, family, flags):
    with Engine(tiny_fp8(family).path, **CPU, **flags) as engine:
        assert engine.server_info()["quantization"] == "fp8"
        check_serving_paths(engine, tiny_fp8(family).model)


def test_transformers_reads_the_same_layout(tmp_path):
    saved = save_fp8_model("wide_moe", tmp_path, moe_intermediate_size=256)
    settings = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        saved.path, quantization_config=settings, dtype=torch.float32
    )
    with Engine(saved.path, **CPU, enable_deterministic_inference=True) as engine:
        assert_matches(theirs, PROMPTS, generate(engine, PROMPTS, 4))


def test_converting_while_loading_gives_that_checkpoint_under_any_split(tiny_fp8):
    saved = tiny_fp8("deepseek_v3")
    with Engine(saved.path.with_name("plain"), quantization="fp8", tp_size=2, **CPU) as engine:
        assert_matches(saved.model, PROMPTS, generate(engine, PROMPTS, 4))


def test_listed_modules_stay_unquantised(tmp_path):
    listed = ["lm_head", "k_proj", "0.mlp.experts", r"model\.layers\.1\.mlp\.down.*"]
    saved = save_fp8_model(
        "qwen3_moe",
        tmp_path,
        r"k_proj|0\.mlp\.experts|1\.mlp\.down",
        {"modules_to_not_convert": [*listed, "model.layers.1.mlp.gate", "model.layers.2.mlp.gate"]},
    )
    with Engine(saved.path, **CPU) as engine:
        assert_matches(saved.model, PROMPTS, generate(engine, PROMPTS, 4))


def test_a_draft_may_be_fp8_too_with_scales_that_are_exponents(tmp_path):
    saved = save_fp8_model("llama", tmp_path, None, {"scale_fmt": "ue8m0"}, torch.float8_e8m0fnu)
    flags = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": saved.path}
    with Engine(saved.path, **CPU, **flags) as engine:
        results = generate(engine, PROMPTS, 9)
    assert_matches(saved.model, PROMPTS, results)
    assert [result["meta_info"]["spec_verify_ct"] for result in results] == [2] * 3


def with_fp8_cache(model, scales):
    """A copy whose attention sees what it would cache rounded to FP8."""

    def rounded(x, scale):
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    def attend(module, query, key, value, *args, **kwargs):
        key_scale, value_scale = scales[module.layer_idx]
        if nope := getattr(model.config, "qk_nope_head_dim", 0):
            key = torch.cat([key[..., :nope], rounded(key[..., nope:], key_scale)], -1)
        else:
            key, value = rounded(key, key_scale), rounded(value, value_scale)
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)

    transformers.AttentionInterface.register("rounded", attend)
    transformers.AttentionMaskInterface.register("rounded", sdpa_mask)
    model = copy.deepcopy(model)
    model.set_attn_implementation("rounded")
    for layer, (scale, _) in zip(model.model.layers, scales, strict=True):
        if norm := getattr(layer.self_attn, "kv_a_layernorm", None):
            norm.register_forward_hook(lambda _, __, out, scale=scale: rounded(out, scale))
    return model


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("llama", ("k_proj.k_scale", "v_proj.v_scale")),
        ("deepseek_v3", ("k_scale",)),
        ("mistral", ()),
    ],
)
def test_the_cache_rounds_to_fp8_with_the_checkpoints_scales(tiny, tmp_path, family, names, device):
    folder = shutil.copytree(tiny(family).path, tmp_path / family)
    # The first is small enough that some keys saturate.
    scales = [(0.005, 0.03), (0.7, 0.011)] if names else [(1, 1)] * 2
    stored = load_file(tiny(family).path / "model.safetensors")
    for layer, pair in enumerate(scales):
        for name, scale in zip(names, pair, strict=False):
            stored[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor(scale)
    save_file(stored, folder / "model.safetensors")
    with Engine(
        folder, kv_cache_dtype="fp8_e4m3", device=device, dtype="float32", **TIGHT
    ) as engine:
        results = generate(engine, PROMPTS, 12)
    # Medians, since a value that lies near halfway may round the other way.
    assert errors(with_fp8_cache(tiny(family).model, scales), PROMPTS, results).median() < 1e-4
    assert errors(tiny(family).model, PROMPTS, results).median() > 1e-2


def test_an_fp8_cache_holds_twice_the_tokens_in_the_same_memory(tiny):
    flags = CPU | {"max_total_tokens": None, "mem_fraction_static": 0.01, "dtype": "bfloat16"}
    pools = []
    for dtype in ("auto", "fp8_e4m3"):
        with Engine(tiny("wide_dense").path, kv_cache_dtype=dtype, **flags) as engine:
            pools.append(engine.server_info()["total_kv_tokens"])
    assert pools[1] / pools[0] == pytest.approx(2, rel=0.005)  # A token's id takes 4 bytes too.


@pytest.mark.gpu
def test_a_checkpoint_that_transformers_quantised_is_read(tiny, tmp_path):
    """It quantises only on a GPU."""
    settings, plain = transformers.FineGrainedFP8Config(), tiny("wide_dense").path
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(plain, quantization_config=settings, device_map="cuda").save_pretrained(tmp_path)
    with Engine(tmp_path, **CPU) as engine:
        results = generate(engine, PROMPTS, 4)
    settings = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = load(tmp_path, quantization_config=settings, dtype=torch.float32)
    assert_matches(theirs, PROMPTS, results)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3_moe", {}),
        ("deepseek_v3", {}),
        ("deepseek_v3", {"enable_deterministic_inference": True, "dtype": "float32"}),
        ("deepseek_v3", SPLIT | {"ep_size": 2, "gpu_ids": [0] * 4}),
    ],
)
def test_cuda_graphs_stay_within_the_error_of_fp8_weights(tiny_fp8, family, flags):
    """Rounding the activations may cost about as much as rounding the weights did."""
    saved = tiny_fp8(family)
    with Engine(saved.path, device="cuda", **TIGHT, **flags) as engine:
        results = generate(engine, PROMPTS, 8)
        assert all(plan["replays"] for plan in engine.server_info()["capture_plans"])
    plain = transformers.AutoModelForCausalLM.from_pretrained(saved.path.with_name("plain"))
    ours, both = (errors(model, PROMPTS, results).median() for model in (saved.model, plain))
    print(json.dumps({"activations": float(ours), "with the weights": float(both)}))
    assert ours < both < 0.3
