import json
import subprocess
import sys

import pytest
import torch
from in_process import config_for
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from benchmark.suite import DATA, model_path
from model_executor.planning.step_time import Rates, time_by_part
from model_executor.planning.step_work import StepWork
from runtime.plan.__main__ import main

DEEPSEEK_ON_32 = ["--model-path", model_path("deepseek-v3"), "--tp", "32", "--ep", "32"]
DEEPSEEK_ON_32 += ["--attn-dp-size", "32"]


@pytest.fixture
def plan(monkeypatch, capsys):
    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["", *map(str, flags)])
        main()
        return capsys.readouterr().out

    return run


def parts_of(path, batch, context, **flags):
    config = config_for(path, **flags).resolve_auto(has_gpu=True)
    return time_by_part(StepWork(config, 0, batch, context).of_step(), Rates())


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_the_arithmetic_is_what_torch_counts_in_transformers(tiny, family):
    path, ids = tiny(family).path, torch.arange(60).view(3, 20)
    model = AutoModelForCausalLM.from_pretrained(
        path, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        cache = model(ids[:, :-1]).past_key_values
        with FlopCounterMode(display=False) as counter:
            model(ids[:, -1:], past_key_values=cache)
    estimated = sum(part.flops for part in parts_of(path, 3, 20).values())
    # The count includes the product that makes the rotary angles.
    assert estimated == pytest.approx(counter.get_total_flops(), rel=0.001)


def test_a_window_bounds_the_keys_that_are_read(tiny):
    attention = parts_of(tiny("mistral").path, 3, 100)["attention"]
    layers, window, kv_values = 2, 12, 2 * 2 * 16
    assert attention.bytes == layers * 3 * window * kv_values * 2


def test_a_layer_that_borrows_a_cache_reads_it_too(tiny):
    attention = parts_of(tiny("gemma4_edge").path, 1, 100)["attention"]
    kv_heads, sliding, full = 2, 8 * 2 * 16, 100 * 2 * 32
    assert attention.bytes == 2 * kv_heads * (sliding + full) * 2  # Two layers of each kind.


def test_one_row_reads_only_its_own_experts():
    experts = parts_of(model_path("qwen3-30b-a3b"), 1, 1)["experts"]
    assert experts.bytes == 48 * 8 * 3 * 2048 * 768 * 2


@pytest.mark.parametrize(
    "model", ["qwen3-0.6b", "llama-3.1-8b", "qwen3-30b-a3b", "deepseek-v2-lite"]
)
def test_it_is_near_the_steps_that_an_h100_recorded(model):
    recorded = json.loads((DATA.parent / "results/h100.json").read_bytes())["models"][model]
    ms = {name: cell["ms"] for name, cell in recorded["workloads"].items()}
    for batch in (8, 64):
        step_ms = (ms[f"decode-{batch}"] - batch * 512 / 2048 * ms["ttft-2048"]) / 255
        estimated = sum(part.us for part in parts_of(model_path(model), batch, 640).values())
        assert estimated / 1e3 == pytest.approx(step_ms, rel=0.1)


def test_json_has_the_estimate_only_on_request(plan):
    plain = json.loads(plan(*DEEPSEEK_ON_32, "--json"))
    asked = json.loads(plan(*DEEPSEEK_ON_32, "--json", "--batch", 128))
    estimate = asked.pop("decode_step_estimate")
    assert asked == plain
    attention = estimate["parts"]["attention"]
    assert attention["bytes"] == 61 * 128 * 4096 * 576 * 2
    assert attention["flops"] == 61 * 128 * 4096 * 128 * (576 + 512) * 2
    assert attention["us"] == pytest.approx(attention["flops"] / 690e6)


def test_collectives_take_the_rates_of_the_links_that_they_cross(plan):
    rates = ["--link-gb-per-s", 400, "--link-latency-us", 0, "--network-gb-per-s", 50]
    for gpus, gb_per_s, latency_us in ((32, 400, 0), (8, 50, 100)):
        report = json.loads(plan(*DEEPSEEK_ON_32, *rates, "--gpus-per-node", gpus, "--json"))
        links = report["decode_step_estimate"]["parts"]["collectives"]
        assert links["calls"] == 2 * 61
        assert links["us"] == pytest.approx(122 * latency_us + links["bytes"] / gb_per_s / 1e3)


def test_the_table_says_that_it_is_an_estimate_and_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "runtime.plan", *DEEPSEEK_ON_32]
    result = subprocess.run([*command, "--batch", "256"], capture_output=True, text=True)
    assert "This is an estimate" in result.stdout and "pool is too small" in result.stdout
    assert not [line for line in result.stderr.splitlines() if line.endswith(" torch")]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--batch", 257], "256 running requests"),
        (["--context", 163_841], "exceeds the context length"),
        (["--gpu-tflops", 0], "--gpu-tflops"),
        (["--link-latency-us", "nan"], "--link-latency-us"),
    ],
)
def test_bad_flags_are_refused(plan, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        plan(*DEEPSEEK_ON_32, *flags)
