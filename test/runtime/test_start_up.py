"""Starting, and failing to start."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from oracle import greedy
from server_process import Server

pytestmark = pytest.mark.no_forks

HUGE_VOCABULARY = '{"vocab_size": 2000000000}'
QUIET = ["--skip-tokenizer-init", "--device", "cpu", "--log-level", "error"]


def failure_line(model, *flags):
    with Server(model, *flags) as server:
        assert server.process.wait(120) == 1
        (line,) = server.log.splitlines()
        return line


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--no-such-flag"], "unrecognized arguments: --no-such-flag"),
        (["--tp-size", "0"], "expected a positive integer, got '0'"),
        (["--cuda-graph-bs", "1", "-2"], "--cuda-graph-bs"),
        (["--context-length", "257"], "exceeds the model's 256"),
        (["--tp", "3", "--nnodes", "2"], "3 ranks cannot be spread evenly"),
        (["--tp", "2", "--nnodes", "2", "--dist-init-addr", "127.0.0.1:1"], "LOCKSTEP_SECRET"),
        (["--tp", "4", "--attn-dp-size", "3"], "use '--tp-size 4 --attn-dp-size 4 --ep-size 1' or"),
        (["--tp", "3"], "2 KV heads cannot be split"),
        (["--tp", "2", "--ep-size", "2"], "needs a model with experts"),
        (["--tp", "2", "--gpu-ids", "0"], "--gpu-ids"),
        (["--max-running-requests", "2000000000"], "the page tables are too large"),
        (
            ["--load-format", "dummy", "--json-model-override-args", HUGE_VOCABULARY],
            "out of memory",
        ),
        (["--host", "a..b"], "cannot listen on a..b"),
        (["--graph-backend", "cuda"], "needs a CUDA device"),
    ],
)
def test_a_bad_flag_ends_start_up_with_one_line(tiny, flags, cause):
    assert cause in failure_line(tiny("llama").path, *QUIET, *flags)


def test_a_busy_port_ends_start_up_with_one_line(tiny):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert f"cannot listen on 127.0.0.1:{port}" in failure_line(
            tiny("llama").path, "--port", port
        )


def test_a_damaged_checkpoint_ends_every_rank_with_one_line(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama").path, tmp_path / "model")
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert f"{weights} is missing or damaged" in failure_line(folder, *QUIET, "--tp", 2)


def test_a_rank_with_no_room_for_a_pool_ends_every_rank_with_one_line(tiny):
    flags = ["--tp", 2, "--mem-fraction-static", 1e-9]
    assert "no memory is left for a KV pool" in failure_line(tiny("llama").path, *QUIET, *flags)


def test_a_missing_tokenizer_names_the_flags_that_help(tiny):
    assert "--skip-tokenizer-init" in failure_line(tiny("llama").path, "--log-level", "error")


def test_help_imports_neither_torch_nor_the_http_stack():
    command = [sys.executable, "-X", "importtime", "-m", "runtime.launch_server", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--model-path" in result.stdout and "argparse" in imported
    assert not imported & {"torch", "transformers", "aiohttp", "numpy"}


def test_a_wheel_serves_from_outside_the_checkout(tiny, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.copytree(Path(__file__).parents[2], source, ignore=ignored)
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--target",
        site,
        source,
    ]
    subprocess.run(install, check=True)
    assert not (site / "test").exists()
    config = json.loads((site / "benchmark/data/models/qwen3-0.6b/config.json").read_text())
    assert config["model_type"] == "qwen3"
    # `python -m` looks in the working directory first, so this runs the installed copy.
    with Server(tiny("llama").path, "--skip-tokenizer-init", cwd=site) as server:
        assert (
            len(server.ready().generate(input_ids=[1], sampling_params=greedy(3))["output_ids"])
            == 3
        )
        assert server.ranks[0].environ()["PYTHONPATH"].startswith(str(site))
