"""The planner's reading of quantised releases' configs."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from in_process import config_for

from model_executor.planning.budget import estimate_budget
from model_executor.specs.model import UNSPLIT
from runtime import StartupError

CONFIGS = Path(__file__).parents[2] / "support/model_configs"
H200 = 143_771 * 2**20
GPT_OSS, KIMI_K2, KIMI_K25 = (
    "openai--gpt-oss-20b",
    "moonshotai--Kimi-K2-Instruct",
    "moonshotai--Kimi-K2.5",
)
LINEARS = ("_proj", "_proj.weight", "_mqa.weight")


@pytest.fixture
def released(tmp_path):
    def read(name, **flags):
        shutil.copy(CONFIGS / f"{name}.json", tmp_path / "config.json")
        if (beside := CONFIGS / "hf_quant_config" / f"{name}.json").exists():
            shutil.copy(beside, tmp_path / "hf_quant_config.json")
        return config_for(tmp_path, load_format="dummy", **flags).resolve_auto(has_gpu=True)

    return read


def shapes_in_transformers(name):
    config = json.loads((CONFIGS / f"{name}.json").read_text())
    config = config.get("text_config", config)
    config["model_type"] = config["model_type"].replace("kimi_k2", "deepseek_v3")
    config = {
        key: one for key, one in config.items() if key not in ("auto_map", "quantization_config")
    }
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config)
        )
    return {key: one.numel() for key, one in model.named_parameters()}


@pytest.mark.parametrize(
    ("name", "quantised_part", "bytes_each", "flags"),
    [
        (GPT_OSS, ".experts.", 1 / 2 + 1 / 32, {"tp_size": 4}),
        (KIMI_K25, ".experts.", 1 / 2 + 2 / 32, {"tp_size": 8}),
        (KIMI_K2, "", 1 + 4 / 128**2, {"tp_size": 16, "ep_size": 16}),
        ("Qwen--Qwen3-32B-AWQ", "", 1 / 2 + 3 / 128, {}),
        ("nvidia--Qwen3-235B-A22B-NVFP4", "", 1 / 2 + 1 / 16, {"tp_size": 2}),
        ("nvidia--Gemma-4-31B-IT-NVFP4", ".mlp.", 1 / 2 + 1 / 16, {}),
        ("nvidia--Llama-3.1-70B-Instruct-FP8", "", 1, {}),
    ],
)
def test_it_plans_the_bytes_of_its_format(released, name, quantised_part, bytes_each, flags):
    config = released(name, **flags)
    assert estimate_budget(config, 0, H200).kv_tokens > 50_000
    expected = sum(
        count * (bytes_each if quantised_part in key and key.endswith(LINEARS) else 2)
        for key, count in shapes_in_transformers(name).items()
    )
    if "Gemma" in name:  # Its ten global layers hold their key projection again, for the values.
        expected += 10 * 4 * 512 * 5376 * 2
    # Rows that have a float32 factor add up to 0.3%.
    assert config.target.spec.weight_bytes(UNSPLIT, 2) == pytest.approx(expected, rel=0.003)


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        (GPT_OSS, (199999, 200002, 200012)),
        (KIMI_K2, (163585, 163586)),
        (KIMI_K25, (163585, 163586)),
    ],
)
def test_it_stops_on_the_tokens_that_its_config_lacks(released, name, stops):
    assert released(name).target.spec.eos_token_ids == stops


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("TheBloke--Wizard-Vicuna-30B-Uncensored-GPTQ", "desc_act"),
        ("meta-llama--Llama-4-Maverick-17B-128E-Instruct-FP8", "unknown architecture.*Llama4"),
    ],
)
def test_it_is_refused_by_name(released, name, cause):
    with pytest.raises(StartupError, match=cause):
        released(name)
