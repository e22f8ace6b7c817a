"""Config files and stored heads are read as transformers reads them."""

import json
import shutil

import pytest
import torch
from in_process import config_for, prefill, run_step, start
from oracle import random_prompts, reference_logprobs
from safetensors.torch import load_file, save_file
from tiny_models import save_tiny_model
from transformers import AutoModelForCausalLM

from distributed.errors import StartupError
from model_executor.models.overrides import HIDDEN_BY
from model_executor.models.registry import ARCHITECTURES, read_model_spec
from model_executor.specs.model import EMBEDDING, HEAD
from scheduler.requests import LogprobQuery

BASE = {"rope_type": "default", "rope_theta": 500_000.0}
YARN = {"rope_type": "yarn", "factor": 2.0}
OLD_YARN = {"rope_theta": 500_000.0, "rope_scaling": {"type": "yarn", "factor": 2.0}}


@pytest.fixture
def with_config(tiny, tmp_path_factory):
    def write(family, changes):
        folder = shutil.copytree(tiny(family).path, tmp_path_factory.mktemp("config") / family)
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return folder

    return write


def assert_serves_as(folder, model, **flags):
    """Returns the bytes of weights that it took."""
    executor, _ = start(folder, device="cpu", max_total_tokens=64, **flags)
    (prompt,) = random_prompts(30)
    plan = prefill([prompt], [[1, 2, 3]])
    plan.logprobs[0] = LogprobQuery(5)
    expected = reference_logprobs(model, prompt, [0])[0].topk(5)
    logprobs = run_step(executor, plan).logprobs[0]
    assert logprobs.top_ids == expected.indices.tolist()
    assert logprobs.top == pytest.approx(expected.values.tolist(), abs=1e-3)
    return executor.models[0].decoder.weights.nbytes


def test_a_trained_head_is_used_though_the_config_says_tied(tiny, with_config, caplog):
    caplog.set_level("WARNING", "model_executor")
    folder = with_config("llama", {"tie_word_embeddings": True})
    assert_serves_as(folder, tiny("llama").model)
    assert "the stored lm_head.weight differs" in caplog.text


@pytest.mark.parametrize("names", [(EMBEDDING, HEAD), (HEAD,)])
def test_a_tied_head_takes_no_memory_under_either_name(tiny, with_config, names):
    folder = with_config("qwen2", {})
    stored = load_file(tiny("qwen2").path / "model.safetensors")
    table = stored.pop(EMBEDDING)
    save_file(stored | {name: table.clone() for name in names}, folder / "model.safetensors")
    model = tiny("qwen2").model
    assert assert_serves_as(folder, model) == sum(p.nbytes for p in model.parameters())


def test_a_stored_head_of_another_shape_is_refused(tiny, with_config):
    folder = with_config("qwen2", {})
    stored = load_file(tiny("qwen2").path / "model.safetensors")
    save_file(stored | {HEAD: torch.ones(4)}, folder / "model.safetensors")
    with pytest.raises(StartupError, match=r"lm_head.weight has shape \(4,\)"):
        start(folder, device="cpu")


def test_linear_rope_matches_transformers(tmp_path):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}
    folder = save_tiny_model("llama", tmp_path, rope_parameters=rope).path
    assert_serves_as(folder, AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize(
    ("stored", "overrides", "expected"),
    [
        ({"rope_parameters": BASE}, {"rope_parameters": YARN}, BASE | YARN),
        ({"rope_parameters": BASE}, {"rope_scaling": YARN}, BASE | YARN),
        ({"rope_parameters": BASE}, {"rope_theta": 2e6}, BASE | {"rope_theta": 2e6}),
        ({"rope_parameters": BASE | YARN}, {"rope_scaling": None}, BASE),
        (OLD_YARN, {"rope_parameters": {"factor": 4.0}}, BASE | YARN | {"factor": 4.0}),
        (OLD_YARN, {"rope_parameters": {"rope_theta": 2e6}}, YARN | {"rope_theta": 2e6}),
        (OLD_YARN, {"rope_theta": 2e6}, YARN | {"rope_theta": 2e6}),
        (OLD_YARN, {"rope_parameters": {"rope_type": "default"}}, BASE),
    ],
)
def test_a_rope_override_changes_only_what_it_names(with_config, stored, overrides, expected):
    actual = read_model_spec(with_config("llama", {"rope_parameters": None} | stored), overrides)
    assert actual == read_model_spec(with_config("llama", {"rope_parameters": expected}))


def test_an_override_is_not_hidden_by_another_key_for_the_same_setting(tiny, with_config):
    folder = with_config("qwen3_moe", {"num_local_experts": 8, "dtype": "float32"})
    spec = read_model_spec(folder, {"num_experts": 4, "torch_dtype": "float16"})
    assert (spec.layers[0].mlp.count, spec.dtype) == (4, "float16")
    spec = read_model_spec(tiny("qwen2").path, {"max_window_layers": 0})
    assert [layer.mixer.window for layer in spec.layers] == [9, 9]


@pytest.mark.parametrize(
    "overrides",
    [{"index_topk_pattern": "FSSS"}, {"index_topk_freq": 4, "index_skip_topk_offset": 1}],
)
def test_an_override_shares_a_layer_whose_indexer_is_stored(tiny, overrides):
    folder, kinds = tiny("glm5").path, ["full", "shared", "shared", "shared"]
    model = AutoModelForCausalLM.from_pretrained(folder, indexer_types=kinds)
    assert_serves_as(folder, model, json_model_override_args=json.dumps(overrides))


@pytest.mark.parametrize("family", ["deepseek_v32", "glm5"])
def test_an_override_of_the_dense_layers_replaces_the_stored_list(tiny, family):
    spec = read_model_spec(tiny(family).path, {"first_k_dense_replace": 0})
    assert (
        spec.layers[0].mlp
        == spec.layers[-1].mlp
        != read_model_spec(tiny(family).path).layers[0].mlp
    )


@pytest.mark.parametrize("key", ["num_experts", "n_routed_experts"])
def test_an_override_that_the_family_does_not_read_hides_nothing(tiny, with_config, key):
    with pytest.raises(StartupError, match=rf"sets \['{key}'\], which MixtralForCausalLM lacks"):
        read_model_spec(tiny("mixtral").path, {key: 2})
    folder = with_config("mixtral", {key: 8})
    assert read_model_spec(folder, {key: 2}) == read_model_spec(folder)


@pytest.mark.parametrize("architecture", HIDDEN_BY)
def test_a_family_reads_both_keys_of_each_pair_that_is_listed_for_it(architecture):
    family = ARCHITECTURES[architecture]
    fields = family.__annotations__.get("text_config", family).__struct_fields__
    for key, hiding in HIDDEN_BY[architecture].items():
        assert {key, *hiding} <= set(fields)


def test_inkling_stops_on_the_id_at_the_top_of_its_config(tiny, tmp_path):
    text = json.loads((tiny("inkling").path / "config.json").read_text()) | {"dtype": None}
    top = {"architectures": ["InklingForConditionalGeneration"], "eos_token_id": 6}
    config = top | {"text_config": text, "torch_dtype": "float16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = read_model_spec(tmp_path)
    assert (spec.eos_token_ids, spec.dtype) == ((6,), "float16")


def test_every_penalty_in_the_generation_config_is_a_default(with_config):
    penalties = {"presence_penalty": 1.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1}
    folder = with_config("llama", {})
    (folder / "generation_config.json").write_text(json.dumps(penalties))
    assert read_model_spec(folder).sampling_defaults == penalties


@pytest.mark.parametrize("algorithm", ["NVFP4", "FP8", "INT8_SQ", None])
def test_quantisation_declared_beside_the_config_is_read_with_no_weights(with_config, algorithm):
    folder = with_config("llama", {})
    (folder / "model.safetensors").unlink()
    declared = {"quantization": {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(declared))
    if algorithm != "INT8_SQ":
        name = {"NVFP4": "modelopt_fp4", "FP8": "fp8"}.get(algorithm)
        assert config_for(folder).target.spec.quantization == name
    else:
        with pytest.raises(
            StartupError, match=f"hf_quant_config.json.*quant_algo is '{algorithm}'"
        ):
            config_for(folder)
