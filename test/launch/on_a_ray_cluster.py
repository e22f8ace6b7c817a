"""`test_ray.py` runs this in namespaces of its own. The head has no GPU; workers have 3 and 1."""

import json
import re
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from oracle import assert_matches, generate, greedy, random_prompts, within_seconds
from ray_cluster import START, isolated_home, run
from server_process import Client, all_gone, endless_stream, events

pytestmark = pytest.mark.no_forks

DASHBOARD = "http://127.0.0.1:8265"


def ray_job(action, *arguments, **options):
    return run(
        "python", "-m", "launch.ray_job", action, "--address", DASHBOARD, *arguments, **options
    )


def listed(kind, state):
    found = run(
        "ray", "list", kind, "--address", DASHBOARD, "--format=json", f"--filter=state={state}"
    )
    return json.loads(found.stdout) if found.stdout.startswith("[") else []


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with isolated_home():
        run(*START, "--head", "--num-cpus=0", "--num-gpus=0")
        for gpus in (3, 1):
            ports = f"--min-worker-port=2{gpus}000", f"--max-worker-port=2{gpus}999"
            size = f"--num-cpus={gpus}", f"--num-gpus={gpus}"
            run(
                *START, "--address=127.0.0.1:6379", *size, *ports, "--dashboard-agent-listen-port=0"
            )
        yield


def submit(model, *flags):
    result = ray_job("submit", "--", "--model-path", model, "--skip-tokenizer-init", *flags)
    job, url = re.fullmatch(r"job: (\S+)\nurl: (\S+)\n", result.stdout).groups()
    ranks = [psutil.Process(rank["pid"]) for rank in Client(url).call("/server_info")["ranks"]]
    locations = re.findall(r"Rank \d is on node (\d) .* with GPU (\d)", result.stderr)
    return job, Client(url), ranks, locations


def test_jobs_coexist_and_each_leaves_nothing_behind(tiny):
    dense, experts, prompts = tiny("llama"), tiny("mixtral"), random_prompts(5, 30, 17, 9)
    first, first_server, first_ranks, locations = submit(dense.path, "--tp", 2)
    assert sorted(locations) == [("0", "0"), ("0", "1")], "a group stays on one node"
    second, second_server, second_ranks, locations = submit(
        experts.path, "--tp", 2, "--attn-dp-size", 2
    )
    assert {(node, gpu) for node, gpu in locations} in (
        {("0", "2"), ("1", "0")},
        {("0", "0"), ("1", "2")},
    )
    assert_matches(dense.model, prompts, generate(first_server, prompts, 8))
    assert_matches(experts.model, prompts, generate(second_server, prompts, 8))
    assert ray_job("status", second).stdout == f"status: RUNNING\nurl: {second_server.url}\n"

    body = {"input_ids": [[1]] * 30, "sampling_params": greedy(250), "stream": True}
    draining = events(first_server.open("/generate", body))
    with ThreadPoolExecutor(1) as pool:
        last = pool.submit(deque, draining, 1)
        assert ray_job("stop", first, RAY_ADDRESS="127.0.0.1:1").stdout == "status: STOPPED\n"
    assert last.result()[0]["meta_info"]["completion_tokens"] == 250
    within_seconds(60, lambda: all_gone(first_ranks))
    assert len(listed("placement-groups", "CREATED")) == 1
    living = [actor for actor in listed("actors", "ALIVE") if actor["class_name"] == "LockstepRank"]
    assert {actor["pid"] for actor in living} == {rank.pid for rank in second_ranks}
    assert_matches(experts.model, prompts, generate(second_server, prompts, 8))

    flags = ["--model-path", dense.path, "--skip-tokenizer-init", "--dp", 3, "--dist-timeout", 12]
    refused = ray_job("submit", "--", *flags, check=False)
    assert refused.returncode == 1
    assert re.search("they want 3 CPUs and 3 GPUs.* 2 of 4 GPUs free", refused.stderr)

    stream = endless_stream(second_server)
    second_ranks[1].kill()
    assert "rank 1 was lost" in list(stream)[-1]["error"]["message"]
    assert "error: rank 1 was lost" in ray_job("logs", "--follow", second).stdout
    within_seconds(60, lambda: all_gone(second_ranks))
    assert listed("placement-groups", "CREATED") == []


def test_a_wrong_token_is_refused_in_one_line():
    refused = ray_job("status", "any", check=False, RAY_AUTH_TOKEN="0" * 64)
    assert refused.returncode == 1
    assert re.fullmatch(r"error: .*[Aa]uthentication.*\n", refused.stderr)


def test_a_sweep_runs_as_a_job_with_its_ranks_on_ray(tiny, tmp_path):
    load = ["--concurrency", 2, "--prompt-tokens", 8, "--output-tokens", 4, "--processes", 1]
    files = ["--output", tmp_path / "sweep.json", "--plot", tmp_path / "sweep.png"]
    server = ["--model-path", tiny("llama").path, "--skip-tokenizer-init", "--use-ray", "--tp", 2]
    result = ray_job("submit", "--module", "benchmark.sweep", "--", *load, *files, "--", *server)
    assert "all_reduce" in result.stdout
    assert "Rank 1 is on node 0" in (tmp_path / "sweep.1.log").read_text()
    assert listed("placement-groups", "CREATED") == []
