import json
import statistics
import subprocess
import sys

from benchmark import suite
from model_executor.models.registry import read_model_spec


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
