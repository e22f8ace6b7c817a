"""What only a GPU can show: real graphs, half precision, NCCL, and a host that never waits."""

import copy
from collections import Counter

import pytest
import torch
from in_process import start
from oracle import (
    TIGHT,
    assert_within_half_precision,
    generate,
    half_precision_errors,
    is_clean,
    random_prompts,
)

from distributed.agreement import StepRecord
from distributed.network import Contact, Network
from distributed.transport import Inbox, Outbox
from runtime import Engine
from runtime.messages import Admitted, Hello, Submit, ToFrontEnd, ToRank
from runtime.rank.follower import RankChannels
from runtime.rank.heartbeat import HeartbeatThread
from runtime.rank.leader import Leader
from scheduler.requests import RequestSpec, Sampling

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("family", "dtype", "backend"),
    [
        ("wide_dense", "bfloat16", "flashinfer"),
        ("wide_dense", "float16", "triton"),
        ("wide_moe", "bfloat16", "flashinfer"),
        ("wide_mla", "bfloat16", "triton"),
        ("inkling", "bfloat16", "triton"),
    ],
)
def test_half_precision_is_as_accurate_as_transformers(tiny, family, dtype, backend):
    prompts = random_prompts(5, 45, 1, 30, 17, 38, 90)
    with Engine(tiny(family).path, dtype=dtype, attention_backend=backend, **TIGHT) as engine:
        results = generate(engine, prompts, 24)
        assert engine.server_info()["capture_plans"][0]["replays"]
    assert_within_half_precision(tiny(family).model, dtype, prompts, results)


GROUPS = {"tp_size": 4, "attn_dp_size": 2}


@pytest.mark.parametrize(
    ("family", "more", "buckets", "all_reduce"),
    [
        ("wide_moe", GROUPS | {"ep_size": 2}, [2, 4], "torch"),
        ("wide_mla", GROUPS, [2, 4], "torch"),
        ("wide_moe", {"tp_size": 2}, [1, 4], "peer_memory"),
        ("wide_moe", {"tp_size": 2, "disable_custom_all_reduce": True}, [1, 4], "torch"),
        ("wide_mla", {"tp_size": 4}, [1, 4], "peer_memory"),
        ("wide_mla", {"tp_size": 4, "disable_custom_all_reduce": True}, [1, 4], "torch"),
    ],
)
def test_ranks_that_share_a_gpu_replay_graphs_and_agree_with_one_rank(
    tiny, family, more, buckets, all_reduce
):
    prompts, model = random_prompts(5, 20, 3, 9, 17), tiny(family).model
    flags = TIGHT | {"dtype": "bfloat16", "cuda_graph_bs": [1, 4]}
    with Engine(tiny(family).path, **flags) as engine:
        alone = generate(engine, prompts, 8)
    groups = more.get("attn_dp_size", 1)
    many = {"gpu_ids": [0] * more["tp_size"], "max_running_requests": 4 * groups, **more}
    with Engine(tiny(family).path, **flags, **many) as engine:
        # The last request runs with any other group idle.
        results = generate(engine, prompts[:-1], 8) + generate(engine, prompts[-1:], 8)
        info = engine.server_info()
    plan, prefill = info["capture_plans"]
    assert (info["graph_backend"], plan["capture_bs"]) == ("cuda", buckets)
    assert info["all_reduce_backend"] == all_reduce
    assert sum(plan["replays"].values()) >= 14 and prefill["eager_steps"] and is_clean(info)
    assert {result["meta_info"]["dp_rank"] for result in results} == set(range(groups))
    assert_within_half_precision(model, "bfloat16", prompts, results)

    half = copy.deepcopy(model).to("cuda", torch.bfloat16)
    bf16_error = half_precision_errors(model, half, prompts, alone)[1].max()
    for one, four in zip(alone, results, strict=True):
        steps = (result["meta_info"]["output_token_logprobs"] for result in (one, four))
        for (expected, expected_id, _), (actual, actual_id, _) in zip(*steps, strict=True):
            assert abs(actual - expected) <= 2 * bf16_error
            if actual_id != expected_id:  # A near tie, after which the texts differ.
                break


def test_a_steady_decode_step_is_one_graph_launch_and_one_wait(tiny, tmp_path):
    executor, pages = start(tiny("wide_dense").path, dtype="bfloat16", max_total_tokens=1024)
    network = Network(folder=str(tmp_path))
    inbox, agreement, results = (Inbox(network, kind) for kind in (ToRank, StepRecord, ToFrontEnd))
    heartbeats = Inbox(network, ToFrontEnd)
    heartbeat = HeartbeatThread(0, Contact(heartbeats.address))
    channels = RankChannels(0, network, inbox, agreement, Outbox(None, results.address), heartbeat)
    peers = [Hello(0, network.host, 0, inbox.address, agreement.address, None)]
    leader = Leader(channels, peers, executor, pages, changes=None)
    sampling = Sampling(0.8, top_k=20, top_p=0.9)
    prompts = enumerate(random_prompts(5, 9, 30))
    requests = Outbox(None, inbox.address)
    requests.send(Submit([(RequestSpec(i, prompt, 100, sampling), 1) for i, prompt in prompts]))
    for _ in range(40):
        leader.step()

    steps, kinds = 40, torch.profiler.ProfilerActivity
    with (
        torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA]) as profile,
        torch.profiler.record_function("steps"),
    ):
        for _ in range(steps):
            leader.step()
    span = next(event for event in profile.events() if event.name == "steps").time_range
    calls = Counter(
        event.name
        for event in profile.events()
        if event.name.startswith("cu") and span.start <= event.time_range.start <= span.end
    )
    print(dict(calls))
    assert calls["cudaGraphLaunch"] == calls["cudaEventSynchronize"] == steps
    blocking = ("Synchronize", "Malloc", "Free", "HostAlloc")
    assert [name for name in calls if any(word in name for word in blocking)] == [
        "cudaEventSynchronize"
    ]
    assert "cudaMemcpy" not in calls
    assert not [event.name for event in profile.events() if "Pageable" in event.name]
    assert isinstance(results.receive(), Admitted)
    assert len(results.receive().progress) == 3
