"""Prefixes that were pushed off the device come back from the host, with every kind of state."""

import json
import subprocess
import sys

import pytest
from chain_drafts import MtpDraft
from oracle import TIGHT, assert_matches, generate, is_clean, random_prompts

from runtime import Engine, StartupError

GPU = pytest.mark.gpu
CPU = {"device": "cpu"}
CUDA = {"device": "cuda", "dtype": "float32"}
GROUPS = {"tp_size": 2, "attn_dp_size": 2}
POOL = 64
TIERED = TIGHT | {"max_total_tokens": POOL, "enable_hierarchical_cache": True, "hicache_ratio": 8}
TIERED |= {"cuda_graph_bs": [2], "cuda_graph_bs_prefill": [14]}


def push_out(engine):
    generate(engine, random_prompts(*[POOL - 4] * 3, seed=1), 2, routed_dp_rank=0)


def details(result):
    meta = result["meta_info"]
    assert sum(meta["cached_tokens_details"].values()) == meta["cached_tokens"]
    return meta["cached_tokens_details"]


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", CPU | {"graph_backend": "static"}),
        ("qwen3_moe", CPU | GROUPS),
        ("deepseek_v32", CPU | {"speculative_algorithm": "NEXTN"}),
        ("deepseek_v3", CPU | GROUPS | {"hicache_write_policy": "write_back"}),
        ("qwen3_5", CPU | {"hicache_ratio": 32, "max_running_requests": 8}),
        ("qwen3_next", CPU | GROUPS),
        ("inkling", CPU | {"tp_size": 2}),
        ("deepseek_v4", CPU),
        pytest.param("llama", CUDA, marks=GPU),
        pytest.param("deepseek_v32", CUDA | {"hicache_write_policy": "write_back"}, marks=GPU),
        pytest.param("qwen3_next", CUDA | GROUPS | {"gpu_ids": [0, 0]}, marks=GPU),
        pytest.param("qwen3_5", CUDA | {"hicache_ratio": 32, "max_running_requests": 8}, marks=GPU),
        pytest.param("gemma4_moe", CUDA, marks=GPU),
    ],
)
def test_a_prefix_from_the_host_matches_transformers(tiny, tmp_path, family, flags):
    model, path = tiny(family).model, {"model_path": tiny(family).path}
    if "speculative_algorithm" in flags:
        path = MtpDraft(model).save(tmp_path)
    prompt, more = random_prompts(42, 5)
    # Penalties read the token ids that are cached beside the KV.
    penalised = {"max_new_tokens": 8, "temperature": 0, "repetition_penalty": 50}
    with Engine(**TIERED | flags | path) as engine:

        def with_penalty():
            return engine.generate(input_ids=prompt, sampling_params=penalised, routed_dp_rank=0)

        cold = with_penalty()
        push_out(engine)
        if family == "qwen3_5":  # These take all 64 of the device's snapshots.
            generate(engine, random_prompts(*[10] * 66, seed=2), 1)
        (hit,) = generate(engine, [prompt + more], 8, routed_dp_rank=0)
        again = with_penalty()
        assert is_clean(engine.server_info())
    # Qwen's snapshot precedes the tokens that its template would write differently.
    cached = 36 if family in ("qwen3_5", "qwen3_next") else 40
    assert details(hit) == {"device": 0, "host": cached}
    assert_matches(model, [prompt + more], [hit])
    assert again["meta_info"]["cached_tokens"] == 40
    assert again["output_ids"] == cold["output_ids"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
def test_fp8_pages_return_unchanged_unless_salted_or_flushed(tiny, device):
    (prompt,) = random_prompts(42)
    flags = TIERED | {"kv_cache_dtype": "fp8_e4m3", "device": device}
    with Engine(tiny("wide_dense").path, **flags) as engine:

        def run(**fields):
            (result,) = generate(engine, [prompt], 4, **fields)
            return details(result), result["meta_info"]["output_top_logprobs"]

        run()
        on_device = run()
        push_out(engine)
        assert run(cache_salt="another tenant")[0] == {"device": 0, "host": 0}
        assert on_device[0] == {"device": 40, "host": 0}
        assert run() == ({"device": 0, "host": 40}, on_device[1])
        (state,) = engine.server_info()["internal_states"]
        assert state["host_total_tokens"] == 8 * POOL > state["host_used_tokens"] > 3 * POOL
        assert state["host_loaded_tokens_total"] == 40
        engine.flush_cache()
        assert run()[0] == {"device": 0, "host": 0}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"hicache_size": 1e6}, "the host tier needs .* its memory limit of"),
        ({"hicache_ratio": 0.001}, "would hold no page"),
        ({"disable_radix_cache": True}, "contradicts --disable-radix-cache"),
        ({"hicache_storage_backend": "file"}, "--hicache-storage-backend is not supported"),
    ],
)
def test_a_host_tier_that_cannot_work_is_refused_at_start(tiny, flags, cause):
    with pytest.raises(StartupError, match=cause):
        Engine(tiny("llama").path, **TIERED | CPU | flags)


def test_the_planner_shows_the_host_tier():
    flags = "--model benchmark/data/models/llama-3.1-8b --tp 2 --enable-hierarchical-cache "
    flags += "--hicache-size 10 --hicache-io-backend kernel --json"
    command = [sys.executable, "-m", "runtime.plan", *flags.split()]
    tier = json.loads(subprocess.check_output(command))["host_tier"]
    assert tier["rank_bytes"] == pytest.approx(10e9, rel=1e-3) == tier["node_bytes"] / 2
    assert tier["tokens"] == pytest.approx(10e9 / 65_536, rel=1e-3)


@GPU
@pytest.mark.parametrize("policy", ["write_through", "write_back"])
def test_a_crowd_that_is_preempted_while_copies_run_matches_transformers(tiny, policy):
    prompts = random_prompts(*[21, 37, 9] * 4)
    flags = TIERED | CUDA | {"hicache_ratio": 16, "hicache_write_policy": policy}
    with Engine(tiny("llama").path, **flags) as engine:
        results = generate(engine, prompts, 20) + generate(engine, prompts, 20)
    assert any(result["meta_info"]["num_retractions"] for result in results)
    assert any(details(result)["host"] for result in results)
    assert_matches(tiny("llama").model, prompts * 2, results)
