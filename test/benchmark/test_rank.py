import json
import sys
from collections import Counter

import pytest
import torch
from msgspec.structs import astuple
from oracle import greedy
from rank_patch import patched_ranks

from benchmark.rank import __main__ as command
from benchmark.rank.blocks import time_by_block
from benchmark.rank.kernel_times import Kernel, Launch, added_time, charge, launches_in
from benchmark.rank.lone_rank import LoneRank, open_device
from benchmark.rank.report import Report, print_summary
from benchmark.rank.stub import AbsentPeers, StubRankSet
from distributed.collectives import RankSet
from distributed.topology import Topology
from model_executor.layers.experts import Experts
from model_executor.planning.step_work import Collective, StepWork
from runtime import Engine
from runtime.flags.parser import parse_flags

BATCH, CONTEXT = 6, 20
# Logs what a real rank hands to torch in each replay of a decode graph.
TRACE = """
import json
from distributed import collectives
from graph_runner import DecodeCudaGraphRunner

calls = []

def logged(op, function, whole):
    def call(*tensors, group):
        calls.append((op, group.size(), tensors[whole].nbytes))
        return function(*tensors, group=group)
    return call

collectives.dist.all_reduce = logged("all_reduce", collectives.dist.all_reduce, 0)
collectives._all_gather = logged("all_gather", collectives._all_gather, 0)
collectives._reduce_scatter = logged("reduce_scatter", collectives._reduce_scatter, 1)

def replay(self, bucket, original=DecodeCudaGraphRunner.replay):
    calls.clear()
    result = original(self, bucket)
    with open(f"{folder}/{rank}.jsonl", "a") as file:
        print(json.dumps(calls), file=file)
    return result

DecodeCudaGraphRunner.replay = replay
"""


def arguments(path, **keywords):
    keywords = {"model_path": path, "device": "cpu", "batch": BATCH, "context": CONTEXT} | keywords
    return [f"--{name.replace('_', '-')}={value}" for name, value in keywords.items()]


def lone_rank(path, rank=0, **keywords):
    config = command.read_rank_config(parse_flags(arguments(path, **keywords), command._parser()))
    return LoneRank(open_device(config), config, rank, CONTEXT)


def test_the_stubs_counts_equal_a_real_gloo_runs(tiny, tmp_path, monkeypatch):
    path, layout = tiny("deepseek_v3").path, {"tp_size": 4, "attn_dp_size": 2, "ep_size": 4}
    patched_ranks(tmp_path, f"folder = {str(tmp_path)!r}{TRACE}")
    monkeypatch.syspath_prepend(tmp_path)
    flags = {"graph_backend": "static", "cuda_graph_bs": [BATCH], "skip_tokenizer_init": True}
    with Engine(path, device="cpu", disable_prefill_cuda_graph=True, **flags, **layout) as engine:
        engine.generate(input_ids=[[1, 2]] * 2 * BATCH, sampling_params=greedy(6))
    for rank in (0, 3):
        first_step = (tmp_path / f"{rank}.jsonl").read_text().splitlines()[0]
        real = Counter(Collective(*call) for call in json.loads(first_step))
        assert {call.ranks for call in real} == {2, 4}
        assert lone_rank(path, rank, **layout).peers.calls == real


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "inkling", "minimax_m2", "gemma4_moe"])
@pytest.mark.parametrize(
    "layout",
    [{}, {"attn_dp_size": 2}, {"attn_dp_size": 4}, {"attn_dp_size": 2, "moe_dense_tp_size": 1}],
    ids=str,
)
def test_the_planner_expects_the_collectives_that_a_step_calls(tiny, family, layout):
    rank = lone_rank(tiny(family).path, tp_size=4, batch=5, **layout)
    step = StepWork(rank.config, 0, 5, CONTEXT).of_step()
    assert Counter(item for item in step if isinstance(item, Collective)) == rank.peers.calls


def test_the_stub_stands_in_for_every_collective():
    methods = {name for name, value in vars(RankSet).items() if callable(value) and name[0] != "_"}
    assert methods - vars(StubRankSet).keys() == {"share"}  # That one only calls `all_gather`.


def test_experts_get_distinct_rows_and_every_replay_repeats_the_same_step(tiny, monkeypatch):
    rank = lone_rank(tiny("deepseek_v3").path, tp_size=4, attn_dp_size=4, ep_size=4)
    seen, compute = [], Experts._compute

    def watched(self, routed):
        seen.append(routed.rows.clone())
        return compute(self, routed)

    monkeypatch.setattr(Experts, "_compute", watched)
    logits = []
    for _ in range(2):
        rank.rewind()
        sampled = rank.replay()
        assert sampled.positions.tolist() == [CONTEXT - 1] * BATCH
        logits.append(sampled.logits.clone())
    assert len(seen[0].unique(dim=0)) == 4 * BATCH
    assert torch.equal(*seen) and torch.equal(*logits)


def test_a_prepared_gather_of_bytes_runs_no_operation_and_must_not_be_overwritten():
    peers = AbsentPeers(Topology(3, 3), rank=0)
    world, parts = peers.groups.world, torch.arange(12, dtype=torch.uint8).view(3, 2, 2)
    inputs = iter(parts)
    peers.prepare(lambda: world.all_gather(next(inputs)))
    own = parts[0]
    with torch.profiler.profile() as profiler, peers.step():
        gathered = world.all_gather(own)
    assert not [event for event in profiler.events() if event.name.startswith("aten::")]
    assert torch.equal(gathered, parts.flatten(0, 1))
    peers.check_unchanged()
    gathered.zero_()
    with pytest.raises(RuntimeError, match="wrote to a gathered buffer"):
        peers.check_unchanged()


def test_overlapping_kernels_share_no_time():
    def event(name, start, duration, category="kernel"):
        return {"cat": category, "name": name, "ts": start, "dur": duration, "args": {"grid": [1]}}

    events = [
        event("_attend", 0, 600),
        event("_merge_rows", 300, 302),  # It starts early, and waits.
        event("side_stream", 610, 100),
        event("_fp8_gemm", 620, 30),
        event("cudaGraphLaunch", 0, 5, "cuda_runtime"),
    ]
    times = charge(launches_in({"traceEvents": events}))
    assert {kernel.name: (kernel.part, t.us, t.resident_us) for kernel, t in times.items()} == {
        "_attend": ("attention", 600, 600),
        "_merge_rows": ("attention", 2, 302),
        "side_stream": ("other", 70, 100),
        "_fp8_gemm": ("gemms", 30, 30),
    }


def test_kernels_outside_the_layers_drop_out():
    head, layer = Kernel("head", ()), Kernel("layer", ())
    shorter = [Launch(layer, 0, 10), Launch(head, 10, 50)]
    longer = [*(Launch(layer, start, start + 10) for start in (0, 10, 20)), Launch(head, 30, 71)]
    times = added_time(shorter, longer, divisor=2)
    assert times.keys() == {layer} and (times[layer].calls, times[layer].us) == (1, 10)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_command_reports_one_expert_layer(tiny, tmp_path, monkeypatch, capsys, device):
    output = tmp_path / "rank.json"
    flags = {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2, "layers": 2, "replays": 3}
    flags |= {"json_model_override_args": '{"num_hidden_layers": 9}', "dtype": "bfloat16"}
    given = arguments(tiny("wide_mla").path, device=device, output=output, **flags)
    monkeypatch.setattr(sys, "argv", ["", *given])
    command.main()
    report = json.loads(output.read_text())
    assert list(report["step_us"]) == ["2", "4"]
    rows, row_bytes = 2 * BATCH, 256 * 2
    assert {(row["op"], row["bytes"], row["calls"]) for row in report["collectives"]} == {
        ("all_gather", rows * (row_bytes + 32), 1),  # With three experts' ids and weights, padded.
        ("reduce_scatter", rows * row_bytes, 1),
    }
    parts = {kernel["part"] for kernel in report["kernels"]}
    assert parts == (set(report["roofline_us"]) if device == "cuda" else set())
    assert f"{report['layer_us']:,.0f} µs a layer" in capsys.readouterr().out


@pytest.mark.parametrize("low", [-5, 5])
def test_a_layer_time_that_is_lost_in_noise_is_called_so(capsys, low):
    run = "model", "cpu", 1, 1, 1, 0, BATCH, CONTEXT
    print_summary(Report(*run, {1: 90, 2: 100}, 10, (low, 20), {}, 0, [], []))
    assert ("vary too much" in capsys.readouterr().out) == (low < 0)


def test_the_default_is_a_rank_of_deepseek_v3_on_32_gpus():
    flags = parse_flags([], command._parser())
    config = command.read_rank_config(flags)
    shorter, longer = (one.target.spec.layers for one in command.two_depths(config, flags.layers))
    assert config.topology == Topology(32, 32, 32)
    assert (config.limits.max_running_requests, config.max_total_tokens) == (128, 128 * 4096)
    assert [layer.mlp.count for layer in longer[len(shorter) :]] == [256] * 4
    assert config.target.spec.weight_bytes(Topology().placement(0), 2) == pytest.approx(
        673e9, 0.001
    )


def test_v4_is_timed_by_block_after_its_hashed_layers():
    flags = parse_flags(["--model-path=deepseek-v4-flash", "--context=200"], command._parser())
    config = command.read_rank_config(flags)
    assert config.max_total_tokens == 128 * 256
    layers = command.two_depths(config, 3)[1].target.spec.layers
    assert [layer.mixer.ratio for layer in layers] == [0, 0, 4, 128, 4, 128]

    mixing, step = [("_spread_streams", 1), ("_collapse_streams", 2)], [("embed", 1000)]
    for index in range(len(layers)):
        step += [*mixing, ("_gemm", 10), ("_attend", 10 * index), *mixing, ("_gemm", 7)]
    launches, now = [], 0
    for name, us in [*step, *mixing, ("head", 1000)] * 2:
        launches.append(Launch(Kernel(name, ()), now - 0.5, now := now + us))  # They overlap.
    assert {astuple(row) for row in time_by_block(launches[::-1], layers, 3, replays=2)} == {
        ("attention at a ratio of 128", 50, 114),
        ("attention at a ratio of 4", 50, 259),
        ("experts", 7, None),
        ("stream mixing, twice", 6, 24),
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_command_runs_v4(tiny, tmp_path, monkeypatch, device):
    output, layout = tmp_path / "rank.json", {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2}
    flags = {"device": device, "output": output, "layers": 2, "replays": 2} | layout
    monkeypatch.setattr(sys, "argv", ["", *arguments(tiny("deepseek_v4").path, **flags)])
    command.main()
    report = json.loads(output.read_text())
    assert list(report["step_us"]) == ["1", "3"] and report["roofline_us"]["attention"] > 0
    assert len(report["blocks"]) == (4 if device == "cuda" else 0)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--rank", "32"], "--rank 32 must be below"),
        (["--layers", "58"], "at most 57"),
        (["--context", "163840"], "below the context length"),
        (["--enable-deterministic-inference"], "deterministic"),
        (["--disable-cuda-graph"], "cannot be disabled"),
    ],
)
def test_bad_input_is_refused_before_anything_loads(monkeypatch, flags, cause):
    monkeypatch.setattr(sys, "argv", ["", *flags])
    with pytest.raises(SystemExit, match=cause):
        command.main()
