"""Several launchers, over loopback TCP."""

import os
import shutil
import signal
from contextlib import ExitStack

import msgspec
import pytest
import zmq
from oracle import assert_matches, generate, greedy, random_prompts, within_seconds
from server_process import Server, all_gone, endless_stream, events, free_port

from distributed.network import Network
from distributed.tcp_link import HEADER
from distributed.transport import Inbox, Outbox

pytestmark = pytest.mark.no_forks

SECRET = "0123456789abcdef-for-tests"
FLAGS = ["--skip-tokenizer-init", "--device", "cpu", "--tp", 2, "--nnodes", 2]


@pytest.fixture
def node():
    """node(model, rank, *flags) starts a launcher. All of one test's meet at one address."""
    address = f"127.0.0.1:{free_port()}"
    with ExitStack() as stack:

        def start(model, rank, *flags, secret=SECRET, **popen):
            flags = [*FLAGS, "--dist-init-addr", address, "--node-rank", rank, *flags]
            environment = os.environ | {"LOCKSTEP_SECRET": secret}
            return stack.enter_context(Server(model, *flags, env=environment, **popen))

        yield start


def test_two_nodes_serve_one_model_refuse_strangers_and_drain_together(tiny, node, tmp_path):
    model, groups = tiny("mixtral"), ["--attn-dp-size", 2]
    head = node(model.path, 0, *groups, "--time-collectives")
    groups.append("--time-collectives")
    assert "refused the handshake" in node(model.path, 1, *groups, secret="x" * 16).failure()
    assert "--page-size is 8 on node 1 but 16 on node 0" in (
        node(model.path, 1, *groups, "--page-size", 8).failure()
    )
    assert head.listening().health()[0] == 503

    (tmp_path / "secret").write_text(f"{SECRET}\r\n", "utf-8-sig")
    worker = node(model.path, 1, *groups, "--dist-secret-file", tmp_path / "secret", secret="")
    head.ready()
    within_seconds(60, lambda: worker.listening().health()[0] == 200)
    assert "--node-rank 1 already" in node(model.path, 1, *groups).failure()

    prompts = random_prompts(5, 30, 17, 9)
    results = generate(head, prompts, 8)
    assert_matches(model.model, prompts, results)
    assert {result["meta_info"]["dp_rank"] for result in results} == {0, 1}
    info, ranks = head.call("/server_info"), head.ranks + worker.ranks
    assert [(rank["node"], rank["pid"]) for rank in info["ranks"]] == list(
        enumerate(rank.pid for rank in ranks)
    )
    assert {one["op"] for one in info["collectives"]} >= {"all_gather", "reduce_scatter"}
    assert not any(SECRET in text for text in (str(info), head.log, *ranks[1].cmdline()))

    body = {"input_ids": [1], "sampling_params": greedy(250), "stream": True}
    stream = events(head.open("/generate", body))
    worker.process.terminate()
    assert len(list(stream)[-1]["output_ids"]) == 250
    assert (head.process.wait(60), worker.process.wait(60)) == (0, 0)
    assert all_gone(ranks)


@pytest.mark.parametrize(
    ("victim", "number", "cause"),
    [
        ("rank", signal.SIGKILL, "rank 1 was killed by signal 9"),
        ("worker", signal.SIGKILL, "node 1, with ranks [1], died or is cut off"),
        ("head", signal.SIGSTOP, "node 0 died or is cut off"),
    ],
)
def test_a_loss_on_one_node_ends_the_other(tiny, node, victim, number, cause):
    head, worker = (node(tiny("llama").path, rank) for rank in (0, 1))
    stream, ranks = endless_stream(head.ready()), head.ranks + worker.ranks
    {"rank": ranks[1], "worker": worker.process, "head": head.process}[victim].send_signal(number)
    if victim != "worker":
        assert worker.failure().startswith(f"error: {cause}")
    if victim == "head":
        head.process.send_signal(signal.SIGCONT)
    else:
        assert head.failure().startswith(f"error: {cause}")
    assert "error" in list(stream)[-1]
    within_seconds(60, lambda: all_gone(ranks))


def test_nodes_with_other_weights_under_one_name_are_refused(tiny, node, tmp_path):
    for rank in (0, 1):
        shutil.copytree(tiny("llama").path, tmp_path / str(rank) / "model")
    weights = tmp_path / "1/model/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-50_000] + bytes(50_000))
    for server in [node("model", rank, cwd=tmp_path / str(rank)) for rank in (0, 1)]:
        assert "different models: model.safetensors is " in server.failure()


@pytest.mark.parametrize(
    ("rank", "cause"),
    [(0, "2 nodes are wanted, and [0] are here"), (1, "node 0 did not answer at 127.0.0.1:")],
)
def test_a_node_that_never_arrives_ends_the_other_at_the_deadline(tiny, node, rank, cause):
    assert cause in node(tiny("llama").path, rank, "--dist-timeout", 1).failure()


def test_an_inbox_takes_messages_only_from_holders_of_its_secret():
    inbox = Inbox(Network(secret=SECRET), str)
    with zmq.Context() as context, context.socket(zmq.DEALER) as plain:
        plain.linger = 0
        refusals = plain.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        plain.connect(inbox.address)
        plain.send(HEADER.pack(b"stranger", 1) + msgspec.msgpack.encode("in the clear"))
        wrong = Outbox("another secret", inbox.address)
        wrong.send("under another key")
        refusals.recv_multipart()
        refusals.close()
    right = Outbox(SECRET, inbox.address)
    right.send("welcome")
    assert [inbox.receive(), *inbox.drain()] == ["welcome"]
    for end in (inbox, wrong, right):
        end.close()


@pytest.mark.gpu
def test_two_replicas_each_span_two_nodes_over_nccl(tiny, node):
    flags = ["--device", "cuda", "--dtype", "float32", "--dp", 2, "--gpu-ids", "0,0,0,0"]
    flags += ["--nnodes", 4, "--cuda-graph-bs", 2, "--cuda-graph-bs-prefill", 16]
    flags += ["--chunked-prefill-size", 16, "--max-total-tokens", 256, "--time-collectives"]
    model, prompts = tiny("llama"), random_prompts(5, 20)
    head, *_ = [node(model.path, rank, *flags) for rank in range(4)]
    results = generate(head.ready(), prompts, 4)
    assert_matches(model.model, prompts, results)
    assert {result["meta_info"]["dp_rank"] for result in results} == {0, 1}
    assert min(one["ms"] for one in head.call("/server_info")["collectives"]) > 0
