"""4-bit checkpoints, and FP8 by row, against transformers on their dequantised weights."""

import json
from functools import cache

import pytest
import torch
import transformers
from fp8_models import save_checkpoint
from in_process import prefill, start
from oracle import (
    TIGHT,
    assert_matches,
    check_serving_paths,
    generate,
    half_precision_errors,
    random_prompts,
)
from quantized_models import LINEARS, STORED, save_mxfp4_model, save_quantized_model
from safetensors.torch import load_file
from server_process import SMOLLM
from tiny_models import with_configured_limit

from benchmark.perplexity import FLAGS, TEXT, perplexity
from runtime import Engine, StartupError
from scheduler.requests import LogprobQuery

CPU = TIGHT | {"device": "cpu", "graph_backend": "static", "cuda_graph_bs": [1, 2, 3, 5]}
SPLIT = {"tp_size": 4, "attn_dp_size": 2, "ep_size": 2}
PROMPTS = random_prompts(5, 45, 30)
# Neither width has an even number of groups of 32.
UNEVEN = {"intermediate_size": 160, "moe_intermediate_size": 96}
MLA = UNEVEN | {"q_lora_rank": 64, "v_head_dim": 32}
EXPERTS = r"\.experts\..*\.weight$"


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    @cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        if name == "mxfp4":
            return save_mxfp4_model(tiny("gpt_oss").path, folder)
        if name == "kimi":
            return save_kimi(folder)
        if name == "fp8_block":
            return save_quantized_model("wide_moe", name, folder, moe_intermediate_size=256)
        modules = EXPERTS if name == "flat_mxfp4" else LINEARS
        return save_quantized_model("qwen3_moe", name, folder, modules, **UNEVEN)

    return save


def save_kimi(folder):
    """As Kimi K2.5 is released: wrapped, with a vision tower, and with only its experts in INT4."""
    ignore = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"]
    ignore += [r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
    text = save_quantized_model("deepseek_v3", "int4", folder, EXPERTS, {"ignore": ignore}, **MLA)
    stored = load_file(text.path / "model.safetensors")
    stored = {f"language_model.{name}": tensor for name, tensor in stored.items()}
    stored |= {f"{part}.weight": torch.ones(3) for part in ("vision_tower.a", "mm_projector.b")}
    config = {"architectures": ["KimiK25ForConditionalGeneration"]}
    config["text_config"] = json.loads((text.path / "config.json").read_text())
    text.path = folder / "kimi"
    save_checkpoint(text.path, stored, config)
    return text


def assert_one_rank_matches(saved):
    limits = {"context_length": 32, "max_total_tokens": 32, "max_running_requests": 1}
    executor, _ = start(saved.path, device="cpu", **limits)
    plan = prefill(PROMPTS[:1], [[1]])
    plan.logprobs = {0: LogprobQuery(0, tuple(range(200)))}
    actual = executor.run(plan, [plan.counts], read=True).wait().logprobs[0].requested
    with torch.no_grad():
        expected = saved.model(torch.tensor(PROMPTS[:1])).logits[0, -1].log_softmax(-1)
    torch.testing.assert_close(torch.tensor(actual), expected[:200], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", [*STORED, "mxfp4", "kimi"])
def test_one_rank_matches_transformers(saved, name):
    assert_one_rank_matches(saved(name))


@pytest.mark.parametrize(
    ("family", "name", "modules", "config", "changes"),
    [
        ("deepseek_v3", "awq", LINEARS, {}, MLA),  # MLA multiplies one matrix head by head.
        ("deepseek_v3", "fp8_channel", LINEARS, {}, MLA),
        ("qwen3_next", "gptq", LINEARS, {}, {"shared_expert_intermediate_size": 64}),
        ("llama", "nvfp4", r"(_proj|lm_head)\.weight", {"ignore": ["*.none"]}, {}),
        ("llama", "fp8_channel", r"(_proj|lm_head)\.weight", {"ignore": []}, {}),
        ("llama", "fp8_channel", LINEARS, {"ignore": []}, {}),  # The head is unlisted.
        ("llama", "gptq", r"[qo]_proj\.weight", {"dynamic": {"-:.*mlp": {}}}, {}),  # k, v unlisted.
    ],
)
def test_other_layers_and_partly_quantised_ones(tmp_path, family, name, modules, config, changes):
    assert_one_rank_matches(
        save_quantized_model(family, name, tmp_path, modules, config, **changes)
    )


def test_autogptq_declares_its_format_beside_the_config_and_adds_biases(tmp_path):
    saved = save_quantized_model("llama", "gptq", tmp_path, mlp_bias=False)
    stored = {key: one.clone() for key, one in load_file(saved.path / "model.safetensors").items()}
    config = json.loads((saved.path / "config.json").read_text())
    declared = config.pop("quantization_config")
    del declared["quant_method"]

    def check(name, bias, **changes):
        saved.path = tmp_path / name
        biases = {"model.layers.0.mlp.down_proj.bias": torch.full([config["hidden_size"]], bias)}
        save_checkpoint(saved.path, stored | biases, config)
        (saved.path / "quantize_config.json").write_text(json.dumps(declared | changes))
        assert_one_rank_matches(saved)

    check("usual", 0.0)
    with pytest.raises(StartupError, match=r"down_proj\.bias is not zero"):
        check("biased", 0.1)
    with pytest.raises(StartupError, match=r"quantize_config\.json.*desc_act"):
        check("reordered", 0.0, desc_act=True)


@pytest.mark.parametrize("name", ["mxfp4", "kimi"])
def test_a_release_is_served_on_every_path_over_ranks(saved, name):
    with Engine(saved(name).path, **CPU, **SPLIT) as engine:
        check_serving_paths(engine, saved(name).model)


@pytest.mark.parametrize(
    "name", ["gptq", "awq", "int4_zeros", "nvfp4", "fp8_channel", "fp8_tensor", "fp8_block"]
)
def test_a_format_splits_unevenly_over_ranks(saved, name):
    with Engine(saved(name).path, **CPU | {"graph_backend": "off"}, **SPLIT) as engine:
        assert_matches(saved(name).model, PROMPTS, generate(engine, PROMPTS, 3))


def test_smollm_quantised_by_compressed_tensors_still_chats(smollm_tokenizer, tmp_path):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    apply_quantization_config(model, QuantizationConfig(**STORED["int4_zeros"].config))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            bounds = module.weight.detach().unflatten(1, (-1, 32)).aminmax(dim=-1)
            scales, zeros = calculate_qparams(*bounds, scheme.weights)
            module.weight_scale.data, module.weight_zero_point.data = scales, zeros
    compressor = ModelCompressor.from_pretrained_model(model, "pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    smollm_tokenizer.save_pretrained(tmp_path)

    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = smollm_tokenizer.apply_chat_template(
        question, tokenize=False, add_generation_prompt=True
    )
    with Engine(tmp_path, device="cpu", **FLAGS) as engine:
        assert engine.server_info()["quantization"] == "compressed-tensors"
        assert "Paris" in engine.generate(prompt, {"max_new_tokens": 8, "temperature": 0})["text"]
        assert perplexity(engine, TEXT.read_text(encoding="utf-8")[:1000])[0] < 60


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mxfp4", "kimi", "awq", "nvfp4"])
def test_cuda_graphs_match_transformers(saved, name):
    with Engine(saved(name).path, device="cuda", dtype="float32", **TIGHT) as engine:
        check_serving_paths(engine, saved(name).model)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mxfp4", "kimi", "awq", "nvfp4"])
def test_bf16_is_as_accurate_as_transformers(saved, name):
    restored = saved(name).path.with_name("restored")
    half = transformers.AutoModelForCausalLM.from_pretrained(restored, dtype=torch.bfloat16)
    with Engine(saved(name).path, device="cuda", dtype="bfloat16", **TIGHT) as engine:
        results = generate(engine, PROMPTS, 16)
    ours, theirs = half_precision_errors(
        saved(name).model, with_configured_limit(half), PROMPTS, results
    )
    assert ours.median() <= 2 * theirs.median()
