"""DeepSeek-V3.2 and GLM-5, beyond what `test_families` checks of every family."""

import pytest
import torch
from chain_drafts import MtpDraft
from in_process import prefill, run_step, start
from oracle import TIGHT, assert_matches, generate, random_prompts

from model_executor.attention import choices
from runtime import Engine
from scheduler.requests import LogprobQuery
from scheduler.step_plan import PrefillChunk, StepPlan

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_step_in_many_parts_equals_transformers(tiny, monkeypatch, device):
    """Its chunks end before the top-k, cross it and start after it, and the scratch is tiny."""
    model, flags = tiny("glm5"), {"max_total_tokens": 1024, "disable_cuda_graph": True}
    executor, _ = start(model.path, device=device, dtype="float32", **flags)
    # After start-up, since a GPU's warm-up would have tens of thousands of such parts.
    monkeypatch.setattr(choices, "PART_TOKENS", 7)
    monkeypatch.setattr(choices, "MOST_SCORES", 300)
    prompts, cached = random_prompts(30, 9, 140, 40, 7, 21), [30, 9, 100, 3, 1, 8]
    plan = prefill(prompts, [list(range(1 + 9 * i, 10 + 9 * i)) for i in range(6)])
    plan.chunks = [PrefillChunk(i + 1, 0, prompts[i][: cached[i]], i < 2) for i in range(6)]
    for prompt, token in zip(prompts, run_step(executor, plan).token_ids, strict=False):
        prompt.append(token)

    chunks = [PrefillChunk(i + 1, cached[i], prompts[i][cached[i] :], True) for i in range(2, 6)]
    queries = dict.fromkeys(range(6), LogprobQuery(5))
    result = run_step(executor, StepPlan(decode_indices=[1, 2], chunks=chunks, logprobs=queries))
    for index, prompt in enumerate(prompts):
        with torch.no_grad():
            expected = model.model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
        actual = result.logprobs[index]
        assert actual.top == pytest.approx(expected[actual.top_ids].tolist(), abs=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_verified_proposals_choose_their_own_keys(tiny, device):
    """The target drafts for itself, so every row of a verification is accepted and is checked."""
    model, prompts = tiny("glm5"), random_prompts(45, 3, 22)
    draft = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": model.path}
    backend = {"graph_backend": "static"} if device == "cpu" else {"dtype": "float32"}
    with Engine(model.path, device=device, **backend, **draft, **TIGHT) as engine:
        results = generate(engine, prompts, 16)
    assert_matches(model.model, prompts, results)
    assert all(result["meta_info"]["spec_verify_ct"] < 8 for result in results)


def test_mtp_speculation_with_split_heads_changes_no_logprob(tiny, tmp_path):
    model, prompts = tiny("deepseek_v32").model, random_prompts(45, 3, 22)
    flags = MtpDraft(model).save(tmp_path) | TIGHT
    with Engine(device="cpu", tp_size=2, **flags) as engine:
        assert_matches(model, prompts, generate(engine, prompts, 10))
