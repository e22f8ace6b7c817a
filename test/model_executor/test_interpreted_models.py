"""Whole models on the Triton kernels, in Triton's interpreter.

The kernels' own tests cannot show that a layer hands them tensors with the strides they expect.
"""

import pytest
import torch
from gpus import substitute_gpu
from in_process import prefill, run_step, start
from oracle import random_prompts

from model_executor.kernels.gpu import H100
from scheduler.requests import LogprobQuery
from scheduler.step_plan import StepPlan


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU's own tests cover this")
@pytest.mark.parametrize(
    "family",
    [
        *("qwen3_5_moe", "minimax_m2", "gemma4_moe", "gemma4_edge", "gpt_oss"),
        *("deepseek_v32", "deepseek_v4"),
    ],
)
def test_a_prefill_and_a_decode_match_transformers(tiny, monkeypatch, family):
    kernels = pytest.importorskip("model_executor.kernels.triton.suite").TRITON_KERNELS
    monkeypatch.setattr("model_executor.startup.devices.REFERENCE_KERNELS", kernels)
    # The interpreter is slow even for the programs that have no work.
    substitute_gpu(monkeypatch, H100._replace(name="small", multiprocessors=2))
    limits = {"context_length": 32, "max_total_tokens": 32, "max_running_requests": 1}
    executor, _ = start(tiny(family).path, device="cpu", **limits)
    (tokens,) = random_prompts(10 if family.startswith("deepseek") else 4)  # Past its top-k.
    for plan in (prefill([tokens[:]], [[1]]), StepPlan(decode_indices=[1])):
        plan.logprobs = {0: LogprobQuery(0, tuple(range(50)))}
        result = run_step(executor, plan)
        with torch.no_grad():
            expected = tiny(family).model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)
        actual = torch.tensor(result.logprobs[0].requested)
        torch.testing.assert_close(actual, expected[:50], atol=1e-3, rtol=0)
        tokens.append(result.token_ids[0])
