import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gpus import A100, B200, L40S, RTX_5090, T4, substitute_gpu
from in_process import config_for

from benchmark.suite import model_path
from model_executor.kernels.gpu import H100
from model_executor.kernels.triton.expert_tilings import tilings_by_rule
from model_executor.startup.devices import select_device
from runtime import StartupError

TENSOR_MEMORY_COLUMNS = 512


@pytest.fixture(scope="module")
def compiled():
    """A row for each launch that `compile_offline.py` compiled."""
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    script = Path(__file__).with_name("compile_offline.py")
    output = subprocess.check_output([sys.executable, script], env=environment, text=True)
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.parametrize("gpu", [A100, L40S, RTX_5090, B200], ids=lambda gpu: gpu.name)
def test_the_heaviest_launches_fit(compiled, gpu):
    rows = [row for row in compiled if row["gpu"] == gpu.name]
    expected = {
        "experts",
        "MLA decode",
        "MLA prefill",
        "attention",
        "deterministic MLP",
        "delta net",
        "compressed attention",
    }
    if gpu.has_fp8_units:
        expected |= {"FP8 experts", "FP8 MLA decode", "FP8 MLP"}
    assert expected <= {row["case"] for row in rows}
    assert [row for row in rows if not 0 < row["shared_bytes"] <= gpu.shared_memory] == []
    assert [row for row in rows if row["tensor_columns"] > TENSOR_MEMORY_COLUMNS] == []


@pytest.mark.parametrize(
    ("load", "item_size", "stages"),
    [(1, 2, (4, 4)), (64, 2, (3, 3)), (99, 2, (4, 3)), (1, 1, (5, 3)), (99, 1, (4, 3))],
)
def test_an_h100_keeps_the_expert_stages_that_were_measured(load, item_size, stages):
    assert tuple(tiling.stages for tiling in tilings_by_rule(H100, load, item_size)) == stages


@pytest.mark.parametrize(
    ("gpu", "model", "flags", "refusal"),
    [
        (T4, "qwen3-0.6b", {}, r"GPU 0, Tesla T4, .* capability 7\.5 and 64 KiB"),
        (L40S, "deepseek-v2-lite", {"dtype": "float32"}, "MLA in float32 .* NVIDIA L40S, has 99"),
    ],
)
def test_a_gpu_that_cannot_serve_is_refused_by_name(monkeypatch, gpu, model, flags, refusal):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    config = config_for(model_path(model), device="cuda", **flags)
    substitute_gpu(monkeypatch, A100)
    assert select_device(config, 0) == torch.device("cuda", 0)
    substitute_gpu(monkeypatch, gpu)
    with pytest.raises(StartupError, match=refusal):
        select_device(config, 0)
