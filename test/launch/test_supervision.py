"""Each process is killed, frozen or signalled. Signals go only to processes started here."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from oracle import greedy, within_seconds
from rank_patch import patched_ranks
from server_process import Server, all_gone, endless_stream, events, free_port

pytestmark = pytest.mark.no_forks

CPU = ["--skip-tokenizer-init", "--device", "cpu"]
TWO_GROUPS = [*CPU, "--tp", 2, "--attn-dp-size", 2]
WATCHDOG = ["--watchdog-timeout", 4]


def started_ranks(server):
    within_seconds(60, lambda: [rank.cmdline()[-1:] for rank in server.ranks] == [["0"], ["1"]])
    return server.ranks


@pytest.mark.parametrize(
    ("when", "victim", "number", "cause"),
    [
        ("loading", 0, signal.SIGKILL, "rank 0 was killed by signal 9"),
        ("loading", 1, signal.SIGSTOP, "rank 1 froze while starting"),
        ("idle", 1, signal.SIGSTOP, "rank 1 froze at step 0"),
        ("busy", 0, signal.SIGSTOP, "rank 0 froze at step"),
        ("busy", 1, signal.SIGKILL, "rank 1 was killed by signal 9"),
    ],
)
def test_a_lost_rank_is_named_to_clients_and_ends_everything(tiny, when, victim, number, cause):
    port = free_port()
    with Server(tiny("mixtral").path, *TWO_GROUPS, *WATCHDOG, "--port", port) as server:
        ranks = started_ranks(server.listening() if when == "loading" else server.ready())
        assert server.health()[0] == (503 if when == "loading" else 200)
        stream = endless_stream(server) if when == "busy" else None
        ranks[victim].send_signal(number)
        if when == "idle":
            within_seconds(60, lambda: server.health()[0] == 503)
            assert cause in server.health()[1]
        if stream:
            assert cause in list(stream)[-1]["error"]["message"]
        assert server.failure().startswith(f"error: {cause}")
        assert "Traceback" not in server.log
        assert all_gone(ranks)
    socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.parametrize(
    ("when", "number", "code"),
    [
        ("loading", signal.SIGINT, 0),
        ("loading", signal.SIGTERM, 0),
        ("loading", signal.SIGKILL, -9),
        ("busy", signal.SIGINT, 0),
        ("busy", signal.SIGKILL, -9),
        ("busy", signal.SIGSTOP, -9),
    ],
)
def test_ranks_sockets_and_clients_go_with_the_launcher(tiny, when, number, code):
    with Server(tiny("llama").path, *TWO_GROUPS, *WATCHDOG) as server:
        stream = endless_stream(server.ready()) if when == "busy" else None
        ranks = started_ranks(server)
        sockets = Path(ranks[0].cmdline()[-2].removeprefix("ipc://")).parent
        if stream and number == signal.SIGKILL:
            ranks[1].suspend()
        server.process.send_signal(number)
        if stream and code:
            with pytest.raises(Exception, match=r"IncompleteRead|reset|without \[DONE\]"):
                list(stream)
        elif stream:
            assert "has stopped" in list(stream)[-1]["error"]["message"]
        assert server.process.wait(60) == code
        within_seconds(60, lambda: all_gone(ranks))
        within_seconds(60 if code else 0, lambda: not sockets.exists())
        assert "Traceback" not in server.log


SLOW_STEPS = """
import time
import model_executor.executor as module
run = module.Executor.run
def slowed(self, plan, all_counts, *more, **named):
    tokens = sum(counts.prefill_tokens for counts in all_counts)
    time.sleep({seconds} * (tokens > 1 and rank == {rank}))
    return run(self, plan, all_counts, *more, **named)
module.Executor.run = slowed
"""


def test_a_stuck_rank_is_named_and_not_the_one_that_waits_for_it(tiny, tmp_path):
    stuck = patched_ranks(tmp_path, SLOW_STEPS.format(rank=1, seconds=3600))
    with Server(tiny("llama").path, *CPU, "--tp", 2, *WATCHDOG, env=stuck) as server:
        with server.ready().open("/generate", {"input_ids": [1, 2, 3]}) as response:
            assert response.status == 500
        line = server.failure()
        assert line.startswith("error: rank 1 has been stuck in step 1 for")
        assert "rank 0" not in line


def test_a_follower_that_hangs_between_steps_is_named(tiny, tmp_path):
    code = """
import time
from runtime.rank.profiling import Profiler
Profiler._stop = lambda self: time.sleep(3600 * rank)
"""
    hanging = patched_ranks(tmp_path, code)
    with Server(tiny("llama").path, *CPU, "--tp", 2, *WATCHDOG, env=hanging) as server:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(server.ready().open, "/stop_profile", {})
            within_seconds(60, lambda: server.health()[0] == 503)
        line = server.failure()
        assert line.startswith("error: rank 1 has been stuck in step 0 for")
        assert "Profiler.handle" in line


def test_a_prefill_that_outlasts_the_watchdog_is_healthy_and_sigterm_lets_it_finish(tiny, tmp_path):
    slow = patched_ranks(tmp_path, SLOW_STEPS.format(rank=0, seconds=0.25))
    with Server(
        tiny("llama").path, *CPU, *WATCHDOG, "--chunked-prefill-size", 8, env=slow
    ) as server:
        body = {"input_ids": [5] * 240, "sampling_params": greedy(4), "stream": True}
        response, ranks = server.ready().open("/generate", body), server.ranks

        for _ in range(20):
            server.call("/server_info")  # It is answered between two of the 30 chunks.
            assert server.health()[0] == 200
        for process in (*ranks, server.process):  # As a service manager does.
            process.terminate()
        within_seconds(60, lambda: "shutting down" in server.health()[1])
        assert server.open("/generate", {"input_ids": [1]}).status == 503
        assert len(list(events(response))[-1]["output_ids"]) == 4
        assert server.process.wait(60) == 0
        assert all_gone(ranks)


def test_a_follower_that_draws_other_tokens_stays_in_step(tiny, tmp_path):
    code = """
from dataclasses import replace
from model_executor.kernels.reference import suite
sample = suite.REFERENCE_KERNELS.sample
rolled = lambda logits, *more: sample(logits.roll(rank, 1), *more)
suite.REFERENCE_KERNELS = replace(suite.REFERENCE_KERNELS, sample=rolled)
"""
    path = tiny("llama").path
    draft = ["--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", path]
    with Server(path, *CPU, "--tp", 2, *draft, env=patched_ranks(tmp_path, code)) as server:
        results = server.ready().generate(input_ids=[[1], [2, 3]], sampling_params=greedy(30))
        assert [len(result["output_ids"]) for result in results] == [30, 30]


def test_a_rank_that_hangs_in_warm_up_is_named(tiny, tmp_path):
    hanging = patched_ranks(tmp_path, SLOW_STEPS.format(rank=1, seconds=3600).replace("> 1", "> 0"))
    flags = [*CPU, "--tp", 2, *WATCHDOG, "--dist-timeout", 8]
    with Server(tiny("llama").path, *flags, env=hanging) as server:
        assert server.failure().startswith("error: rank 1 has been stuck in start-up")
