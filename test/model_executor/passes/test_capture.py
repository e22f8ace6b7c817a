"""Capture: fresh metadata, safe dummy batches, and running out of memory."""

import os
from dataclasses import replace

import pytest
import torch
from in_process import prefill, run_step, start
from oracle import assert_matches, generate, random_prompts, reference_logprobs
from server_process import Server

from graph_runner.backends import StaticBackend
from model_executor.kernels.reference.suite import REFERENCE_KERNELS
from model_executor.passes.dummy_steps import dummy_chunks, warm_up_steps
from model_executor.passes.model_runner import ModelRunner
from model_executor.startup import devices, sequence
from runtime import Engine, StartupError
from scheduler.config import SchedulerConfig
from scheduler.step_plan import StepPlan

DEVICES = [("cpu", "static"), pytest.param("cuda", "cuda", marks=pytest.mark.gpu)]


def test_a_graph_records_its_own_planning_and_nothing_from_the_warm_up(tiny, monkeypatch):
    """A plan made in warm-up and used in capture would be frozen into the graph."""
    stage, made_in, used = ["start-up"], [], []
    plan_attention = REFERENCE_KERNELS.plan_paged_attention

    def stamped_plan(*arguments):
        attend, made = plan_attention(*arguments), stage[0]
        made_in.append(made)
        return lambda *tensors: (used.append((stage[0], made)), attend(*tensors))

    class RecordingBackend(StaticBackend):
        def capture(self, step, warm_up):
            stage[0] = "warm-up"
            replay = super().capture(step, warm_up)
            stage[0] = "capture"
            step(self)
            stage[0] = "start-up"
            return replay

        def eager(self, function, *tensors):
            """Breaks are recorded, not run."""

    stamped = replace(REFERENCE_KERNELS, plan_paged_attention=stamped_plan)
    monkeypatch.setattr(devices, "REFERENCE_KERNELS", stamped)
    monkeypatch.setattr(sequence, "StaticBackend", RecordingBackend)
    flags = {"device": "cpu", "graph_backend": "static", "max_total_tokens": 64}
    start(tiny("llama").path, cuda_graph_bs=[2, 4], cuda_graph_bs_prefill=[8, 257], **flags)
    # Two decode buckets, and the short step's two lists of tiles, each in two layers. The graph
    # with breaks holds no attention at all.
    assert made_in.count("capture") == 4
    assert [made for during, made in used if during == "capture"] == ["capture"] * 8


@pytest.mark.parametrize(("device", "graphs"), DEVICES)
@pytest.mark.parametrize("family", ["mistral", "deepseek_v3", "inkling"])
def test_graphs_with_and_without_breaks_take_any_mix_of_chunks(tiny, family, device, graphs):
    flags = {"device": device, "graph_backend": graphs, "dtype": "float32", "log_level": "warning"}
    flags |= {"cuda_graph_bs": [4], "cuda_graph_bs_prefill": [64, 320], "max_total_tokens": 2048}
    with Engine(tiny(family).path, skip_tokenizer_init=True, **flags) as engine:
        # The first has more chunks than there are wide tiles.
        for seed, lengths in enumerate([(2, 1, 3) * 6 + (20,), (130, 1, 170)]):
            prompts = random_prompts(*lengths, seed=seed)
            assert_matches(tiny(family).model, prompts, generate(engine, prompts, 3))
        prefill = engine.server_info()["capture_plans"][-1]
    assert prefill["replays"].keys() == {"64", "320"} and not prefill["eager_steps"]


@pytest.mark.parametrize(("device", "graphs"), DEVICES)
def test_poisoned_buffers_leave_live_kv_and_convolution_state_untouched(tiny, device, graphs):
    limits = {"page_size": 8, "max_total_tokens": 32, "max_running_requests": 4}
    buckets = {"cuda_graph_bs": [4], "cuda_graph_bs_prefill": [16]}
    executor, pages = start(
        tiny("inkling").path,
        device=device,
        graph_backend=graphs,
        dtype="float32",
        **limits,
        **buckets,
    )
    model = executor.models[0]
    captured = [(part.buffers.inputs, part.buffers.workspace) for part in executor.passes.values()]
    tables = executor.config.limits.kv_tables
    pools = [tensor.zero_() for cache in model.caches for tensor in cache[:2]]
    pools = [pool[1:].unflatten(0, (pages, tables)) for pool in pools]  # Without the padding page.
    prompts = random_prompts(5, 3, 4, 2)
    admit = prefill(prompts, [[1], [2], [3], [pages]])
    first = run_step(executor, StepPlan(admit.admissions[:3], chunks=admit.chunks[:3])).token_ids

    def step_with_poison(plan, rows):
        """Only `rows` may change, and each owns the page of its own number."""
        for part, (inputs, workspace) in zip(executor.passes.values(), captured, strict=True):
            # A real graph would go on reading the old tensors if these were ever replaced.
            assert part.buffers.inputs is inputs and part.buffers.workspace is workspace
            inputs.fill_(1)
            workspace.fill_(torch.nan)
        tensors = [*pools, *(pool[1:] for pool in model.decoder.slot_states.pools.values())]
        before = [tensor.clone() for tensor in tensors]
        token_ids = run_step(executor, plan).token_ids
        for old, new in zip(before, tensors, strict=True):
            assert ((old != new).flatten(1).any(1).nonzero()[:, 0] + 1).tolist() == rows
        return token_ids

    second, late = step_with_poison(
        StepPlan(admit.admissions[3:], [], [2], admit.chunks[3:]), [2, 4]
    )
    third, later = step_with_poison(StepPlan(decode_indices=[2, 4]), [2, 4])
    (untouched,) = step_with_poison(StepPlan(decode_indices=[1]), [1])
    outputs = {0: [first[0], untouched], 1: [first[1], second, third], 3: [late, later]}
    for index, output in outputs.items():
        assert (
            reference_logprobs(tiny("inkling").model, prompts[index], output).argmax(-1).tolist()
            == output
        )
    assert {name: c.replays for name, c in executor.counters().items()} == {
        "prefill": {16: 2},
        "decode": {4: 2},
    }


@pytest.mark.parametrize("context", [1, 7, 64, 1024])
def test_no_dummy_sequence_exceeds_the_context(context):
    limits = SchedulerConfig(8, 2000, 16, context, draft_steps=2)
    batches = [plan.chunks for plan in warm_up_steps(limits, prefix=500)] + [
        dummy_chunks(limits, 1032)
    ]
    assert all(0 <= chunk.start < chunk.end <= context for chunks in batches for chunk in chunks)
    assert sum(len(chunk.token_ids) for chunk in batches[-1]) == 1032


@pytest.mark.parametrize(("device", "graphs"), DEVICES)
@pytest.mark.parametrize(("context", "buckets"), [(1024, [1032]), (4096, [4097, 4128])])
def test_a_capture_size_may_exceed_the_context(tiny, device, graphs, context, buckets):
    flags = {
        "device": device,
        "dtype": "float32",
        "graph_backend": graphs,
        "skip_tokenizer_init": True,
    }
    flags |= {"context_length": context, "cuda_graph_bs_prefill": buckets, "cuda_graph_bs": [2]}
    with Engine(tiny("long").path, max_total_tokens=3 * context, **flags) as engine:
        for seed, bucket in enumerate(buckets):
            prompts = random_prompts(context - 2, bucket - context + 2, seed=seed)
            assert_matches(tiny("long").model, prompts, generate(engine, prompts, 2))
        replays = engine.server_info()["capture_plans"][1]["replays"]
    assert replays == {str(bucket): 1 for bucket in buckets}


def test_all_ranks_exit_when_one_runs_out_of_memory_in_capture(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        """
import sys
if sys.orig_argv[-1] == "1" and "launch.rank_process" in sys.orig_argv:
    import torch
    from graph_runner.backends import StaticBackend

    def capture(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    StaticBackend.capture = capture
"""
    )
    flags = "--tp 2 --device cpu --skip-tokenizer-init --graph-backend static --log-level error"
    with Server(
        tiny("llama").path, *flags.split(), env=os.environ | {"PYTHONPATH": str(tmp_path)}
    ) as server:
        assert server.process.wait(120) == 1
        (line,) = server.log.splitlines()
    assert line.startswith("error: rank 1: out of memory")
    assert "the largest 2048" in line and "--cuda-graph-bs-prefill" in line


@pytest.mark.gpu
def test_a_real_capture_that_runs_out_of_memory_gives_the_figures(tiny, monkeypatch):
    forward = ModelRunner.forward

    def greedy_forward(self, *arguments):
        if torch.cuda.is_current_stream_capturing():
            torch.empty(2**40, device="cuda")
        return forward(self, *arguments)

    monkeypatch.setattr(ModelRunner, "forward", greedy_forward)
    with pytest.raises(StartupError, match=r"Capturing prefill.*GiB of .* GiB free.*-bs-prefill"):
        start(tiny("llama").path, dtype="float32", max_total_tokens=64)
