"""`Engine`'s methods for a trainer, routed experts, and updates of every family and format."""

import base64
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from in_process import config_for, run_step
from oracle import TIGHT, assert_matches, generate, greedy, random_prompts, reference_logprobs
from quantized_models import save_mxfp4_model, save_quantized_model
from safetensors.torch import load_file, save
from tiny_models import FAMILIES

from distributed.network import Network, Rendezvous
from model_executor.startup.devices import open_rank
from model_executor.startup.sequence import start_executor
from model_executor.updates import commands
from model_executor.updates.updater import Updater
from runtime import Engine, RequestError
from scheduler.requests import LogprobQuery, RequestSpec
from scheduler.scheduler import Scheduler

GPU = pytest.mark.gpu
CPU = {"device": "cpu", "graph_backend": "static"}
CUDA = {"device": "cuda", "dtype": "float32"}
PROMPTS = random_prompts(21, 5, 38, 30)


def tensors_of(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


@torch.no_grad()
def reference_experts(model, token_ids):
    """By layer, the sorted [tokens, top_k] that transformers gives to that layer's experts."""
    chosen, hooks = {}, []
    for name, module in model.named_modules():
        if name.endswith(".experts"):

            def keep(_, inputs, name=name):
                for ids in (one for one in inputs if one.dtype == torch.int64):
                    chosen[int(name.split(".")[2])] = np.sort(ids.numpy())

            hooks.append(module.register_forward_pre_hook(keep))
    model(torch.tensor([token_ids]))
    for hook in hooks:
        hook.remove()
    return chosen


def assert_routed_alike(model, token_ids, reported, start=0):
    expected = reference_experts(model, token_ids[:-1])
    shape = len(token_ids) - 1 - start, model.config.num_hidden_layers, -1
    ours = np.sort(np.frombuffer(reported, np.int32).reshape(shape))
    assert expected
    for layer, ids in expected.items():
        assert ours[:, layer].tolist() == ids[start:].tolist()


@pytest.mark.parametrize("family", [name for name in FAMILIES if not name.startswith("wide")])
def test_every_family_sleeps_takes_new_weights_and_reports_its_experts(tiny, family):
    check_update_in_process(tiny(family))


@pytest.mark.parametrize("name", ["int4", "gptq", "awq", "nvfp4", "fp8_tensor", "mxfp4"])
def test_quantised_formats_take_new_weights_a_tensor_at_a_time(tiny, tmp_path, name):
    if name == "mxfp4":
        check_update_in_process(save_mxfp4_model(tiny("gpt_oss").path, tmp_path))
    else:
        check_update_in_process(save_quantized_model("qwen3_moe", name, tmp_path))


def check_update_in_process(checkpoint):
    """The rank starts on random weights, so it matches only if the update reached everything."""
    flags = TIGHT | {"device": "cpu", "enable_memory_saver": True}
    has_experts = config_for(checkpoint.path).target.spec.has_experts
    config = config_for(checkpoint.path, enable_return_routed_experts=has_experts, **flags)
    with torch.inference_mode():
        context = open_rank(config, 0, Rendezvous(Network(), "", 1))
        executor, pages = start_executor(context, [None])
        updater = Updater(context, [executor.models[0].decoder], lambda _: nullcontext())
        updater.run(commands.Release(["weights", "kv_cache"]))
        updater.run(commands.Resume(["weights", "kv_cache"]))
        for name, tensor in tensors_of(checkpoint.path).items():
            updater.run(commands.FromTensors(save({name: tensor})))
        assert updater.problem is None
        scheduler, tokens = Scheduler(executor.config.limits, pages), []
        asked = {"logprobs": LogprobQuery(), "experts_from": 0 if has_experts else None}
        scheduler.add(RequestSpec(0, PROMPTS[0], 3, **asked))
        while plan := scheduler.schedule():
            tokens += scheduler.complete(run_step(executor, plan))
    output = [one.token_id for one in tokens]
    expected = reference_logprobs(checkpoint.model, PROMPTS[0], output).max(-1).values.tolist()
    assert [one.logprobs.sampled for one in tokens] == pytest.approx(expected, abs=1e-3)
    if has_experts:
        reported = b"".join(one.routed_experts for one in tokens)
        assert_routed_alike(checkpoint.model, PROMPTS[0] + output, reported)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3_moe", CPU | {"speculative_algorithm": "STANDALONE"}),
        ("deepseek_v3", CPU | {"tp_size": 4, "attn_dp_size": 2, "ep_size": 4}),
        pytest.param("deepseek_v3", CUDA, marks=GPU),
    ],
    ids=["draft", "dp-attention", "cuda"],
)
def test_routed_experts_cover_cached_preempted_and_aborted_requests(tiny, family, flags):
    model, path = tiny(family).model, tiny(family).path
    if "speculative_algorithm" in flags:
        flags = flags | {"speculative_draft_model_path": path}
    with Engine(path, enable_return_routed_experts=True, **TIGHT, **flags) as engine:

        def check(prompts, results, start=0):
            for prompt, result in zip(prompts, results, strict=True):
                reported = base64.b64decode(result["meta_info"]["routed_experts"])
                assert_routed_alike(model, prompt + result["output_ids"], reported, start)

        asked = {"return_routed_experts": True, "routed_dp_rank": flags.get("attn_dp_size", 1) - 1}
        check(PROMPTS, results := generate(engine, PROMPTS, 36, **asked))
        assert any(result["meta_info"]["num_retractions"] for result in results)
        assert "routed_experts" not in generate(engine, PROMPTS[0], 1)["meta_info"]
        generate(engine, PROMPTS[0], 1, **asked)
        hit = generate(engine, PROMPTS[0], 3, routed_experts_start_len=7, **asked)
        assert hit["meta_info"]["cached_tokens"] == 20
        check(PROMPTS[:1], [hit], start=7)

        stream = generate(engine, PROMPTS[1], 120, stream=True, **asked)
        next(stream)
        engine.pause_generation()
        check(PROMPTS[1:2], [*stream][-1:])
        with pytest.raises(RequestError, match="exceeds the prompt's 5 tokens"):
            generate(engine, PROMPTS[1], 1, routed_experts_start_len=6, **asked)


@pytest.mark.parametrize("device", [CPU, pytest.param(CUDA, marks=GPU)], ids=["cpu", "cuda"])
def test_the_host_tier_keeps_routed_experts_until_an_update(tiny, device):
    checkpoint, prompt = tiny("qwen3_moe"), PROMPTS[2]
    flags = {"enable_hierarchical_cache": True, "hicache_ratio": 8, "enable_memory_saver": True}
    flags |= {"enable_return_routed_experts": True, **TIGHT, **device}
    with Engine(checkpoint.path, **flags) as engine:

        def tokens_from_the_host():
            generate(engine, random_prompts(120, 120, seed=1), 2)
            result = generate(engine, prompt, 2, return_routed_experts=True)
            reported = base64.b64decode(result["meta_info"]["routed_experts"])
            assert_routed_alike(checkpoint.model, prompt + result["output_ids"], reported)
            return result["meta_info"]["cached_tokens_details"]["host"]

        assert [tokens_from_the_host() for _ in range(2)] == [0, 36]
        engine.update_weights_from_disk(checkpoint.path)
        assert tokens_from_the_host() == 0
        engine.release_memory_occupation(["kv_cache"])
        engine.resume_memory_occupation()
        assert [tokens_from_the_host() for _ in range(2)] == [0, 36]


def test_fp8_values_and_their_scales_may_come_in_different_calls(tiny_fp8):
    checkpoint = tiny_fp8("deepseek_v3")
    tensors = tensors_of(checkpoint.path)
    scales = {name: tensors.pop(name) for name in [*tensors] if name.endswith("_scale_inv")}
    flags = TIGHT | {"device": "cpu", "tp_size": 2, "load_format": "dummy"}
    with Engine(checkpoint.path, **flags) as engine:
        engine.update_weights_from_tensor(tensors)
        with pytest.raises(RequestError, match=r"but not yet .*_scale_inv"):
            generate(engine, PROMPTS[:2], 4)
        engine.begin_weight_update()
        engine.update_weights_from_tensor(scales.items())
        engine.end_weight_update()
        engine.update_weight_version("2")
        results = generate(engine, PROMPTS[:2], 4)
        with pytest.raises(RequestError, match="--enable-memory-saver"):
            engine.release_memory_occupation()
    assert_matches(checkpoint.model, PROMPTS[:2], results)
    assert results[0]["meta_info"]["weight_version"] == "2"


@pytest.mark.parametrize(
    "device", [CPU, pytest.param({"device": "cuda"}, marks=GPU)], ids=["cpu", "cuda"]
)
def test_converted_weights_come_back_from_the_host_and_from_a_trainers_model(tiny, device):
    checkpoint = tiny("wide_dense")
    flags = {"quantization": "fp8", "enable_memory_saver": True, "enable_weights_cpu_backup": True}
    with Engine(checkpoint.path, **TIGHT, **flags, **device) as engine:

        def logprobs():
            params = {"sampling_params": greedy(4), "return_logprob": True}
            return engine.generate(input_ids=PROMPTS[0], **params)["meta_info"][
                "output_token_logprobs"
            ]

        loaded, tensors = logprobs(), checkpoint.model.state_dict()
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert logprobs() == loaded
        engine.update_weights_from_tensor({name: one * 1.5 for name, one in tensors.items()})
        assert logprobs() != loaded
        engine.update_weights_from_disk(checkpoint.path)
        assert logprobs() == loaded
