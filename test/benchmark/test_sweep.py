import json
import subprocess
import sys

import psutil
import pytest
from oracle import within_seconds

from benchmark.in_process import engine_keywords
from benchmark.sweep import parse_options


def command(model, folder, *flags):
    load = ["--prompt-tokens", 10, "--output-tokens", 4, "--warm-up", 1, "--processes", 1]
    server = ["--model-path", model.path, "--device", "cpu", "--skip-tokenizer-init"]
    graphs = ["--graph-backend", "static", "--cuda-graph-bs", 4, "--cuda-graph-bs-prefill", 16]
    words = [*load, "--output", folder / "sweep.json", *flags, "--", *server, *graphs]
    return [sys.executable, "-m", "benchmark.sweep", *map(str, words)]


def saved(folder):
    return json.loads((folder / "sweep.json").read_text())["configurations"]


def test_three_topologies_are_measured_and_one_that_cannot_start_is_reported(tiny, tmp_path):
    servers = ["--tp-size 1", "--tp-size 3 --attn-dp-size 2", "--tp 2", "--tp 2 --attn-dp-size 2"]
    flags = [word for server in servers for word in ("--server", server)]
    flags += ["--concurrency", 1, 4, "--requests", 4]
    run = subprocess.run(command(tiny("mixtral"), tmp_path, *flags), capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (1, "error: 1 of 4 configurations failed\n"), run.stdout
    single, impossible, split, grouped = saved(tmp_path)
    assert "--tp-size" in impossible["error"] and impossible["error"] in run.stdout
    assert not single["collectives"] and split["collectives"] and grouped["collectives"]
    for configuration, groups in ((single, 1), (split, 1), (grouped, 2)):
        assert [point["load"]["concurrency"] for point in configuration["points"]] == [1, 4]
        for point in configuration["points"]:
            assert point["summary"]["output_tokens"] == 16 and len(point["groups"]) == groups
            for total, expected in (("requests", 4), ("prompt_tokens", 40), ("output_tokens", 16)):
                assert sum(group[total] for group in point["groups"]) == expected
    # Alone, a request fills 1 of a decode graph's 4 rows, and 10 of a prefill graph's 16.
    assert single["points"][0]["padding_waste"] == {"decode": 3 / 4, "prefill": 6 / 16}
    assert "decode 75%" in run.stdout
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_sigterm_leaves_no_server_and_keeps_the_results_so_far(tiny, tmp_path):
    flags = ["--rate", 1000, 0.001, "--requests", 3, "--plot", tmp_path / "plot.svg"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(command(tiny("llama"), tmp_path, *flags), **pipes) as run:
        assert any("rate 1000/s" in line for line in run.stdout)
        children = run.children(recursive=True)
        run.terminate()
        printed, errors = run.communicate(timeout=120)
    assert len(children) >= 2 and "Traceback" not in errors and "rate 1000/s" in printed
    within_seconds(10, lambda: not any(child.is_running() for child in children))
    assert [point["summary"]["completed"] for point in saved(tmp_path)[0]["points"]] == [3]
    assert "<svg" in (tmp_path / "plot.svg").read_text()


def test_http_is_compared_with_the_engine_in_process(tiny, tmp_path):
    subprocess.run(command(tiny("llama"), tmp_path, "--concurrency", 2, "--in-process"), check=True)
    [point] = saved(tmp_path)[0]["points"]
    over_http = point["summary"]["output_tokens_per_s"]
    assert point["share_of_in_process"] == over_http / point["in_process_tokens_per_s"] > 0


def test_server_flags_reach_the_engine_as_keywords():
    flags = "--model m --tp=1 --tp 2 --cuda-graph-bs 1 2 --chunked-prefill-size -1 --use-ray"
    assert engine_keywords(flags.split()) == {
        "model_path": "m",
        "tp": "2",
        "cuda_graph_bs": ["1", "2"],
        "chunked_prefill_size": "-1",
        "use_ray": True,
    }


def test_a_configuration_may_be_one_flag_or_none():
    options = parse_options(["--server", "--use-ray", "--server", "", "--rate", "1", "--", "--x"])
    assert (options.server, options.common) == ([["--use-ray"], []], ["--x"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rate nan", "expected a positive number"),
        ("--rate 1 --plot a.gif", "must end in .png or .svg"),
        ("--rate 1 --in-process", "cannot be used with --rate"),
        ("--rate 1 --server '", "No closing quotation"),
    ],
)
def test_bad_flags_are_refused_by_name(flags, message, capsys):
    with pytest.raises(SystemExit):
        parse_options(flags.split())
    assert message in capsys.readouterr().err
