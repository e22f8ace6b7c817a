"""`test_router.py` runs this in namespaces of its own: two servers behind the real router."""

import json
from collections import Counter

import pytest
import server_pairs
from isolation import raise_loopback
from oracle import greedy, within_seconds
from server_process import Server, events

CHAT = {"model": "talker", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}


@pytest.fixture(scope="module")
def servers(talker):
    raise_loopback()
    flags = ["--device", "cpu", "--served-model-name", "talker", "--log-requests"]
    groups = ["--tp-size", 2, "--dp-size", 2, "--enable-dp-attention"]
    with Server(talker.path, *flags, *groups) as first, Server(talker.path, *flags) as second:
        yield first.ready(), second.ready()


def routing(servers, workers, *flags):
    return server_pairs.routing(workers, "--worker-urls", *(one.url for one in servers), *flags)


def served(servers):
    """The requests that each attention group has had, by server and group."""
    return Counter(
        {
            (index, state["dp_rank"]): state["num_requests_total"]
            for index, server in enumerate(servers)
            for state in server.call("/server_info")["internal_states"]
        }
    )


def test_two_servers_share_the_calls_and_report_their_loads(servers):
    with routing(servers, 2, "--policy", "round_robin") as router:
        before = served(servers)
        for _ in range(2):
            assert router.generate(text="Hi", sampling_params=greedy(2))["output_ids"]
            assert router.call("/v1/chat/completions", CHAT)["choices"]
            assert [*events(router.open("/v1/chat/completions", CHAT | {"stream": True}))]
            body = {"model": "talker", "input": "Hi", "max_output_tokens": 2}
            assert router.call("/v1/responses", body)["usage"]["output_tokens"]
        shares = Counter(index for index, _ in (served(servers) - before).elements())
        assert shares == {0: 4, 1: 4}
        assert [one["load"] for one in router.call("/get_loads")["workers"]] == [0, 0]
        router.open("/v1/chat/completions", CHAT, {"x-request-id": "from-a-client"}).close()
        within_seconds(60, lambda: any('"from-a-client"' in server.log for server in servers))


def test_dp_aware_pins_each_group(servers):
    """Left to itself, the server would send every copy of a prompt to the group that has it."""
    with routing(servers, 3, "--policy", "round_robin", "--dp-aware") as router:
        before, body = served(servers), {"text": "x" * 100, "sampling_params": greedy(1)}
        for _ in range(6):
            with router.open("/generate", body) as response:
                assert json.load(response)["output_ids"]
        assert served(servers) - before == {(0, 0): 2, (0, 1): 2, (1, 0): 2}
