import json
import math
import statistics
import subprocess
import sys

from tiny_nemotron import save_tiny_nemotron

from benchmark import reads, speculation, suite
from model_executor.models.registry import read_model_spec
from runtime import Engine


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


def test_every_shipped_shape_can_be_read_and_has_a_baseline_for_every_workload():
    assert suite.baselines().keys() == suite.vllm_kv_tokens().keys()
    for name, cells in suite.baselines().items():
        assert cells.keys() == suite.workloads().keys()
        assert read_model_spec(suite.DATA / "models" / name).max_context >= 4096


def test_the_read_and_step_measurements_run(tmp_path):
    model = save_tiny_nemotron(tmp_path, 203, 100, 8)
    with Engine(model.path, device="cpu", skip_tokenizer_init=True) as engine:
        figures = reads.measure(engine, prompt_tokens=20, clients=2)
        assert math.isfinite(speculation.step_ms(engine, batch=2, context=20))
    assert figures["decisions_per_read"] == 2 and all(value > 0 for value in figures.values())
