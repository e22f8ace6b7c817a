"""A trainer's calls to a server, checked against transformers on the weights that it sent."""

import base64
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
import torch
from chain_drafts import MtpDraft
from oracle import PROBED_IDS, TOP, assert_matches, greedy, random_prompts, within_seconds
from safetensors.torch import load_file, save, save_file
from server_process import Client, Server, events
from tiny_models import TinyModel
from trainer import EXAMPLES, Trainer

GPU = pytest.mark.gpu
PROMPTS = random_prompts(9, 21, 5)
FLAGS = "--dtype float32 --skip-tokenizer-init --page-size 4 --max-total-tokens 2048 "
FLAGS += "--cuda-graph-bs 4 --cuda-graph-bs-prefill 16 --enable-memory-saver --random-seed 0"
CPU = "--device cpu --graph-backend static"
NORM = "model.norm.weight"
TIMEOUT = 3


@pytest.fixture(autouse=True, scope="module")
def loopback():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        yield


@pytest.fixture(scope="module")
def versions(tiny, tmp_path_factory):
    """Two sets of weights for one model. Each has an MTP layer."""

    def version(seed):
        torch.manual_seed(seed)
        model, folder = deepcopy(tiny("deepseek_v3").model), tmp_path_factory.mktemp("version")
        for tensor in model.state_dict().values():
            tensor.add_(torch.randn_like(tensor) * 0.05)
        MtpDraft(model).save(folder)
        return TinyModel(folder, model)

    return version(0), version(1)


@pytest.fixture(scope="module")
def running(versions):
    flags = f"{FLAGS} {CPU} --admin-api-key admin --weight-update-timeout {TIMEOUT}"
    with Server(versions[0].path, *flags.split()) as process:
        process.key = "admin"
        yield process.ready()


@pytest.fixture
def server(running, versions):
    running.call("/update_weights_from_disk", from_disk(versions[0], weight_version="old"))
    running.call("/continue_generation", {})
    return running


def file_of(version):
    return version.path / "model.safetensors"


def from_disk(version, **fields):
    return {"model_path": str(version.path), **fields}


def from_tensors(tensors, **fields):
    return {"serialized_named_tensors": base64.b64encode(save(tensors)).decode(), **fields}


def scored(prompts, new_tokens):
    asked = {"return_logprob": True, "top_logprobs_num": TOP, "token_ids_logprob": PROBED_IDS}
    return {"input_ids": prompts, "sampling_params": greedy(new_tokens), **asked}


def assert_serves(server, version, name):
    results = server.generate(**scored(PROMPTS, 4))
    assert_matches(version.model, PROMPTS, results)
    assert {result["meta_info"]["weight_version"] for result in results} == {name}
    assert server.call("/get_weight_version") == {"weight_version": name}


def begun(server, new_tokens):
    stream = events(server.open("/generate", scored(PROMPTS[1], new_tokens) | {"stream": True}))
    next(stream)
    return stream


def refusal(server, path, body, status=400):
    with server.open(path, body) as response:
        assert response.status == status
        reply = json.load(response)
    assert not reply.get("success")
    return reply["error"]["message"]


@pytest.mark.parametrize(
    ("flags", "backend"),
    [
        (CPU, "gloo"),
        (f"{CPU} --tp-size 4 --attn-dp-size 2 --ep-size 2", "gloo"),
        pytest.param("--device cuda", "nccl", marks=GPU),
    ],
    ids=["one-rank", "dp-attention", "cuda"],
)
def test_each_kind_of_update_gives_the_new_weights_logprobs(versions, flags, backend):
    old, new = versions
    flags = f"{FLAGS} {flags} --speculative-algorithm NEXTN".split()
    with Server(old.path, *flags) as server, Trainer(server.ready().url, backend) as trainer:
        updates = [
            lambda to, **more: server.call("/update_weights_from_disk", from_disk(to, **more)),
            lambda to, **more: trainer.send(file_of(to), **more),
            lambda to, **more: trainer.send(file_of(to), load_format="flattened_bucket", **more),
            lambda to, **more: server.call(
                "/update_weights_from_tensor", from_tensors(load_file(file_of(to)), **more)
            ),
        ]
        assert_serves(server, old, "default")
        for name, update in enumerate(updates):
            in_flight = begun(server, 12)
            assert update(new, weight_version=str(name))["success"]
            assert_matches(old.model, PROMPTS[1:2], [*in_flight][-1:])
            assert_serves(server, new, str(name))
            old, new = new, old

        server.call("/release_memory_occupation", {})
        assert "is released" in refusal(server, "/generate", scored(PROMPTS, 1), 503)
        server.call("/resume_memory_occupation", {"tags": ["weights"]})
        assert updates[1](new, weight_version="resumed")["success"]
        server.call("/resume_memory_occupation", {})
        assert_serves(server, new, "resumed")


def test_each_kind_of_update_in_bfloat16_gives_the_logprobs_of_a_fresh_start(versions, tmp_path):
    old, new = versions
    model = deepcopy(new.model).bfloat16()
    model.save_pretrained(tmp_path)
    half = TinyModel(tmp_path, model)
    flags = f"{FLAGS} --device cpu --dtype bfloat16".split()
    with Server(half.path, *flags) as server, Trainer(server.ready().url) as trainer:

        def logprobs():
            return server.generate(**scored(PROMPTS[0], 2))["meta_info"]["output_top_logprobs"]

        stacked = from_tensors(model.state_dict())  # transformers stacks each layer's experts.
        updates = [
            lambda: server.call("/update_weights_from_disk", from_disk(half)),
            lambda: trainer.send(file_of(half)),
            lambda: trainer.send(file_of(half), load_format="flattened_bucket"),
            lambda: server.call("/update_weights_from_tensor", stacked),
        ]
        loaded = logprobs()
        for update in updates:
            server.call("/update_weights_from_disk", from_disk(old))
            assert logprobs() != loaded
            assert update()["success"]
            assert logprobs() == loaded


@pytest.mark.parametrize("mode", ["abort", "retract", "in_place"])
def test_a_pause_holds_new_requests_and_treats_running_ones_by_its_mode(server, versions, mode):
    old, new = versions
    stream, prompt = begun(server, 220), PROMPTS[1]
    server.call("/pause_generation", {"mode": mode})
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(server.generate, **scored([prompt], 4))
        server.call("/update_weights_from_disk", from_disk(new))
        [state] = server.call("/server_info")["internal_states"]
        assert state["num_running_reqs"] == (mode == "in_place")
        assert server.health()[0] == 200 and not held.done()
        server.call("/continue_generation", {})
        assert_matches(new.model, [prompt], held.result())  # It shares no page with the stream.
    *_, last = stream
    assert last["meta_info"]["finish_reason"]["type"] == ("abort" if mode == "abort" else "length")
    assert last["meta_info"]["num_retractions"] == (mode == "retract")
    if mode == "abort":
        assert_matches(old.model, [prompt], [last])
    if mode == "retract":
        columns = {name: one[-5:] for name, one in last["meta_info"].items() if "output_" in name}
        tail = {"output_ids": last["output_ids"][-5:], "meta_info": columns}
        assert_matches(new.model, [prompt + last["output_ids"][:-5]], [tail])
    assert_matches(new.model, [prompt], server.generate(**scored([prompt], 4)))


def test_a_bad_update_changes_nothing_and_leaves_no_trainer_waiting(server, versions, tmp_path):
    old, new = versions
    good, file = load_file(file_of(new)), tmp_path / "model.safetensors"
    faults = {
        "nothing reads: 'model.nrom.weight'": {"model.nrom.weight": torch.ones(64)},
        f"{NORM} has shape (63,)": {NORM: torch.ones(63)},
        f"{NORM} is stored as I32": {NORM: torch.ones(64, dtype=torch.int32)},
    }
    disk = {"model_path": str(tmp_path), "weight_version": "bad"}
    with Trainer(server.url, key="admin") as trainer, ThreadPoolExecutor(1) as pool:
        for cause, fault in faults.items():
            save_file(good | fault, file)
            assert cause in refusal(server, "/update_weights_from_disk", disk)
            assert cause in refusal(
                server, "/update_weights_from_tensor", from_tensors(good | fault)
            )
            assert cause in trainer.send(file, weight_version="bad")["message"]
        os.truncate(shutil.copy(file_of(new), file), file.stat().st_size - 1)
        assert "damaged" in refusal(server, "/update_weights_from_disk", disk)
        for sent, cause in ((file.read_bytes(), "not a whole"), (pickle.dumps([]), "unpickles no")):
            body = {"serialized_named_tensors": [base64.b64encode(sent).decode()]}
            assert cause in refusal(server, "/update_weights_from_tensor", body)
        assert "no group" in refusal(server, "/destroy_weights_update_group", {})
        assert_serves(server, old, "old")
        assert trainer.send(file_of(new), weight_version="new")["success"]
        save_file({NORM: good[NORM].bfloat16()}, file)
        body = {"names": [NORM], "dtypes": ["float32"], "shapes": [[64]], "group_name": "trainer"}
        answer = pool.submit(refusal, server, "/update_weights_from_distributed", body)
        trainer.send(file, stop_after=1)
        assert "shorter than the 256 bytes" in answer.result()
    assert_serves(server, new, "new")
    assert Client(server.url).open("/update_weights_from_disk", from_disk(old)).status == 401


@pytest.mark.parametrize("fate", ["killed", "frozen", "killed between calls"])
def test_a_trainer_that_is_lost_in_mid_update_leaves_no_mixture(server, versions, tmp_path, fate):
    check_lost_trainer(server, versions, tmp_path, fate, "gloo")


def test_a_trainer_that_is_lost_before_it_sends_leaves_the_old_weights(server, versions):
    body = {"names": [NORM], "dtypes": ["float32"], "shapes": [[64]], "group_name": "trainer"}
    with Trainer(server.url, key="admin") as trainer:
        trainer.process.kill()
        assert "has left the group" in refusal(server, "/update_weights_from_distributed", body)
    assert_serves(server, versions[0], "old")


@GPU
def test_a_server_outlives_its_nccl_trainer(versions, tmp_path):
    flags = f"{FLAGS} --device cuda --weight-update-timeout {TIMEOUT}"
    with Server(versions[0].path, *flags.split()) as server:
        check_lost_trainer(server.ready(), versions, tmp_path, "killed", "nccl")


def check_lost_trainer(server, versions, tmp_path, fate, backend):
    old, new = versions
    tensors = dict(sorted(load_file(file_of(new)).items()))
    server.call("/pause_generation", {})
    server.call("/update_weights_from_disk", from_disk(old))  # A whole update excuses no later one.
    with Trainer(server.url, backend, "admin") as trainer, ThreadPoolExecutor(1) as pool:
        # NCCL buffers broadcasts, so only an answered call shows that the server has written any.
        if fate == "killed between calls" or backend == "nccl":
            save_file(dict([*tensors.items()][:5]), tmp_path / "bucket")
            assert trainer.send(tmp_path / "bucket")["success"]
        if fate != "killed between calls":
            body = {"names": [*tensors], "shapes": [one.shape for one in tensors.values()]}
            body |= {"dtypes": ["float32"] * len(tensors), "group_name": "trainer"}
            answer = pool.submit(refusal, server, "/update_weights_from_distributed", body)
            trainer.send(file_of(new), stop_after=5)
            trainer.process.send_signal(signal.SIGKILL if fate == "killed" else signal.SIGSTOP)
            assert "has left the group" in answer.result()
    server.call("/continue_generation", {})
    assert "need an update" in refusal(server, "/generate", scored(PROMPTS, 1), 503)
    server.call("/update_weights_from_tensor", from_tensors({NORM: tensors[NORM]}))
    assert "need an update" in refusal(server, "/generate", scored(PROMPTS, 1), 503)
    server.call("/update_weights_from_disk", from_disk(new, weight_version="new"))
    assert_serves(server, new, "new")


def test_memory_is_released_only_with_no_request_running(server, versions):
    stream = begun(server, 220)
    server.call("/pause_generation", {"mode": "in_place"})
    assert "1 requests are live" in refusal(server, "/release_memory_occupation", {})
    server.call("/pause_generation", {"mode": "retract"})
    for path in ("/release_memory_occupation", "/resume_memory_occupation"):
        for _ in range(2):
            server.call(path, {"tags": ["kv_cache", "cuda_graph"]})
    server.call("/continue_generation", {})
    assert_matches(versions[0].model, PROMPTS[1:2], [*stream][-1:])
    server.call("/release_memory_occupation", {"tags": ["weights"]})
    assert "resume them" in refusal(server, "/update_weights_from_disk", from_disk(versions[1]))
    server.call("/resume_memory_occupation", {})
    assert "were released" in refusal(server, "/generate", scored(PROMPTS, 1), 503)


def test_a_drain_ends_the_requests_of_a_paused_server(versions):
    with Server(versions[0].path, *f"{FLAGS} {CPU}".split()) as server:
        stream = begun(server.ready(), 200)
        server.call("/pause_generation", {"mode": "in_place"})
        server.process.send_signal(signal.SIGTERM)
        within_seconds(60, lambda: server.process.poll() == 0)
        assert "shutting down" in [*stream][-1]["error"]["message"]


def test_the_example_raises_its_reward_on_the_trainers_own_logprobs(tiny):
    path = tiny("qwen2").path
    with Server(path, *f"{FLAGS} --device cpu --tp-size 2".split()) as server:
        options = ["--model-path", path, "--url", server.ready().url, "--learning-rate", "0.02"]
        printed = subprocess.check_output([sys.executable, EXAMPLES / "rl_loop.py", *options])
    rounds = [json.loads(line) for line in printed.splitlines() if line.startswith(b"{")]
    assert [one["weight_version"] for one in rounds] == [*"0123456789"]
    assert max(one["largest_logprob_gap"] for one in rounds) < 1e-3
    assert rounds[0]["reward"] < 0.6 and rounds[-1]["reward"] > 0.85
