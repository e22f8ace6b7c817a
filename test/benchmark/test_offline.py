import json
import math
import statistics
import subprocess
import sys

import pytest
import torch
from tiny_nemotron import save_tiny_nemotron

from benchmark import offline, reads, speculation, suite
from benchmark.host_tier import first_token_ms
from model_executor.kernels.reference.suite import REFERENCE_KERNELS
from model_executor.models.registry import read_model_spec
from model_executor.weights.formats.fp8 import Fp8Weight
from model_executor.weights.formats.fp8_spec import BlockFp8
from model_executor.weights.loader import DUMMY_MATRIX_STD
from runtime import Engine
from scheduler.config import SchedulerConfig
from scheduler.requests import RequestSpec
from scheduler.scheduler import Scheduler
from scheduler.step_plan import StepResult


def test_it_measures_and_reports_a_model(tiny, tmp_path):
    model, report = str(tiny("qwen3_moe").path), tmp_path / "report.json"
    flags = ["--flag", "context-length=256", "--flag", "device=cpu", "--output", report]
    command = [
        sys.executable,
        "-m",
        "benchmark.offline",
        "--models",
        model,
        "--workloads",
        "ttft-128",
    ]
    printed = subprocess.run([*command, *flags], capture_output=True, text=True, check=True).stdout
    cell = json.loads(report.read_text())["models"][model]["workloads"]["ttft-128"]
    assert len(cell["runs_ms"]) == 15 and cell["ms"] == statistics.median(cell["runs_ms"])
    assert f"{cell['ms']:,.1f}" in printed


@pytest.mark.parametrize("each", suite.SUITES.values(), ids=suite.SUITES)
def test_every_shipped_shape_can_be_read_and_has_a_baseline_for_every_workload(each):
    assert suite.SMALL.baselines.keys() == suite.vllm_kv_tokens().keys()
    for name, cells in each.baselines.items():
        # SGLang ran out of KV memory in this cell.
        unmeasured = {"total-128x2k"} if name == "deepseek-v3.2-rank" else set()
        assert suite.suite_of(name) is each and cells.keys() == each.workloads.keys() - unmeasured
        assert all(cell["target_ms"] < cell[each.baseline_key] for cell in cells.values())
        spec = read_model_spec(suite.DATA / "models" / name)
        assert spec.max_context >= each.flags["context_length"]


def test_a_rank_shape_runs_its_own_workloads_and_flags_against_sglang(
    tiny, tmp_path, monkeypatch, capsys
):
    report, path = tmp_path / "report.json", str(tiny("qwen3_moe").path)
    monkeypatch.setattr(offline, "model_path", lambda _: path)
    arguments = ["--models", "qwen3-235b-rank", "--workloads", "decode-1", "--output", str(report)]
    longer = 'json-model-override-args={"max_position_embeddings": 32768}'
    monkeypatch.setattr(sys, "argv", ["", *arguments, "--flag", "device=cpu", "--flag", longer])
    offline.main()
    result = json.loads(report.read_text())["models"]["qwen3-235b-rank"]
    cell = result["workloads"]["decode-1"]
    assert (cell["sglang_ms"], cell["target_ms"], len(cell["runs_ms"])) == (806, 650, 1)
    assert result["kv_tokens"] == 300_000 and result["flags"]["max_running_requests"] == 128
    assert "0.5.17" in capsys.readouterr().out


@pytest.mark.parametrize(("flags", "each"), [([], suite.SMALL), (["--suite", "rank"], suite.RANK)])
def test_a_suite_brings_its_own_shapes_and_workloads(monkeypatch, tmp_path, flags, each):
    report = tmp_path / "report.json"
    monkeypatch.setattr(offline, "measure_model", lambda model, suite, names, flags, seed: names)
    monkeypatch.setattr(offline, "print_model", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["", *flags, "--output", str(report)])
    offline.main()
    written = json.loads(report.read_text())
    assert written["flags"] == each.flags
    assert written["models"] == {model: list(each.workloads) for model in each.baselines}


def test_a_workload_of_another_suite_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--suite", "rank", "--workloads", "ttft-128"])
    with pytest.raises(SystemExit):
        offline.main()
    assert "rank suite, which has no ttft-128" in capsys.readouterr().err


def step_shapes(workload):
    """The kinds of full prefill step that a workload has, and its largest decode batch."""
    scheduler = Scheduler(SchedulerConfig(128, 8192, 16, 32_768, radix_cache=False), 18_750)
    for index, (prompt, output) in enumerate(workload.requests):
        scheduler.add(RequestSpec(index, [0] * prompt, output))
    kinds, batch = set(), 0
    while plan := scheduler.schedule():
        decodes = len(plan.decode_indices)
        if decodes + sum(len(chunk.token_ids) for chunk in plan.chunks) == 8192:
            kinds.add((decodes > 0, any(chunk.start for chunk in plan.chunks)))
        if not plan.chunks:
            batch = max(batch, decodes)
        scheduler.complete(StepResult([0] * (decodes + len(plan.chunks)), {}))
    return kinds, batch


@pytest.mark.parametrize("name", [name for name in suite.RANK.workloads if "x" in name])
def test_a_short_warm_up_meets_the_step_shapes_of_its_workload(name):
    workload = suite.RANK.workloads[name]
    warm_up = workload.warm_up()
    assert sum(prompt for prompt, _ in warm_up.requests) < 27_000
    assert step_shapes(warm_up) == step_shapes(workload)


def test_dummy_fp8_weights_are_the_size_that_the_baseline_ran_with():
    """SGLang's were N(0, 100), with scales of 2e-4."""
    cpu = torch.device("cpu")
    weight = Fp8Weight.allocate(BlockFp8(True), (512, 512), torch.bfloat16, cpu, REFERENCE_KERNELS)
    weight.randomize(DUMMY_MATRIX_STD, torch.Generator().manual_seed(0))
    values, scale = weight.operand.values.float().std(), weight.operand.scales.mean()
    assert values == pytest.approx(100, rel=0.15)
    assert values * scale == pytest.approx(100 * 2e-4, rel=0.02)


def test_the_read_and_step_measurements_run(tmp_path):
    model = save_tiny_nemotron(tmp_path, 203, 100, 8)
    with Engine(model.path, device="cpu", skip_tokenizer_init=True) as engine:
        figures = reads.measure(engine, prompt_tokens=20, clients=2)
        assert math.isfinite(speculation.step_ms(engine, batch=2, context=20))
    assert figures["decisions_per_read"] == 2 and all(value > 0 for value in figures.values())


def test_the_host_tier_benchmark_finds_its_prefix_in_each_tier(tiny):
    flags = {"device": "cpu", "skip_tokenizer_init": True, "log_level": "warning"}
    times = first_token_ms(tiny("long").path, 640, flags)  # It raises if a prefix is elsewhere.
    assert list(times) == ["computed", "host", "device"]
