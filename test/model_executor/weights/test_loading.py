"""Reading config.json and checkpoints."""

import itertools
import json
import re
import shutil

import pytest
import torch
from gpus import A100, substitute_gpu
from in_process import config_for
from safetensors.torch import load_file, save_file
from tiny_models import FAMILIES

from distributed.errors import StartupError
from distributed.topology import Topology
from model_executor.kernels.reference.suite import REFERENCE_KERNELS
from model_executor.layers.stream_decoder import decoder_class
from model_executor.models.registry import read_model_spec
from model_executor.planning.runners import ModelConfig
from model_executor.planning.splitting import check_split
from model_executor.startup.devices import select_device
from model_executor.weights.checkpoint import fetch_weights
from model_executor.weights.loader import Weights
from model_executor.weights.stored_tensors import open_checkpoint
from scheduler.config import SchedulerConfig

NORM = "model.norm.weight"


def build(folder, topology=None, rank=0):
    spec = read_model_spec(folder)
    weights = Weights(torch.float32, torch.device("cpu"), REFERENCE_KERNELS)
    placement = (topology or Topology()).placement(rank)
    decoder_class(spec)(spec, SchedulerConfig(1, 16, 16, 16), placement, weights)
    return spec, weights


def load(folder, *placement):
    """The bytes read."""
    spec, weights = build(folder, *placement)
    with open_checkpoint(folder, spec.naming) as stored:
        return list(weights.load_checkpoint(folder, stored))[-1]


@pytest.fixture
def edited(tiny, tmp_path):
    def edit(family, tensors=None, config=None):
        folder = shutil.copytree(tiny(family).path, tmp_path / family)
        if tensors:
            stored = load_file(folder / "model.safetensors") | tensors
            save_file(
                {k: v.clone() for k, v in stored.items() if v is not None},
                folder / "model.safetensors",
            )
        settings = json.loads((folder / "config.json").read_text()) | (config or {})
        (folder / "config.json").write_text(json.dumps(settings))
        return folder

    return edit


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({NORM: None}, f"lacks '{NORM}'"),
        ({"model.extra": torch.ones(1)}, "nothing reads: 'model.extra'"),
        ({NORM: torch.ones(3)}, r"has shape \(3,\), but config.json implies \(64,\)"),
        ({NORM: torch.ones(64, dtype=torch.int8)}, "stored as I8"),
        (
            {NORM: torch.ones(32, dtype=torch.uint8), NORM + "_scale": torch.ones(1)},
            "U8, but.*no quantization_config",
        ),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_config_is_refused(edited, tensors, cause):
    with pytest.raises(StartupError, match=cause):
        load(edited("llama", tensors))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("deepseek_v3", "model.layers.2.eh_proj.weight"),
    ],
)
def test_tensors_known_to_be_harmless_are_skipped(tiny, edited, family, name):
    assert load(edited(family, {name: torch.ones(4)})) == load(tiny(family).path)


def test_inkling_takes_transformers_other_key_names_and_an_unpadded_head(tiny, edited):
    folder = edited("inkling", {"lm_head.weight": torch.ones(203, 64)})
    config = json.loads((folder / "config.json").read_text())
    config["embedding_multiplier"] = config.pop("logits_mup_width_multiplier")
    config["sliding_window"] = config.pop("sliding_window_size")
    (folder / "config.json").write_text(json.dumps(config))
    assert read_model_spec(folder) == read_model_spec(tiny("inkling").path)
    assert load(folder) == load(tiny("inkling").path)


def test_a_missing_file_is_named(edited):
    folder = edited("qwen3")
    shard = sorted(folder.glob("model-*"))[1]
    shard.unlink()
    with pytest.raises(StartupError, match=f"{shard.name} is missing"):
        load(folder)
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(StartupError, match="has neither"):
        load(folder)
    with pytest.raises(StartupError, match="is not a folder"):
        fetch_weights(str(folder / "elsewhere"))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (
            {"architectures": ["GPT2LMHeadModel"]},
            "unknown architecture.*GPT2LMHeadModel.*LlamaForCausalLM",
        ),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope' is not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq'"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(edited, config, cause):
    with pytest.raises(StartupError, match=cause):
        config_for(edited("llama", config=config))


def test_old_and_new_spellings_of_rope_agree_and_so_does_a_windows_file(tiny, edited):
    rope = dict(tiny("qwen3").model.config.rope_parameters)
    rope["type"] = rope.pop("rope_type")
    old = {"rope_parameters": None, "rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    folder = edited("qwen3", config=old)
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig")
    assert read_model_spec(folder) == read_model_spec(tiny("qwen3").path)


@pytest.mark.parametrize("ep_size", [1, 2])
def test_each_rank_reads_only_its_own_slice(tiny, ep_size):
    folder = tiny("mixtral").path
    shares = [load(folder, Topology(2, 1, ep_size), rank) for rank in range(2)]
    assert shares == pytest.approx([load(folder) / 2] * 2, rel=0.01)


@pytest.mark.parametrize("family", ["llama", "mixtral", "deepseek_v2"])
def test_every_topology_is_accepted_or_refused_with_sizes_that_work(tiny, family):
    models, refusals = [ModelConfig(read_model_spec(tiny(family).path))], []
    for sizes in itertools.product([1, 3, 4, 8, 12], [1, 2, 3], [1, 3, 8]):
        try:
            check_split(models, Topology(*sizes))
        except StartupError as error:
            refusals.append(str(error))
    assert "8 ranks cannot form 3 equal attention groups" in "".join(refusals)
    for refusal in refusals:
        advised = re.findall(r"--tp-size (\d+) --attn-dp-size (\d+) --ep-size (\d+)", refusal)
        assert len(advised) == 2
        for sizes in advised:
            check_split(models, Topology(*map(int, sizes)))


def test_each_rank_selects_its_own_gpu(tiny, monkeypatch):
    def gpus(**flags):
        config = config_for(tiny("llama").path, device="cuda", tp_size=4, **flags)
        return [select_device(config, rank).index for rank in range(4)]

    substitute_gpu(monkeypatch, A100)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert gpus() == [0, 1, 2, 3]
    assert gpus(gpu_ids=[3, 3, 1, 1]) == [3, 3, 1, 1]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(StartupError, match=r"only 2 can be seen.*--tp-size 2 .*--gpu-ids 0,0,1,1"):
        gpus()


@pytest.mark.parametrize("family", FAMILIES)
def test_weight_bytes_counted_from_the_shape_are_those_allocated(tiny, family):
    experts = read_model_spec(tiny(family).path).has_experts
    for topology in (Topology(), Topology(4, 1, 1 + experts), Topology(6, 3, 1, True)):
        for rank in (0, topology.tp_size - 1):
            spec, weights = build(tiny(family).path, topology, rank)
            assert spec.weight_bytes(topology.placement(rank), 4) == weights.nbytes
