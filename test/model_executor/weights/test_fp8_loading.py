"""What is refused of FP8 checkpoints, splits and GPUs, and how FP8 weights are counted."""

import json
import shutil

import pytest
import torch
from fp8_models import CONFIG
from gpus import A100, substitute_gpu
from in_process import config_for, start
from safetensors.torch import load_file, save_file
from tiny_models import FAMILIES, save_tiny_model

from benchmark.suite import model_path
from distributed.errors import StartupError
from model_executor.kernels.reference.suite import REFERENCE_KERNELS
from model_executor.layers.stream_decoder import decoder_class
from model_executor.models.registry import read_model_spec
from model_executor.startup.devices import select_device
from model_executor.weights.formats.assignment import as_stored
from model_executor.weights.loader import Weights

QUERY = "model.layers.0.self_attn.q_proj.weight"
SCALES = QUERY + "_scale_inv"
EXPERT = "model.layers.0.mlp.experts.1.up_proj.weight"
ATTENTION = "model.layers.0.self_attn"
SMALL = {"device": "cpu", "max_total_tokens": 64}


@pytest.fixture
def edited(tiny_fp8, tmp_path):
    def edit(tensors=(), **config):
        folder = shutil.copytree(tiny_fp8("qwen3_moe").path, tmp_path / "edited")
        stored = load_file(tiny_fp8("qwen3_moe").path / "model.safetensors") | dict(tensors)
        save_file({k: v for k, v in stored.items() if v is not None}, folder / "model.safetensors")
        settings = json.loads((folder / "config.json").read_text())
        settings["quantization_config"] |= config
        (folder / "config.json").write_text(json.dumps(settings))
        return folder

    return edit


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "fbgemm_fp8"}, "its method is 'fbgemm_fp8'"),
        ({"weight_block_size": [1, 32]}, r"its weight_block_size is \[1, 32\]"),
        ({"fmt": "e5m2"}, "'e5m2'"),
        ({"activation_scheme": "static"}, "'static'"),
        ({"expert_dtype": "fp6"}, "'fp6'"),
        ({"scale_fmt": "e5m3"}, "'e5m3'"),
        ({"modules_to_not_convert": ["lm_head", "*.gate"]}, r"'\*.gate' is a bad pattern"),
    ],
)
def test_another_format_is_refused_before_any_weight_is_read(edited, config, cause):
    with pytest.raises(StartupError, match=cause):
        config_for(edited(**config))


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        ({SCALES: None}, {}, f"lacks '{SCALES}'"),
        ({SCALES: torch.ones(2, 4)}, {}, r"has shape \(2, 4\), but config.json implies \(4, 2\)"),
        ({SCALES: torch.ones(4, 2, dtype=torch.uint8)}, {}, f"{SCALES} is stored as U8"),
        ({SCALES: torch.full((4, 2), torch.nan)}, {}, f"{SCALES} holds a NaN"),
        ({SCALES: -torch.ones(4, 2)}, {}, "negative number"),
        ({SCALES: None, "model.stacked": torch.ones(1)}, {}, "lacks.*reads: 'model.stacked'"),
        ({EXPERT: torch.ones(456, 200)}, {"ignored_layers": ["1.up_proj"]}, "experts all or none"),
        ({QUERY: torch.ones(512, 200)}, {}, "stored as F32.*modules_to_not_convert"),
        ({QUERY: torch.ones(512, 200).to(torch.float8_e5m2)}, {}, "stored as F8_E5M2"),
        ({}, {"modules_to_not_convert": ["q_proj"]}, "q_proj.weight is stored as F8_E4M3"),
        ({f"{ATTENTION}.kv_scale": torch.ones(1)}, {}, "lacks 'model.layers.1.self_attn.k_scale'"),
        ({f"{ATTENTION}.k_scale": torch.zeros(1)}, {}, "must be one positive number"),
        ({f"{ATTENTION}.k_scale": torch.ones(2)}, {}, "must be one positive number"),
        ({f"{ATTENTION}.k_scale": torch.ones(0)}, {}, "must be one positive number"),
        (
            {f"{ATTENTION}.{k}_scale": torch.ones(1) * len(k) for k in ("v", "kv")},
            {},
            "contradicts",
        ),
        ({"model.k_scale": torch.ones(1)}, {}, "the cache scale of no known layer"),
    ],
)
def test_tensors_that_do_not_fit_the_format_are_named(edited, tensors, config, cause):
    with pytest.raises(StartupError, match=cause):
        start(edited(tensors, **config), kv_cache_dtype="fp8_e4m3", **SMALL)


@pytest.mark.parametrize(
    ("shape", "flags", "cause", "advice"),
    [
        ("qwen3-30b-a3b", {"tp_size": 8}, "MLPs of width 768 8 ways", (8, 1, 2)),
        ("deepseek-v2-lite", {"tp_size": 16, "ep_size": 16}, "self_attn.q_proj", (16, 2, 16)),
    ],
)
def test_a_split_that_would_cut_a_block_is_refused_with_one_that_works(shape, flags, cause, advice):
    config_for(model_path(shape), **flags)
    fp8 = {"quantization": "fp8"}
    ranks, groups, experts = advice
    sizes = f"--tp-size {ranks} --attn-dp-size {groups} --ep-size {experts}"
    with pytest.raises(StartupError, match=f"{cause}.* would cut an FP8 block.*use '{sizes}'"):
        config_for(model_path(shape), **flags, **fp8)
    config_for(model_path(shape), tp_size=ranks, attn_dp_size=groups, ep_size=experts, **fp8)


@pytest.mark.parametrize("replicas", [1, 2])
def test_replicating_dense_mlps_is_advised_where_that_is_enough(replicas):
    flags = {"tp_size": 64, "attn_dp_size": 64, "ep_size": 64, "quantization": "fp8"}
    flags |= {"dp_size": replicas, "json_model_override_args": {"intermediate_size": 4096}}
    with pytest.raises(StartupError, match=r"use '--tp-size 64 [^']* --moe-dense-tp-size 1'"):
        config_for(model_path("deepseek-v2-lite"), **flags)
    config_for(model_path("deepseek-v2-lite"), **flags, moe_dense_tp_size=1)


@pytest.mark.parametrize(
    ("entries", "kept"),
    [(["mlp.experts"], True), ([r".*experts\.\d+"], True), (["w2", "mlp.gate"], False)],
)
def test_a_layers_experts_are_listed_together(tiny, entries, kept):
    spec = as_stored(read_model_spec(tiny("mixtral").path), CONFIG | {"ignored_layers": entries})
    assert {len(layer.mixer.formats + layer.mlp.formats) for layer in spec.layers} == {
        4 if kept else 7
    }


def test_a_family_with_fused_matrices_is_told_to_convert(tiny):
    with pytest.raises(ValueError, match="--quantization fp8"):
        as_stored(read_model_spec(tiny("granite_moe").path), CONFIG)


@pytest.mark.parametrize("flags", [{"quantization": "fp8"}, {"kv_cache_dtype": "fp8_e4m3"}])
def test_a_gpu_without_fp8_units_is_refused_by_name(monkeypatch, flags):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    substitute_gpu(monkeypatch, A100)
    select_device(config_for(model_path("qwen3-0.6b"), device="cuda"), 0)
    with pytest.raises(StartupError, match="FP8 units, which GPU 0, NVIDIA A100, lacks"):
        select_device(config_for(model_path("qwen3-0.6b"), device="cuda", **flags), 0)


def assert_counted(config):
    for rank in range(config.topology.tp_size):
        weights, model = (
            Weights(torch.float32, torch.device("cpu"), REFERENCE_KERNELS),
            config.target,
        )
        placement = model.placement(config.topology, rank)
        decoder_class(model.spec)(model.spec, config.limits, placement, weights)
        assert model.spec.weight_bytes(placement, 4) == weights.nbytes


# These families reorder the rows of their heads, which must therefore be whole blocks.
QWEN_HEADS = {"head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 64}
WHOLE_BLOCK_HEADS = dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_next"), QWEN_HEADS)
WHOLE_BLOCK_HEADS["gemma4_moe"] = {"global_head_dim": 128}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_converts_to_the_bytes_that_were_planned(tiny, tmp_path, family):
    heads = WHOLE_BLOCK_HEADS.get(family)
    path = (save_tiny_model(family, tmp_path, **heads) if heads else tiny(family)).path
    assert_counted(config_for(path, quantization="fp8"))
    start(path, quantization="fp8", kv_cache_dtype="fp8_e4m3", **SMALL)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_uneven_shards_are_counted(tiny_fp8, family):
    listed = {"quantization_config": CONFIG | {"ignored_layers": ["o_proj"]}}
    flags = {"tp_size": 4, "attn_dp_size": 2, "ep_size": 2, "json_model_override_args": listed}
    assert_counted(config_for(tiny_fp8(family).path, **flags))
