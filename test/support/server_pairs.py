"""A prefill and a decode server, and SGLang's router. Use them only under `run_isolated`."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count

from oracle import PROBED_IDS, TOP, greedy, is_clean, within_seconds
from server_process import Client, Server, free_port

ROOMS = count(1)


@contextmanager
def routing(workers, *flags):
    port = free_port()
    command = [sys.executable, "-m", "sglang_router.launch_router", "--host", "127.0.0.1"]
    command += ["--port", port, "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    command += ["--log-level", "warn", *flags]
    process, router = subprocess.Popen([*map(str, command)]), Client(f"http://127.0.0.1:{port}")

    def has_workers():
        assert process.poll() is None
        with suppress(OSError):
            return sum(one["is_healthy"] for one in router.call("/workers")["workers"]) == workers

    try:
        within_seconds(120, has_workers)
        yield router
    finally:
        process.kill()
        process.wait()


def start_side(mode, path, *flags):
    own = ["--disaggregation-mode", mode, "--disaggregation-bootstrap-port", 0]
    return Server(path, *own, "--disaggregation-transfer-backend", "nixl", *flags)


def bootstrap_port(prefill):
    return prefill.call("/server_info")["disaggregation_bootstrap_port"]


def new_room(prefill):
    """The fields that a router adds to a call."""
    address = {"bootstrap_host": "127.0.0.1", "bootstrap_port": bootstrap_port(prefill)}
    return address | {"bootstrap_room": next(ROOMS)}


def post(server, body):
    """Start a call to /generate. The future gives its status and its reply."""

    def answer():
        with server.open("/generate", body) as response:
            return response.status, json.load(response)

    return ThreadPoolExecutor(1).submit(answer)


def post_both(prefill, decode, body):
    body = body | new_room(prefill)
    return post(prefill, body), post(decode, body)


def with_logprobs(prompts, new_tokens):
    """The body of a call whose results `assert_matches` can check."""
    logprobs = {"return_logprob": True, "top_logprobs_num": TOP, "token_ids_logprob": PROBED_IDS}
    return {"input_ids": prompts, "sampling_params": greedy(new_tokens), **logprobs}


def become_clean(*servers):
    for server in servers:
        within_seconds(60, lambda server=server: is_clean(server.call("/server_info")))
        assert server.health()[0] == 200
