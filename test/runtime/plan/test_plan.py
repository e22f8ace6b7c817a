import json
import re
import subprocess
import sys
from math import ceil, prod

import pytest
import torch
from fp8_models import CONFIG
from oracle import greedy
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

from benchmark.suite import DATA
from runtime import Engine

MODELS = DATA / "models"
# Its published shape, over V2-Lite's config.
DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "vocab_size": 129280,
}


def plan(*flags, options=()):
    command = [sys.executable, *options, "-m", "runtime.plan", *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_dp_local_draft_keeps_every_bucket_beside_an_aligned_target():
    flags = ["--model-path", MODELS / "qwen3-30b-a3b", "--tp", 32, "--attn-dp-size", 2]
    flags += ["--speculative-algorithm", "STANDALONE", "--speculative-num-steps", 2]
    flags += [
        "--speculative-draft-model-path",
        MODELS / "qwen3-0.6b",
        "--cuda-graph-bs",
        8,
        1,
        2,
        3,
        4,
        4,
    ]
    plans = {
        entry["runner"]: entry
        for entry in json.loads(plan(*flags, "--json").stdout)["capture_plans"]
    }
    assert (plans["draft"]["capture_bs"], plans["draft"]["mlp_tp_gather"]) == (
        [1, 2, 3, 4, 8],
        False,
    )
    assert (plans["verify"]["capture_bs"], plans["verify"]["workspace_rows"]) == ([16], 16 * 3 * 2)

    table = plan(*flags, options=["-X", "importtime"])
    assert "1 2 3 4 8" in table.stdout and "1 to 16" in table.stdout
    assert not [line for line in table.stderr.splitlines() if line.endswith(" torch")]


def test_it_plans_deepseek_v3_on_32_gpus(tmp_path):
    config = json.loads((MODELS / "deepseek-v2-lite/config.json").read_text()) | DEEPSEEK_V3
    (tmp_path / "config.json").write_text(json.dumps(config))
    whole = json.loads(plan("--model-path", tmp_path, "--json").stdout)
    assert whole["ranks"][0]["weight_bytes"] / 2 == pytest.approx(671e9, rel=0.001)
    assert (
        whole["max_total_num_tokens"] == 0
        and "does not fit" in plan("--model-path", tmp_path).stdout
    )

    split = json.loads(
        plan("--model-path", tmp_path, "--tp", 32, "--attn-dp-size", 8, "--ep", 32, "--json").stdout
    )
    assert [rank["moe_ep_rank"] for rank in split["ranks"]] == list(range(32))
    assert split["total_kv_tokens"] == 8 * split["max_total_num_tokens"] > 0


@pytest.mark.parametrize(("groups", "expert_shards"), [(1, 1), (16, 16), (2, 4)])
def test_deepseek_v3s_fp8_weights_agree_with_transformers_shapes(tmp_path, groups, expert_shards):
    config = json.loads((MODELS / "deepseek-v2-lite/config.json").read_text()) | DEEPSEEK_V3
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": CONFIG}))
    with torch.device("meta"):
        model = DeepseekV3ForCausalLM(DeepseekV3Config(**config | {"model_type": "deepseek_v3"}))
    expected = 0
    for name, tensor in model.state_dict().items():
        size = tensor.numel() * (4 if "correction_bias" in name else 2)
        if "_proj" in name:
            *experts, rows, columns = tensor.shape
            size = tensor.numel() + 4 * prod(experts) * ceil(rows / 128) * ceil(columns / 128)
        if re.search("norm|_a_proj|mlp.gate[.]", name) or (groups > 1 and "shared_" in name):
            expected += size
        else:  # Split over all ranks, or within a group.
            expected += size / (16 if ".mlp." in name else 16 / groups)
    flags = ["--tp", 16, "--attn-dp-size", groups, "--ep", expert_shards, "--json"]
    report = json.loads(
        plan("--model-path", tmp_path, "--kv-cache-dtype", "fp8_e4m3", *flags).stdout
    )
    assert [rank["weight_bytes"] for rank in report["ranks"]] == [expected] * 16
    assert report["ranks"][0]["kv_bytes_per_token"] == 61 * 576


def test_groups_that_gather_are_fitted_to_the_busiest(tiny, tmp_path):
    flags = {"device": "cpu", "graph_backend": "static", "skip_tokenizer_init": True, "tp_size": 2}
    flags |= {"attn_dp_size": 2, "cuda_graph_bs": [16], "disable_prefill_cuda_graph": True}
    with Engine(tiny("llama").path, **flags) as engine:
        params = [greedy(200)] * 7 + [greedy(20)]
        engine.generate(input_ids=[[1]] * 8, sampling_params=params, routed_dp_rank=[0] * 7 + [1])
        info = engine.server_info()
    (saved := tmp_path / "info.json").write_text(json.dumps(info))
    assert info["capture_plans"][0]["batch_sizes"]["1"] >= 18
    assert plan("--from-traffic", saved).stdout == "--cuda-graph-bs 7\n"


def test_a_static_fraction_that_the_server_would_refuse_does_not_fit():
    assert (
        "does not fit"
        in plan("--model-path", MODELS / "qwen3-0.6b", "--mem-fraction-static", 1).stdout
    )


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_model_that_does_not_fit_fails_only_if_a_fit_is_required(form):
    large = ["--model-path", MODELS / "qwen3-30b-a3b", *form]
    told = plan(*large, "--gpu-memory-gib", 24)
    failed = plan(*large, "--gpu-memory-gib", 24, "--require-fit")
    assert (told.returncode, failed.returncode, failed.stdout) == (0, 1, told.stdout)
    assert failed.stderr == "error: the model does not fit GPUs of 24 GiB\n"
    assert plan(*large, "--require-fit").returncode == 0


def test_buckets_are_fitted_to_what_a_server_counted(tiny, tmp_path):
    flags = {"device": "cpu", "graph_backend": "static", "skip_tokenizer_init": True}
    with Engine(
        tiny("llama").path, cuda_graph_bs=[8], cuda_graph_bs_prefill=[64], **flags
    ) as engine:
        for size, tokens in ((3, 20), (5, 2), (7, 9)):
            engine.generate(input_ids=[[1, 2]] * size, sampling_params=greedy(tokens))
        saved = tmp_path / "info.json"
        saved.write_text(json.dumps(engine.server_info()), encoding="utf-16")
    fitted = plan("--from-traffic", saved, "--max-graphs", 2)
    assert fitted.stdout == "--cuda-graph-bs 3 7 --cuda-graph-bs-prefill 6 14\n"
    assert "--cuda-graph-bs: 106 padded rows become 2" in fitted.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--from-traffic", "info.json", "--max-graph", 1], "--max-graph"),
        ([], "--model-path is required"),
        (["--from-traffic", DATA / "baseline.json"], "is not a saved /server_info"),
        (["--model-path", MODELS / "qwen3-0.6b", "--gpu-memory-gib", "nan"], "--gpu-memory-gib"),
        (
            ["--model-path", MODELS / "qwen3-0.6b", "--cuda-graph-bs-prefill", "0"],
            "--cuda-graph-bs-prefill",
        ),
    ],
)
def test_bad_input_gets_one_line(flags, cause):
    result = plan(*flags)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and cause in line
