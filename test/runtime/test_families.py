"""Every model family against transformers, in float32, through real rank processes."""

import pytest
from oracle import TIGHT, check_serving_paths

from runtime import Engine

DENSE = ["llama", "mistral", "qwen2", "qwen3", "qwen3_5", "gemma4_edge"]
SPARSE = ["qwen3_moe", "mixtral", "granite_moe", "deepseek_v2", "deepseek_v3", "inkling"]
SPARSE += ["glm4_moe", "glm4_moe_lite", "minimax_m2", "qwen3_5_moe", "qwen3_next", "gemma4_moe"]
SPARSE += ["deepseek_v32", "glm5", "gpt_oss", "deepseek_v4"]


@pytest.mark.parametrize("graphs", ["off", "static"])
@pytest.mark.parametrize("family", DENSE + SPARSE)
def test_one_rank_matches_transformers(tiny, family, graphs):
    with Engine(tiny(family).path, device="cpu", graph_backend=graphs, **TIGHT) as engine:
        check_serving_paths(engine, tiny(family).model)


@pytest.mark.gpu
@pytest.mark.parametrize("family", DENSE + SPARSE)
def test_cuda_graphs_match_transformers(tiny, family):
    with Engine(tiny(family).path, device="cuda", dtype="float32", **TIGHT) as engine:
        assert engine.server_info()["graph_backend"] == "cuda"
        check_serving_paths(engine, tiny(family).model)


@pytest.mark.parametrize(
    ("family", "tp", "dp", "graphs", "more"),
    [
        ("llama", 2, 1, "static", {}),
        ("qwen3", 2, 2, "off", {}),
        ("qwen2", 4, 2, "static", {}),
        ("mistral", 4, 4, "static", {}),
        ("llama", 4, 2, "off", {"moe_dense_tp_size": 1}),
        ("qwen3", 4, 1, "static", {"moe_dense_tp_size": 1}),
        ("qwen3_moe", 2, 1, "off", {"ep_size": 2}),
        ("mixtral", 2, 2, "static", {}),
        ("granite_moe", 4, 2, "off", {"ep_size": 2}),
        ("qwen3_moe", 4, 2, "static", {"moe_dense_tp_size": 1}),
        ("mixtral", 4, 4, "static", {"ep_size": 4}),
        ("deepseek_v3", 2, 1, "static", {}),
        ("deepseek_v2", 2, 2, "off", {"ep_size": 2}),
        ("deepseek_v3", 4, 2, "static", {"ep_size": 4, "moe_dense_tp_size": 1}),
        ("deepseek_v2", 4, 4, "off", {}),
        ("inkling", 2, 1, "off", {"ep_size": 2}),
        ("inkling", 4, 2, "static", {"ep_size": 4}),
        ("glm4_moe", 4, 2, "static", {"ep_size": 2}),
        ("glm4_moe_lite", 4, 2, "off", {}),
        ("minimax_m2", 4, 2, "static", {"ep_size": 4}),
        ("minimax_m2", 4, 1, "off", {}),  # Two ranks hold each KV head.
        ("qwen3_5", 4, 2, "off", {"moe_dense_tp_size": 1}),
        ("qwen3_5_moe", 4, 2, "static", {"ep_size": 2}),
        ("qwen3_next", 4, 1, "static", {}),
        ("gemma4_moe", 4, 2, "static", {"ep_size": 2}),
        ("gemma4_edge", 4, 2, "off", {}),
        ("deepseek_v4", 4, 2, "static", {"ep_size": 2}),
        ("glm5", 4, 2, "static", {"ep_size": 4}),
        ("deepseek_v3", 6, 3, "off", {"ep_size": 2}),
    ],
)
def test_many_ranks_match_transformers(tiny, family, tp, dp, graphs, more):
    flags = {"tp_size": tp, "dp_size": dp, "enable_dp_attention": True, **TIGHT, **more}
    flags["cuda_graph_bs"] = [1, 2, 3, 5]
    with Engine(tiny(family).path, device="cpu", graph_backend=graphs, **flags) as engine:
        check_serving_paths(engine, tiny(family).model)
