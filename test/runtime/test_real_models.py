"""Real checkpoints against transformers, in float32 on the CPU."""

import pytest
import torch
from oracle import TIGHT, assert_matches, check_serving_paths, generate
from server_process import SMOLLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from runtime import Engine

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXTS = ["The capital of France is", "def fibonacci(n):\n", "Water boils at a temperature of about"]


@pytest.mark.parametrize("graphs", ["off", "static"])
def test_smollm_matches_transformers(smollm, graphs):
    with Engine(SMOLLM, device="cpu", graph_backend=graphs, **TIGHT) as engine:
        check_serving_paths(engine, smollm)


def test_three_kv_heads_split_unevenly_over_two_ranks(smollm, smollm_tokenizer):
    prompts = smollm_tokenizer(TEXTS).input_ids
    with Engine(SMOLLM, device="cpu", tp_size=2, **TIGHT) as engine:
        results = generate(engine, prompts, 12)
    assert_matches(smollm, prompts, results)
    assert smollm_tokenizer.decode(results[0]["output_ids"]).startswith(" Paris")


def test_granite_matches_transformers_under_dp_attention():
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    prompts = tokenizer(TEXTS).input_ids
    with Engine(GRANITE, device="cpu", tp_size=2, attn_dp_size=2, **TIGHT) as engine:
        results = generate(engine, prompts, 8)
    assert {result["meta_info"]["dp_rank"] for result in results} == {0, 1}
    assert_matches(
        AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32), prompts, results
    )
    assert "Paris" in tokenizer.decode(results[0]["output_ids"])
