"""`test_ray.py` runs this in namespaces of its own. The one node has a real GPU."""

import pytest
from oracle import assert_matches, generate, random_prompts
from ray_cluster import START, isolated_home, run
from server_process import Server

pytestmark = pytest.mark.no_forks


def test_a_rank_serves_from_the_gpu_that_ray_gave_it(tiny):
    model, prompts = tiny("llama"), random_prompts(5, 20)
    flags = ["--use-ray", "--skip-tokenizer-init", "--dtype", "float32", "--max-total-tokens", 256]
    flags += ["--cuda-graph-bs", 2, "--cuda-graph-bs-prefill", 16, "--chunked-prefill-size", 16]
    with isolated_home():
        run(*START, "--head", "--num-cpus=2", "--num-gpus=1", "--include-dashboard=false")
        with Server(model.path, *flags) as server:
            assert_matches(model.model, prompts, generate(server.ready(), prompts, 4))
            assert server.call("/server_info")["graph_backend"] == "cuda"
