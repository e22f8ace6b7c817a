"""DeepSeek-V4 as it is released: its keys and tensor names, FP8 and FP4, and its ratios.

`test_families` checks the form that transformers saves, with smaller groups.
"""

import json
import re
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import transformers
from fp8_models import quantize, save_checkpoint
from oracle import (
    assert_matches,
    generate,
    greedy,
    half_precision_errors,
    is_clean,
    random_prompts,
    reference_logprobs,
)
from quantized_models import flat_mxfp4
from safetensors.torch import load_file
from tiny_models import VOCAB, TinyModel, vary_constants

from runtime import Engine

FLASH = Path(__file__).parents[1] / "support/model_configs/deepseek-ai--DeepSeek-V4-Flash.json"
SMALLER = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "compress_ratios": [0, 128, 4, 0],
    "num_hash_layers": 1,
    "num_attention_heads": 2,
    "head_dim": 128,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "index_n_heads": 16,
    "index_head_dim": 64,
    "index_topk": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "swiglu_limit": 1.0,
    "initializer_range": 0.08,
}
LIMITS = {
    "dtype": "float32",
    "context_length": 512,
    "max_total_tokens": 7 * 128,
    "max_running_requests": 2,
    "chunked_prefill_size": 101,
    "cuda_graph_bs": [2],
    "cuda_graph_bs_prefill": [64],
    "skip_tokenizer_init": True,
    "log_level": "warning",
}


def released_name(saved):
    name = saved.removeprefix("model.").replace(".attn.norm.", ".attn.kv_norm.")
    return name.replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Its model is what transformers reads from the same names, with the weights dequantised."""
    folder, config = tmp_path_factory.mktemp("v4"), json.loads(FLASH.read_text()) | SMALLER
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    torch.manual_seed(0)
    model = transformers.DeepseekV4ForCausalLM(transformers.DeepseekV4Config(**deepcopy(plain)))
    vary_constants(model)
    model.model.layers[0].mlp.gate.tid2eid[::5] = 3  # Nothing forbids listing an expert twice.
    model.save_pretrained(folder / "saved")

    stored, restored, unrounded = {"mtp.0.attn.wq_a.scale": torch.ones(1, 1)}, {}, {}
    for saved, tensor in load_file(folder / "saved/model.safetensors").items():
        name = released_name(saved)
        stored[name] = restored[name] = tensor
        scale = name.removesuffix("weight") + "scale"
        if ".experts." in name:
            drawn, restored[name] = flat_mxfp4(tensor.shape, SMALLER["initializer_range"])
            stored[name], stored[scale] = drawn.values()
        elif re.search(r"(attn\.wkv|\.w[qo]_[ab]|\.w\d)\.weight", name):
            # A scale is rounded to a power of two, and must not leave values beyond FP8's range.
            unrounded[name] = tensor.clamp_(-448 * 2**-11, 448 * 2**-11)
            stored[name], stored[scale], restored[name] = quantize(tensor, torch.float8_e8m0fnu)
    assert {"embed.weight", "head.weight", "hc_head_fn", "layers.1.ffn.gate.bias"} < stored.keys()
    save_checkpoint(folder / "release", stored, config)
    save_checkpoint(folder / "restored", restored, plain)
    save_checkpoint(folder / "unrounded", restored | unrounded, plain)
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "restored", dtype=torch.float32, output_loading_info=True
    )
    assert not info["missing_keys"]
    return TinyModel(folder / "release", model.eval())


@pytest.mark.parametrize("groups", [1, 2], ids=["one rank", "DP attention"])
def test_it_matches_transformers_cold_from_the_cache_and_after_preemption(release, groups):
    prompts, flags = random_prompts(380, 377), LIMITS | {"max_running_requests": 2 * groups}
    flags |= {"tp_size": groups, "attn_dp_size": groups, "ep_size": groups}
    with Engine(release.path, device="cpu", graph_backend="static", **flags) as engine:
        results = generate(engine, prompts, 12, routed_dp_rank=groups - 1)
        assert any(result["meta_info"]["num_retractions"] for result in results)
        assert_matches(release.model, prompts, results)

        turns = [prompts[1] + prompts[0][:30], prompts[0][:3]]
        hits = generate(engine, turns, 4)
        assert hits[0]["meta_info"]["cached_tokens"] >= 256
        assert_matches(release.model, turns, hits)
        assert is_clean(engine.server_info())


def test_split_heads_verify_proposals_across_the_end_of_a_group(release, tiny):
    draft = tiny("llama").path
    flags = LIMITS | {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": draft}
    flags |= {"context_length": 256, "tp_size": 2}
    # At this temperature the shared noise decides, so an unrelated draft is often accepted.
    prompts, params = random_prompts(118, 120), greedy(24) | {"temperature": 4, "sampling_seed": 0}
    with Engine(release.path, device="cpu", **flags) as engine:
        results = engine.generate(input_ids=prompts, sampling_params=params, return_logprob=True)
    for prompt, result in zip(prompts, results, strict=True):
        output, meta = result["output_ids"], result["meta_info"]
        assert 1.3 < meta["spec_accept_length"] < 4
        expected = reference_logprobs(release.model, prompt, output)[range(len(output)), output]
        actual = torch.tensor([entry[0] for entry in meta["output_token_logprobs"]])
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    [{}, {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2, "gpu_ids": [0, 0]}],
    ids=["one rank", "DP attention"],
)
def test_fp8_activations_cost_about_what_its_fp8_weights_do(release, flags):
    prompts, flags = random_prompts(340, 20), LIMITS | {"dtype": "bfloat16"} | flags
    with Engine(release.path, device="cuda", **flags) as engine:
        results = generate(engine, prompts, 24)
        assert all(plan["replays"] for plan in engine.server_info()["capture_plans"])
    unrounded = transformers.AutoModelForCausalLM.from_pretrained(
        release.path.with_name("unrounded"), dtype=torch.float32
    )
    ours, theirs = half_precision_errors(release.model, unrounded, prompts, results)
    print(f"median {ours.median():.4f}, and {theirs.median():.4f} from rounding the weights")
    assert ours.median() <= 2 * theirs.median()
