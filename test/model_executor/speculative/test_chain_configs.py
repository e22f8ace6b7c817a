"""MTP and EAGLE3 configs, as the flags and the planner read them."""

import json
from pathlib import Path

import pytest
from chain_drafts import Eagle3Draft
from in_process import config_for, start

from benchmark.suite import model_path
from model_executor.planning.budget import estimate_budget
from model_executor.weights.loader import Weights
from runtime import StartupError

EAGLE3 = Path(__file__).parents[2] / "support/draft_configs/SafeAILab--EAGLE-traineagle3.json"
LLAMA, DEEPSEEK = model_path("llama-3.1-8b"), model_path("deepseek-v3-rank")
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
MTP = {"speculative_algorithm": "NEXTN"}


@pytest.fixture
def eagle3(tmp_path):
    """The authors' config for Llama 3.1 8B, beside that target."""

    def read(changes=None, **flags):
        config = json.loads(EAGLE3.read_text()) | (changes or {})
        (tmp_path / "config.json").write_text(json.dumps(config))
        speculative = {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": tmp_path}
        return config_for(LLAMA, **speculative | flags).resolve_auto(has_gpu=True)

    return read


@pytest.mark.parametrize(
    ("changes", "layers"),
    [
        ({}, (1, 15, 28)),
        ({"eagle_config": {LAYER_IDS: [1, 9, 30], "use_aux_hidden_state": True}}, (1, 9, 30)),
        ({"architectures": ["Eagle3Speculator"], LAYER_IDS: [2, 10, 31]}, (1, 9, 30)),
    ],
)
def test_each_layout_names_the_targets_layers_in_its_own_way(eagle3, changes, layers):
    config = eagle3(changes)
    assert config.aux_layers == layers
    assert config.limits.context_length > 2048  # The draft's own context does not limit it.


def test_a_count_of_draft_tokens_that_contradicts_the_steps_is_corrected(eagle3, caplog):
    caplog.set_level("WARNING", "model_executor")
    config = eagle3(speculative_num_steps=5, speculative_num_draft_tokens=8)
    rows = {name: runner.rows_per_request for name, runner in config.runners().items()}
    assert rows == {"verify": 6, "draft": 1, "draft_extend": 6, "prefill": 1, "draft_prefill": 1}
    assert "--speculative-num-draft-tokens is taken as 6" in caplog.text


def test_the_budget_counts_an_eagle3_draft_with_its_head_split(eagle3):
    plain = {"speculative_algorithm": None, "speculative_draft_model_path": None}
    without, drafted = (
        estimate_budget(eagle3(tp_size=2, **more), 0, 2**40) for more in (plain, {})
    )
    hidden = 4096
    split = hidden * (2 * (4096 + 2 * 1024) + 4096 + 3 * 14336 + 32000)
    whole = 3 * hidden * hidden + 4 * hidden
    assert drafted.weight_bytes - without.weight_bytes == 2 * (split // 2 + whole) + 8 * 32000
    assert drafted.kv_bytes_per_token * 32 == without.kv_bytes_per_token * 33


def test_an_mtp_layer_has_the_targets_format_and_its_gather_requirements():
    flags = {"tp_size": 8, "attn_dp_size": 2, "cuda_graph_bs": [1, 2, 3, 4, 8]}
    config = config_for(DEEPSEEK, **MTP, **flags).resolve_auto(has_gpu=True)
    assert config.draft.model.spec.layers == config.target.spec.layers[-1:]
    assert config.draft.model.spec.quantization == "fp8"
    plans = config.capture_plans()
    assert all(plan.mlp_tp_gather and plan.attn_tp_gather for plan in plans.values())
    assert plans["draft"].capture_bs == (4, 8)
    assert plans["draft_extend"].capture_bs == plans["verify"].capture_bs == (1, 2, 3, 4, 8)


def test_sglangs_shorter_spellings_are_accepted():
    short = {"speculative_algo": "NEXTN", "speculative_draft_model": DEEPSEEK}
    assert config_for(DEEPSEEK, **short) == config_for(DEEPSEEK, **MTP)


def test_the_target_as_the_draft_path_is_the_same_as_none():
    flags = MTP | {"json_model_override_args": {"num_hidden_layers": 3}}
    named = config_for(DEEPSEEK, **flags, speculative_draft_model_path=DEEPSEEK)
    assert named == config_for(DEEPSEEK, **flags)


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({"architectures": ["Qwen3Eagle3Model"]}, {}, "Qwen3Eagle3Model.* not a supported EAGLE3"),
        ({}, {"speculative_draft_model_path": LLAMA}, "no draft_vocab_size is not an EAGLE3"),
        ({}, {"speculative_algorithm": "EAGLE"}, "EAGLE-1 and EAGLE-2 drafts are not supported"),
        ({}, {"speculative_algorithm": "STANDALONE"}, "needs --speculative-algorithm EAGLE3"),
        ({"hidden_size": 2048}, {}, "hidden_size is 2048, but the target's is 4096"),
        ({"target_hidden_size": 5120}, {}, "target_hidden_size is 5120"),
        ({"vocab_size": 151936}, {}, "vocab_size is 151936, but the target's is 128256"),
        ({"draft_vocab_size": 200_000}, {}, "draft_vocab_size exceeds"),
        ({"eagle_config": {LAYER_IDS: [1, 32]}}, {}, r"\[1, 32\], but the target has 32 layers"),
        ({LAYER_IDS: [0, 16, 29]}, {}, LAYER_IDS),
        ({"eagle_config": {"use_aux_hidden_state": False}}, {}, "use_aux_hidden_state is not"),
        ({"norm_before_fc": True}, {}, "norm_before_fc is not supported"),
        ({"num_hidden_layers": 2}, {}, "num_hidden_layers is not supported"),
        ({"partial_rotary_factor": 0.25}, {}, "partial_rotary_factor"),
        ({"transformer_layer_config": {"model_type": "qwen3"}}, {}, "model_type is not supported"),
        ({}, {"speculative_eagle_topk": 4}, "--speculative-eagle-topk.* trees"),
        ({}, {"speculative_num_steps": 16}, "at most 15"),
        ({}, {"speculative_num_draft_tokens": 32}, "num-draft-tokens can be at most 16"),
        ({"sliding_window": 128}, {}, "sliding_window is not supported"),
        ({"architectures": ["DeepseekV3ForCausalLMNextN"]}, MTP, "exported alone"),
        ({}, {"speculative_draft_model_path": None}, "needs --speculative-draft-model-path"),
    ],
)
def test_an_eagle3_draft_that_does_not_fit_or_is_not_built_is_refused(
    eagle3, changes, flags, cause
):
    with pytest.raises(StartupError, match=cause):
        eagle3(changes, **flags)


def test_a_model_with_no_mtp_layer_is_refused(tiny):
    with pytest.raises(StartupError, match="has no MTP layer"):
        config_for(LLAMA, **MTP)
    with pytest.raises(StartupError, match="has no MTP layer"):
        config_for(DEEPSEEK, **MTP, json_model_override_args={"num_nextn_predict_layers": 0})
    with pytest.raises(StartupError, match=r"declares an MTP layer, .* under 'model\.layers\.2\.'"):
        config_for(tiny("deepseek_v3").path, **MTP)
    with pytest.raises(StartupError, match="hidden_size of 64, but the target's is 7168"):
        config_for(DEEPSEEK, **MTP, speculative_draft_model_path=tiny("deepseek_v3").path)


def test_an_index_that_lists_no_mtp_layer_is_refused_with_no_weights_present(tmp_path):
    (tmp_path / "config.json").write_bytes(Path(DEEPSEEK, "config.json").read_bytes())
    index = {"weight_map": {"model.layers.1.input_layernorm.weight": "absent.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(StartupError, match="declares an MTP layer"):
        config_for(tmp_path, **MTP)
    assert config_for(tmp_path, **MTP, load_format="dummy").draft


def test_a_bad_draft_checkpoint_is_refused_before_the_targets_weights_are_read(
    tiny, tmp_path, monkeypatch
):
    def never_read(*_):
        yield pytest.fail("weights were read")

    target = tiny("llama")
    flags = Eagle3Draft(target.model, aux_layers=[0, 1]).save(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    monkeypatch.setattr(Weights, "load", never_read)
    with pytest.raises(StartupError, match=r"has neither model\.safetensors"):
        start(target.path, device="cpu", **flags)
