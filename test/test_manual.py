"""The commands in the manual and in the deployment examples are ones that Lockstep takes."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import transformers
import yaml

from benchmark.suite import DATA
from runtime.flags.parser import parse_flags
from runtime.plan.__main__ import main as plan

ROOT = Path(__file__).parents[1]
RELEASED, SHAPES = ROOT / "test/support/model_configs", DATA / "models"
GPU_GIB = {"H100": 79.6, "H200": 140.4}
SERVE = r"^python -m runtime\.launch_server (.*)"
# Where a recipe's model has no config under its own name: a config of the same sizes.
SAME_SIZES = {
    "Qwen/Qwen3-Next-80B-A3B-Instruct": RELEASED / "Qwen--Qwen3-Next-80B-A3B.json",
    "deepseek-ai/DeepSeek-V2-Lite-Chat": SHAPES / "deepseek-v2-lite/config.json",
    "deepseek-ai/DeepSeek-V3": SHAPES / "deepseek-v3/config.json",
    "google/gemma-4-26B-A4B-it": RELEASED / "google--gemma-4-26B-A4B.json",
    "meta-llama/Llama-3.1-70B-Instruct": RELEASED / "meta-llama--Meta-Llama-3.1-70B.json",
    "mistralai/Mixtral-8x22B-Instruct-v0.1": RELEASED / "mistralai--Mixtral-8x22B-v0.1.json",
    "nvidia/Nemotron-Labs-Diffusion-8B": SHAPES / "nemotron-diffusion-8b/config.json",
}
DEFAULT_SIZES = {
    "mistralai/Mistral-7B-Instruct-v0.1": ("MistralConfig", "MistralForCausalLM"),
    "thinkingmachines/Inkling": ("InklingTextConfig", "InklingForCausalLM"),
    "zai-org/GLM-4.7-Flash": ("Glm4MoeLiteConfig", "Glm4MoeLiteForCausalLM"),
}


def joined(page):
    return page.read_text().replace("\\\n", " ")


def recipes():
    text = joined(ROOT / "docs/recipes.md")
    found = re.findall(rf"^# (.*), on (H\d+)s.*\n{SERVE}", text, re.MULTILINE)
    assert len(found) == text.count("runtime.launch_server") > 0
    return [pytest.param(gpu, shlex.split(flags), id=name) for name, gpu, flags in found]


def config_of(model):
    if model in DEFAULT_SIZES:
        config, architecture = DEFAULT_SIZES[model]
        return getattr(transformers, config)(architectures=[architecture]).to_json_string()
    return SAME_SIZES.get(model, RELEASED / f"{model.replace('/', '--')}.json").read_text()


@pytest.mark.parametrize(("gpu", "flags"), recipes())
def test_a_recipe_fills_eight_gpus_and_fits_them(gpu, flags, tmp_path, monkeypatch, capsys):
    parsed = parse_flags(flags)
    folder = tmp_path / parsed.model_path  # A folder with the hub's name is used in its place.
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(config_of(parsed.model_path))
    monkeypatch.chdir(tmp_path)
    own = ["--json", "--require-fit", f"--gpu-memory-gib={GPU_GIB[gpu]}"]
    monkeypatch.setattr(sys, "argv", ["plan", *flags, *own])
    plan()
    report = json.loads(capsys.readouterr().out)
    assert len(report["ranks"]) == 8
    assert report["max_total_num_tokens"] >= 100_000


def test_every_server_command_in_the_manual_passes_the_parser():
    pages = {ROOT / "README.md", *ROOT.glob("docs/*.md")} - {ROOT / "docs/recipes.md"}
    commands = [one for page in pages for one in re.findall(SERVE, joined(page), re.MULTILINE)]
    assert len(commands) > 10
    for command in commands:
        if not re.search("--config|--version", command):
            assert parse_flags(shlex.split(command.removesuffix("&"), comments=True)).model_path


def test_the_kubernetes_example_agrees_with_the_image_and_the_flags(tmp_path):
    workload, _ = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    entry_point = json.loads(re.search(r"ENTRYPOINT (.*)", (ROOT / "Dockerfile").read_text())[1])
    (tmp_path / "keys.yaml").write_text("api-key: secret")
    arguments = [one.replace("/etc/lockstep", str(tmp_path)) for one in container["args"]]
    flags = parse_flags(entry_point[entry_point.index("runtime.launch_server") + 1 :] + arguments)

    assert (flags.host, flags.port) == ("0.0.0.0", container["ports"][0]["containerPort"])
    assert flags.tp_size == container["resources"]["limits"]["nvidia.com/gpu"]
    liveness = container["livenessProbe"]
    assert liveness["periodSeconds"] * (liveness["failureThreshold"] - 1) > flags.watchdog_timeout
