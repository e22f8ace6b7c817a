"""In deterministic mode a request's very logprobs are the same, however it comes to be run."""

import pytest
from oracle import TIGHT, assert_matches, generate, growing_crowd, has_windows, random_prompts

from runtime import Engine

GPU = {"device": "cuda", "dtype": "bfloat16"}
CPU = {"device": "cpu", "graph_backend": "static"}
FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("deepseek_v3", CPU | {"tp_size": 4, "attn_dp_size": 2, "dtype": "bfloat16"}),
        ("qwen2", CPU),
        ("mistral", CPU | {"dtype": "bfloat16"}),
        *((family, CPU) for family in ("qwen3_next", "gemma4_moe", "minimax_m2", "glm5")),
        *(
            pytest.param(family, GPU, marks=pytest.mark.gpu)
            for family in ("wide_dense", "wide_moe", "wide_mla", "inkling", "mistral", "qwen2")
        ),
        pytest.param("glm5", GPU, marks=pytest.mark.gpu),
        ("deepseek_v4", CPU),
        pytest.param("deepseek_v4", GPU, marks=pytest.mark.gpu),
        pytest.param("qwen3_5_moe", GPU, marks=pytest.mark.gpu),
        pytest.param("wide_dense", GPU | FP8, marks=pytest.mark.gpu),
        pytest.param("wide_mla", GPU | FP8, marks=pytest.mark.gpu),
    ],
)
def test_a_seeded_request_is_the_same_alone_batched_warm_and_preempted(tiny, family, flags):
    prompt, others = random_prompts(37)[0], random_prompts(30, 9, 41, 22, seed=1)
    params = {"temperature": 1.0, "max_new_tokens": 24, "ignore_eos": True, "sampling_seed": 7}
    with Engine(tiny(family).path, enable_deterministic_inference=True, **TIGHT | flags) as engine:

        def run_all(prompts, group=0, **more):
            fields = {"return_logprob": True, "routed_dp_rank": group}
            results = engine.generate(input_ids=prompts, sampling_params=params | more, **fields)
            return [result["meta_info"] for result in results]

        def run(prompts, group=0, **more):
            return run_all(prompts, group, **more)[-1]

        alone, warm = run([prompt]), run([prompt])
        engine.flush_cache()
        crowded = run([others[0], others[2], prompt], flags.get("attn_dp_size", 1) - 1)
        assert warm["cached_tokens"]
        if has_windows(tiny(family).model):
            crowd = growing_crowd() + others
            short, preempted = max(
                zip(crowd, run_all(crowd), strict=True), key=lambda one: one[1]["num_retractions"]
            )
            assert preempted["num_retractions"]
            engine.flush_cache()
            assert preempted["output_token_logprobs"] == run([short])["output_token_logprobs"]
        else:
            assert crowded["num_retractions"]
        for again in (warm, crowded, run([*others, prompt])):
            assert again["output_token_logprobs"] == alone["output_token_logprobs"]
        other_seed = run([prompt], sampling_seed=8)["output_token_logprobs"]
        assert [entry[1] for entry in other_seed] != [e[1] for e in alone["output_token_logprobs"]]
        if "dtype" not in flags:
            assert_matches(tiny(family).model, others, generate(engine, others, 4))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["deepseek_v3", "inkling"])
def test_deterministic_results_are_still_those_of_transformers(tiny, family, device):
    prompts, flags = random_prompts(45, 9), TIGHT | {"device": device, "dtype": "float32"}
    with Engine(tiny(family).path, enable_deterministic_inference=True, **flags) as engine:
        assert_matches(tiny(family).model, prompts, generate(engine, prompts, 8))
