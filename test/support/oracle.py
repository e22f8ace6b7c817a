"""Comparing an engine's answers with transformers."""

import copy
import random
import time

import torch
from tiny_models import VOCAB

TOP = 3
PROBED_IDS = [5, 0, 200]
WITH_SLOT_STATE = ("inkling", "qwen3_5", "qwen3_next", "deepseek_v4")
WINDOW_KEYS = ("sliding_window", "sliding_window_size")


def random_prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(VOCAB), k=length) for length in lengths]


def greedy(max_new_tokens):
    return {"max_new_tokens": max_new_tokens, "temperature": 0, "ignore_eos": True}


def generate(engine, prompts, new_tokens, **fields):
    return engine.generate(
        input_ids=prompts,
        sampling_params=greedy(new_tokens),
        return_logprob=True,
        top_logprobs_num=TOP,
        token_ids_logprob=PROBED_IDS,
        **fields,
    )


@torch.no_grad()
def reference_logprobs(model, prompt, output):
    """[len(output), vocabulary]: the distribution that each output token was chosen from."""
    ids = torch.tensor([prompt + output[:-1]], device=model.device)
    return model(ids).logits[0, len(prompt) - 1 :].float().log_softmax(-1).cpu()


def reported(result):
    """Every logprob in a result, with the step and the token id that it is for."""
    meta = result["meta_info"]
    per_step = zip(
        meta["output_token_logprobs"],
        meta["output_top_logprobs"],
        meta["output_token_ids_logprobs"],
        strict=True,
    )
    entries = [
        (step, token_id, logprob)
        for step, (sampled, top, probed) in enumerate(per_step)
        for logprob, token_id, _ in (sampled, *top, *probed)
    ]
    return (torch.tensor(column) for column in zip(*entries, strict=True))


def assert_matches(model, prompts, results):
    """The tokens are transformers' greedy ones, and every logprob is within 1e-3 of its own."""
    for prompt, result in zip(prompts, results, strict=True):
        expected = reference_logprobs(model, prompt, result["output_ids"])
        best, second = expected.topk(2).values.T
        assert result["output_ids"] == expected.argmax(-1).tolist(), (
            f"the tokens differ; transformers' narrowest lead is {(best - second).min():.1e}"
        )
        steps, ids, logprobs = reported(result)
        torch.testing.assert_close(logprobs, expected[steps, ids], atol=1e-3, rtol=0)
        top = [[entry[0] for entry in step] for step in result["meta_info"]["output_top_logprobs"]]
        torch.testing.assert_close(torch.tensor(top), expected.topk(TOP).values, atol=1e-3, rtol=0)


def half_precision_errors(exact_model, half_model, prompts, results):
    """Our distance from transformers in float32, and that of transformers in half precision."""
    ours, theirs = [], []
    for prompt, result in zip(prompts, results, strict=True):
        steps, ids, logprobs = reported(result)
        exact, half = (
            reference_logprobs(model, prompt, result["output_ids"])[steps, ids]
            for model in (exact_model, half_model)
        )
        ours.append(logprobs - exact)
        theirs.append(half - exact)
    return torch.cat(ours).abs(), torch.cat(theirs).abs()


def assert_within_half_precision(model, dtype, prompts, results):
    """Medians, since a near tie in a router moves a few logprobs far, for transformers too."""
    half = copy.deepcopy(model).to("cuda", getattr(torch, dtype))
    ours, theirs = half_precision_errors(model, half, prompts, results)
    print(f"median error {ours.median():.2e}, transformers' {theirs.median():.2e}")
    assert ours.median() <= 2 * theirs.median()
    assert ours.quantile(0.9) <= 2 * theirs.quantile(0.9)


def within_seconds(seconds, condition):
    """Wait for `condition`. The limit only ends a test that would otherwise hang."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def is_clean(info):
    """Nothing runs or waits, and every page is free or evictable."""
    return all(
        state["num_running_reqs"] == state["num_waiting_reqs"] == 0
        and state["free_tokens"] + state["evictable_tokens"] == state["max_total_num_tokens"]
        for state in info["internal_states"]
    )


def has_windows(model):
    return any(getattr(model.config, key, None) for key in WINDOW_KEYS)


def growing_crowd(groups=1):
    """With windows, only requests that are still growing into theirs can run out of pages."""
    return random_prompts(*[7] * 8 * groups, seed=2)


def check_serving_paths(engine, model, new_tokens=20):
    """Alone, chunked, batched, on a cache hit and after preemption, under `TIGHT` limits."""
    prompts = random_prompts(5, 45, 1, 30, 17, 38)
    for alone in (prompts[:1], prompts[1:2]):
        results = generate(engine, alone, new_tokens)
        assert_matches(model, alone, results)

    extended = [prompts[1], prompts[1][:30] + prompts[0]]
    # Left to the router, the second of these would go to an idle group, which lacks the prefix.
    group = {"routed_dp_rank": results[0]["meta_info"]["dp_rank"]}
    hits = generate(engine, extended, 4, **group)
    if model.config.model_type.startswith(WITH_SLOT_STATE):  # A fork needs a snapshot.
        assert hits[1]["meta_info"]["cached_tokens"] == 0
        assert_matches(model, extended, hits)
        extended[1] = prompts[1][:30] + prompts[2]
        hits = generate(engine, extended, 4, **group)
    assert [hit["meta_info"]["cached_tokens"] for hit in hits] == [44, 28]
    assert_matches(model, extended, hits)

    engine.flush_cache()
    groups = engine.server_info()["attn_dp_size"]
    crowd = prompts + random_prompts(*[21] * 5 * (groups - 1), seed=1)
    if has_windows(model):
        crowd = growing_crowd(groups) + prompts[1::2]
    results = generate(engine, crowd, new_tokens)
    assert any(result["meta_info"]["num_retractions"] for result in results)
    assert_matches(model, crowd, results)

    info = engine.server_info()
    assert is_clean(info)
    if info["graph_backend"] == "off":
        assert info["capture_plans"] == []
    else:
        assert all(plan["replays"] for plan in info["capture_plans"])
        assert len(info["capture_plans"][0]["batch_sizes"]) > 1


TIGHT = {
    "chunked_prefill_size": 16,
    "page_size": 4,
    "max_total_tokens": 128,
    "cuda_graph_bs": [1, 2, 4],
    "cuda_graph_bs_prefill": [4, 14],
    "context_length": 128,
    "skip_tokenizer_init": True,
    "log_level": "warning",
}
