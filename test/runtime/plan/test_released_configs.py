"""Released configs, as the flags and the planner read them."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from in_process import config_for

from model_executor.planning.budget import estimate_budget
from model_executor.planning.slot_counts import fit_slot_state, snapshot_warning
from model_executor.specs.model import UNSPLIT
from runtime import StartupError
from runtime.plan.capacity import capacities

CONFIGS = Path(__file__).parents[2] / "support/model_configs"
H100, H200 = 81_559 * 2**20, 143_771 * 2**20
QWEN_35B, MINIMAX = "Qwen--Qwen3.5-35B-A3B", "MiniMaxAI--MiniMax-M2.7"
V32, GLM5, GLM52 = "deepseek-ai--DeepSeek-V3.2", "zai-org--GLM-5-FP8", "zai-org--GLM-5.2"
V4 = "deepseek-ai--DeepSeek-V4-Flash"
GEMMA_26B, GEMMA_31B = "google--gemma-4-26B-A4B", "nvidia--Gemma-4-31B-IT-NVFP4"

DSPARK = {"speculative_algorithm": "DSPARK", "speculative_draft_model_path": CONFIGS}


@pytest.fixture
def released(tmp_path):
    def read(name, changes=None, **flags):
        config = json.loads((CONFIGS / f"{name}.json").read_text())
        if name == GEMMA_31B:  # This copy is of a 4-bit release.
            config.pop("quantization_config", None)
        config.get("text_config", config).update(changes or {})
        (tmp_path / "config.json").write_text(json.dumps(config))
        return config_for(tmp_path, load_format="dummy", **flags).resolve_auto(has_gpu=True)

    return read


def parameter_count(spec):
    parameters = spec.outer_parameters(UNSPLIT)
    parameters += [
        one for layer in spec.layers for one in layer.parameters(spec.hidden_size, UNSPLIT)
    ]
    return sum(
        math.prod(one.shape) * (one.experts.total if one.experts else 1) for one in parameters
    )


@pytest.mark.parametrize(
    ("name", "billions", "flags"),
    [
        ("Qwen--Qwen3.5-27B", 27, {}),
        (QWEN_35B, 35, {"speculative_algorithm": "NEXTN"}),
        ("Qwen--Qwen3-Next-80B-A3B", 80, {"tp_size": 2, "speculative_algorithm": "NEXTN"}),
        ("Qwen--Qwen3.8-2.4T-A95B-FP8", 2400, {"tp_size": 32, "attn_dp_size": 4, "ep_size": 32}),
        ("zai-org--GLM-4.5-Air", 106, {"tp_size": 2, "speculative_algorithm": "NEXTN"}),
        (GEMMA_26B, 25.2, {}),  # Its name counts the vision tower too.
        (GEMMA_31B, 31, {"tp_size": 2}),
        (V32, 671, {"tp_size": 8}),
        (GLM5, 744, {"tp_size": 8}),
        (GLM52, 744, {"tp_size": 16}),
        (V4, 284, {"tp_size": 2}),
        (MINIMAX, 230, {"tp_size": 8, "ep_size": 8}),
    ],
)
def test_it_has_its_published_size_and_fits_on_h200s(released, tmp_path, name, billions, flags):
    config = fit_slot_state(released(name, **flags), H200)
    assert estimate_budget(config, 0, H200).kv_tokens > 100_000
    count = parameter_count(config.target.spec)
    assert count == pytest.approx(billions * 1e9, rel=0.015)

    theirs = transformers.AutoConfig.from_pretrained(tmp_path, trust_remote_code=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            theirs.get_text_config(), trust_remote_code=False
        )
    tensors = {id(one): one for one in model.state_dict(keep_vars=True).values()}  # Some are tied.
    assert count == sum(one.numel() for one in tensors.values())


@pytest.mark.parametrize("gpus", [8, 16])
@pytest.mark.parametrize("name", [V32, GLM5, GLM52])
def test_a_sparse_model_fits_with_dp_attention_and_its_mtp_layer(released, name, gpus):
    layout = {"tp_size": gpus, "attn_dp_size": gpus, "ep_size": gpus}
    config = released(name, quantization="fp8", speculative_algorithm="NEXTN", **layout)
    assert estimate_budget(config, 0, H200).kv_tokens > 50_000


@pytest.mark.parametrize(("gpus", "groups"), [(8, 1), (8, 8), (16, 2), (16, 16)])
def test_v4_fits_with_its_fp4_experts_and_compressed_cache(released, gpus, groups):
    config = fit_slot_state(released(V4, tp_size=gpus, attn_dp_size=groups, ep_size=gpus), H200)
    assert config.target.spec.weight_bytes(UNSPLIT, 2) == pytest.approx(157e9, rel=0.01)
    assert config.limits.page_size == 128
    assert estimate_budget(config, 0, H200).kv_tokens > 10_000_000


@pytest.mark.parametrize(
    "changes",
    [{}, {"indexer_types": None}, {"indexer_types": None, "index_topk_pattern": "FS" * 39}],
)
def test_glm5_has_indexers_where_transformers_does(released, tmp_path, changes):
    layers = released(GLM52, changes).target.spec.layers
    own = ["full" if len(one.mixer.paged_states(UNSPLIT)) == 2 else "shared" for one in layers]
    assert own == transformers.AutoConfig.from_pretrained(tmp_path).indexer_types


def test_an_fp8_release_keeps_what_it_lists_unquantised_in_its_mtp_layer_too(released):
    spec = released("Qwen--Qwen3.8-2.4T-A95B-FP8").target.spec
    for layer in (*spec.layers, *spec.mtp.layers):
        assert layer.mixer.formats == ()
        assert tuple(module for module, _ in layer.mlp.formats) == layer.mlp.names


def test_large_state_takes_at_most_half_of_what_the_weights_leave(released):
    def counts(memory, **flags):
        config = fit_slot_state(released(QWEN_35B, **flags), memory)
        budget = estimate_budget(config, 0, memory)
        assert budget.slot_state_bytes <= (0.9 * memory - budget.weight_bytes) / 2
        assert budget.kv_tokens
        return config.limits.max_running_requests, config.limits.snapshots

    assert counts(2 * H200) == (256, 256)
    requests, snapshots = counts(H100)
    assert 16 < requests <= snapshots <= requests + 1
    assert counts(H100, max_running_requests=40) == (40, requests + snapshots - 40)
    assert counts(H100, disable_radix_cache=True) == (requests + snapshots, 0)


def test_state_leaves_room_for_the_buffers_of_many_groups(released):
    flags = {"tp_size": 64, "attn_dp_size": 8, "ep_size": 64}
    config = fit_slot_state(released("Qwen--Qwen3.8-2.4T-A95B-FP8", **flags), H100)
    assert estimate_budget(config, 0, H100).kv_tokens


def test_too_few_snapshots_are_warned_of(released):
    fitted, fixed = (
        fit_slot_state(released(QWEN_35B, **own), H100)
        for own in ({}, {"max_running_requests": 64})
    )
    assert snapshot_warning(fitted) is None
    assert "only 2 snapshots" in snapshot_warning(fixed)


def test_an_override_of_a_multimodal_release_goes_in_its_text_config(released):
    def overridden(name, changes):
        return released(name, json_model_override_args=changes).target.spec

    with pytest.raises(StartupError, match="lacks; its text model's keys go in text_config"):
        overridden(QWEN_35B, {"rope_theta": 1e6})
    with pytest.raises(StartupError, match=r"sets \['text_config.num_hiden_layers'\]"):
        overridden(QWEN_35B, {"text_config": {"num_hiden_layers": 4}})
    plain = released(GEMMA_26B).target.spec
    rope = {"rope_parameters": {"full_attention": {"factor": 2.0}}}
    scaled = overridden(GEMMA_26B, {"text_config": rope})
    assert scaled.rope == plain.rope
    assert scaled.ropes[1].frequencies == tuple(one / 2 for one in plain.ropes[1].frequencies)


def test_a_proposal_adds_little_to_the_state(released):
    flags = {"speculative_algorithm": "NEXTN", "speculative_num_steps": 3}
    plain, drafted = (estimate_budget(released(QWEN_35B, **own), 0, H200) for own in ({}, flags))
    assert 1 < drafted.slot_state_bytes / plain.slot_state_bytes < 1.08


@pytest.mark.parametrize(("tp_size", "memory"), [(2, H100), (1, H200)])
def test_gemma_fits_five_times_as_many_long_requests_as_with_old_pages_kept(
    released, tp_size, memory
):
    rows = capacities(released(GEMMA_31B, tp_size=tp_size), [memory] * tp_size, None)
    short, long = (next(row for row in rows if row.tokens == tokens) for tokens in (1024, 32_768))
    assert long.requests >= 5 * long.with_old_pages_kept >= 10
    assert short.requests >= 0.98 * short.with_old_pages_kept


@pytest.mark.parametrize(
    ("name", "flags"), [(QWEN_35B, {}), (MINIMAX, {}), (GEMMA_31B, {"context_length": 1024})]
)
def test_with_no_window_to_outgrow_all_layers_share_one_page_table(released, name, flags):
    assert released(name, **flags).limits.table_windows == ()


@pytest.mark.parametrize(
    ("name", "stops"),
    [(MINIMAX, (200020,)), (QWEN_35B, (248044, 248046)), ("Qwen--Qwen3-Next-80B-A3B", (151645,))],
)
def test_it_stops_on_the_token_that_its_config_may_lack(released, name, stops):
    assert released(name).target.spec.eos_token_ids == stops


@pytest.mark.parametrize(
    ("name", "changes", "flags", "cause"),
    [
        (QWEN_35B, {"attn_output_gate": False}, {}, "attn_output_gate"),
        (QWEN_35B, {"output_gate_type": "sigmoid"}, {}, "output_gate_type"),
        (QWEN_35B, {"linear_num_value_heads": 40}, {}, "must divide linear_num_value_heads"),
        (QWEN_35B, {"layer_types": ["linear_attention"] * 40}, {}, "no full_attention layer"),
        (QWEN_35B, {"linear_num_key_heads": 2}, {"tp_size": 4}, "2 linear-attention key heads"),
        (QWEN_35B, {"head_dim": 64}, {"quantization": "fp8"}, "would cut an FP8 block"),
        (GEMMA_26B, {"use_bidirectional_attention": "all"}, {}, "use_bidirectional_attention"),
        (GEMMA_26B, {"hidden_activation": "silu"}, {}, "hidden_activation"),
        (GEMMA_26B, {"per_layer_config": {"5": {"sliding_window": 8}}}, {}, "sliding_window"),
        (GEMMA_26B, {"num_kv_shared_layers": 26}, {}, "leaves no full_attention layer"),
        (GEMMA_26B, {"num_experts": None}, {}, "enable_moe_block needs num_experts"),
        (V32, {"index_topk": 8192}, {}, "index_topk is 8192, and the most is 4096"),
        (GLM52, {"indexer_types": ["shared"] * 78}, {}, "first layer must have an indexer"),
        (GLM52, {"indexer_types": ["full"]}, {}, "indexer_types does not have"),
        (V4, {}, {"speculative_algorithm": "EAGLE"}, "EAGLE is not supported for DeepSeek-V4"),
        (V4, {}, DSPARK, "DSPARK is not supported for DeepSeek-V4"),
        (V4, {}, {"tp_size": 16}, "8 output groups cannot be split 16 ways"),
        (V4, {"scoring_func": "sigmoid"}, {}, "scoring_func"),
        (V4, {"compress_rate_hca": 64}, {}, "compress_rate_hca"),
        (V4, {"topk_method": "group_limited_greedy"}, {}, "topk_method"),
        (V4, {"compress_ratios": [0, 4]}, {}, "must have an entry for each layer"),
        (V4, {"expert_dtype": "fp6"}, {}, "'fp6'"),
        ("deepseek-ai--DeepSeek-V4.1-Flash", {}, {}, r"DeepSeek-V4\.1 is not supported"),
        (MINIMAX, {"qk_norm_type": "per_head"}, {}, "qk_norm_type"),
        (MINIMAX, {"attn_type_list": [0] * 62}, {}, "attn_type_list"),
        (MINIMAX, {"shared_intermediate_size": 512}, {}, "shared_intermediate_size"),
        (MINIMAX, {}, {"speculative_algorithm": "NEXTN"}, "has no MTP layer"),
    ],
)
def test_what_is_not_built_is_refused_by_name(released, name, changes, flags, cause):
    with pytest.raises(StartupError, match=cause):
        released(name, changes, **flags)
