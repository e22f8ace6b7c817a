"""Requests that are longer than the KV pool, and so must reuse the pages behind their windows."""

import pytest
from oracle import (
    TIGHT,
    assert_matches,
    assert_within_half_precision,
    generate,
    is_clean,
    random_prompts,
)
from tiny_models import save_tiny_model

from runtime import Engine, RequestError

GPU = pytest.mark.gpu
CPU = {"device": "cpu", "graph_backend": "static"}
CUDA = {"device": "cuda", "dtype": "float32"}
POOL = 64
SMALL = TIGHT | {"max_total_tokens": POOL, "cuda_graph_bs": [2], "cuda_graph_bs_prefill": [14]}


@pytest.mark.parametrize(
    ("family", "draft", "flags"),
    [
        ("mistral", None, {"device": "cpu"}),
        ("gemma4_moe", "mistral", CPU | {"tp_size": 2}),
        ("inkling", "mistral", CPU | {"tp_size": 2, "attn_dp_size": 2}),
        pytest.param("gemma4_edge", None, CUDA, marks=GPU),
        pytest.param("gemma4_moe", "mistral", CUDA, marks=GPU),
        pytest.param("inkling", "mistral", CUDA, marks=GPU),
    ],
)
def test_a_conversation_that_is_longer_than_the_pool_matches_transformers(
    tiny, family, draft, flags
):
    if draft:
        flags = flags | {"speculative_algorithm": "STANDALONE", "speculative_num_steps": 2}
        flags["speculative_draft_model_path"] = tiny(draft).path
    prompt, more = random_prompts(POOL + 2, 3)
    with Engine(tiny(family).path, **SMALL, **flags) as engine:

        def check(prompt):
            (result,) = generate(engine, [prompt], 8, routed_dp_rank=0)
            assert_matches(tiny(family).model, [prompt], [result])
            return result["output_ids"], result["meta_info"]["cached_tokens"]

        answer, _ = check(prompt)
        assert check(prompt + answer + more)[1] >= POOL
        assert check(prompt[:30] + more)[1] == 0  # The pages of its window have been reused.
        assert is_clean(engine.server_info())


def test_a_request_that_the_pool_cannot_hold_is_refused(tiny):
    with Engine(tiny("gemma4_moe").path, device="cpu", **SMALL) as engine:
        longest = engine.server_info()["max_request_tokens"]
        assert POOL < longest < TIGHT["context_length"]
        assert len(generate(engine, random_prompts(longest - 2), 2)[0]["output_ids"]) == 2
        with pytest.raises(RequestError, match=f"the whole KV pool is {longest} tokens"):
            generate(engine, random_prompts(longest), 1)


@GPU
@pytest.mark.parametrize("backend", ["flashinfer", "triton"])
def test_in_bfloat16_every_prefill_path_reads_only_its_window(tmp_path, backend):
    """Chunks of 512 tokens run eagerly, the rest of a prompt with breaks or in one graph."""
    windows = {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}
    sizes = {"num_hidden_layers": 4, "head_dim": 64, "max_position_embeddings": 2048}
    saved = save_tiny_model("wide_dense", tmp_path, **windows, **sizes)
    flags = TIGHT | {"page_size": 16, "context_length": 2048, "max_total_tokens": 1024}
    flags |= {"chunked_prefill_size": 512, "cuda_graph_bs_prefill": [64, 320]}
    prompts = random_prompts(1324, 1054, 200, 700)
    with Engine(saved.path, dtype="bfloat16", attention_backend=backend, **flags) as engine:
        results = generate(engine, prompts[:1], 24)
        prompts.append(prompts[0] + results[0]["output_ids"])
        hit = generate(engine, prompts[-1:], 24)
        results += generate(engine, prompts[1:-1], 24) + hit
        assert is_clean(engine.server_info())
    assert hit[0]["meta_info"]["cached_tokens"] == 1344
    assert_within_half_precision(saved.model, "bfloat16", prompts, results)
