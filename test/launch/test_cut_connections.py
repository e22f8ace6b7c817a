"""Two nodes on loopback, whose control connections all pass through a relay that cuts them."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from oracle import greedy, is_clean, random_prompts, within_seconds
from relay import Relay
from server_process import Server, all_gone, events, free_port

pytestmark = pytest.mark.no_forks

REQUESTS, CLIENTS, MOST_TOKENS = 2000, 200, 10


@contextmanager
def two_nodes(model, relay, folder, *flags):
    environment = relay.environment(folder) | {"LOCKSTEP_SECRET": "0123456789abcdef-for-tests"}
    flags = [*flags, "--skip-tokenizer-init", "--device", "cpu", "--nnodes", 2]
    flags += ["--dist-init-addr", f"127.0.0.1:{free_port()}", "--node-rank"]
    with (
        Server(model, *flags, 0, env=environment) as head,
        Server(model, *flags, 1, env=environment) as worker,
    ):
        yield head.ready(), worker


@torch.no_grad()
def references(model):
    """Prompts with transformers' greedy tokens, less those where a near tie could go either way."""
    for length in (3, 9, 20, 40):
        prompts = random_prompts(*[length] * 25, seed=length)
        ids, margins = torch.tensor(prompts), []
        for _ in range(MOST_TOKENS):
            best = model(ids).logits[:, -1].topk(2)
            margins.append(best.values[:, 0] - best.values[:, 1])
            ids = torch.cat([ids, best.indices[:, :1]], dim=1)
        for row, margin in zip(ids.tolist(), torch.stack(margins).amin(0), strict=True):
            if margin > 1e-3:
                yield row[:length], row[length:]


def test_every_streamed_request_equals_its_reference_while_connections_are_cut(tiny, tmp_path):
    model, rng = tiny("mixtral"), random.Random(0)
    cases = list(references(model.model))
    calls = [
        (prompt, output[: rng.randint(1, MOST_TOKENS)])
        for prompt, output in rng.choices(cases, k=REQUESTS)
    ]
    flags = ["--tp", 4, "--attn-dp-size", 2, "--page-size", 4, "--max-total-tokens", 4096]
    with Relay(0.03) as relay, two_nodes(model.path, relay, tmp_path, *flags) as (head, worker):

        def stream(call):
            prompt, expected = call
            body = {"input_ids": prompt, "sampling_params": greedy(len(expected)), "stream": True}
            with head.open("/generate", body) as response:
                return list(events(response))[-1].get("output_ids")

        relay.cuts.clear()  # Start-up was cut too, but only cuts under load count.
        with ThreadPoolExecutor(CLIENTS) as pool:
            assert list(pool.map(stream, calls)) == [expected for _, expected in calls]
        print(f"{len(cases)} prompts, {relay.cuts.total()} cuts: {relay.cuts}")
        assert relay.cuts.total() >= 40
        # The inboxes of the front end, of four ranks, and of two leaders' step agreement.
        assert len([target for target, cuts in relay.cuts.items() if cuts >= 2]) >= 7
        assert is_clean(head.call("/server_info"))
        within_seconds(60, lambda: head.health()[0] == worker.listening().health()[0] == 200)

        worker.process.terminate()
        assert (head.process.wait(60), worker.process.wait(60)) == (0, 0)


def test_a_request_on_a_link_that_stays_down_fails_and_names_the_link(tiny, tmp_path):
    flags = ["--dp", 2, "--watchdog-timeout", 6, "--max-total-tokens", 1024]
    with Relay() as relay, two_nodes(tiny("llama").path, relay, tmp_path, *flags) as (head, worker):
        ranks = head.ranks + worker.ranks
        ports = [one.laddr.port for one in ranks[1].net_connections() if one.status == "LISTEN"]
        relay.down.update(f"tcp://127.0.0.1:{port}" for port in ports)
        cause = "the link from the front end to rank 1 at"
        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(head.open, "/generate", {"input_ids": [1], "routed_dp_rank": 1})
            within_seconds(60, lambda: cause in head.health()[1])
        assert answer.result().status == 500
        assert cause in answer.result().read().decode()
        for node in (head, worker):
            assert node.failure().startswith(f"error: {cause}")
        assert all_gone(ranks)
