"""`test_disaggregation.py` runs this in namespaces of its own."""

import json
import os
import time
from contextlib import ExitStack, closing, suppress
from copy import deepcopy
from http.client import HTTPConnection

import pytest
from chain_drafts import MtpDraft
from isolation import raise_loopback
from oracle import assert_matches, greedy, random_prompts, within_seconds
from psutil import STATUS_STOPPED, NoSuchProcess, Process
from server_pairs import (
    become_clean,
    bootstrap_port,
    new_room,
    post,
    post_both,
    routing,
    start_side,
    with_logprobs,
)
from server_process import Server, events, free_port

from runtime.disaggregation.decode import LAST_BYTES_SECONDS

FLAGS = ["--device", "cpu", "--served-model-name", "talker", "--page-size", 4]
FLAGS += ["--max-total-tokens", 256, "--chunked-prefill-size", 64]
MODES = "prefill", "decode"
TEXT = "The prefill server reads this long prompt, and the decode server answers it."
BODY = {"text": TEXT, "sampling_params": greedy(6)}
SEEDED = {"temperature": 1, "sampling_seed": 7, "max_new_tokens": 8}
CHAT = {"model": "talker", "messages": [{"role": "user", "content": TEXT}], "max_tokens": 6}


@pytest.fixture(scope="module", autouse=True)
def loopback():
    raise_loopback()
    os.environ |= {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}


@pytest.fixture(scope="module")
def servers(talker):
    """Heads are split for prefill, and whole in each of two groups for decode."""
    with (
        start_side("prefill", talker.path, *FLAGS, "--tp", 2) as prefill,
        start_side("decode", talker.path, *FLAGS, "--tp", 2, "--attn-dp-size", 2) as decode,
        Server(talker.path, *FLAGS) as single,
    ):
        yield prefill.ready(), decode.ready(), single.ready()


@pytest.fixture(scope="module")
def router(servers):
    prefill, decode, _ = servers
    flags = ["--prefill", prefill.url, bootstrap_port(prefill), "--decode", decode.url]
    with routing(2, "--pd-disaggregation", *flags) as router:
        yield router


def state(server):
    return server.call("/server_info")["internal_states"][0]


def stop(process):
    """The signal takes effect thread by thread, and NIXL's own could finish a write meanwhile."""
    process.suspend()
    threads = [Process(thread.id) for thread in process.threads()]
    within_seconds(60, lambda: all(one.status() == STATUS_STOPPED for one in threads))


def errors(*answers):
    return [(status, body["error"]["message"]) for status, body in (a.result() for a in answers)]


def test_an_abort_or_a_kill_in_mid_transfer_leaves_a_server_clean(tiny, tmp_path):
    """With MLA, a sparse indexer and a draft. Stopping a rank keeps a write in flight."""
    model, pair = tiny("deepseek_v32").model, {}
    path = MtpDraft(model).save(tmp_path)["model_path"]
    flags = [*FLAGS, "--skip-tokenizer-init", "--speculative-algorithm", "NEXTN"]
    first, aborted, *others = random_prompts(41, 33, 50, 45)

    def check(prompt):
        _, answer = post_both(pair["prefill"], pair["decode"], with_logprobs([prompt], 6))
        status, results = answer.result()
        assert status == 200, results
        assert_matches(model, [prompt], results)
        become_clean(*pair.values())

    def fetch_from_a_stopped_rank(prompt):
        prefill, decode = pair["prefill"], pair["decode"]
        body = with_logprobs([prompt], 6) | new_room(prefill)
        computed = state(prefill)["generation_tokens_total"]
        answers = {"prefill": post(prefill, body)}
        within_seconds(60, lambda: state(prefill)["generation_tokens_total"] > computed)
        ranks = {mode: server.ranks[0] for mode, server in pair.items()}
        time.sleep(0.1)  # For the rank's other thread, which says that the pages are ready.
        stop(ranks["prefill"])
        answers["decode"] = post(decode, body)
        within_seconds(60, lambda: state(decode)["num_running_reqs"])
        time.sleep(0.1)
        return ranks, answers

    def abort_in_mid_write(prompt):
        ranks, answers = fetch_from_a_stopped_rank(prompt)
        pair["decode"].open("/abort_request", {"abort_all": True}).close()
        assert errors(answers["prefill"]) == [
            (400, "on the decode server: the request was aborted")
        ]
        time.sleep(1.5 * LAST_BYTES_SECONDS)
        assert state(pair["decode"])["num_used_tokens"] >= len(prompt)
        ranks["prefill"].resume()
        become_clean(*pair.values())

    def kill_in_mid_write(victim, survivor, prompt):
        ranks, answers = fetch_from_a_stopped_rank(prompt)
        stop(ranks["decode"])
        ranks["prefill"].resume()
        time.sleep(0.2)  # The write begins, and cannot end.
        assert not answers[survivor].done()
        pair[victim].process.kill()
        with suppress(NoSuchProcess):
            ranks[victim].kill()
        ranks[survivor].resume()
        assert errors(answers[survivor])[0][0] == 502
        become_clean(pair[survivor])

    with ExitStack() as stack:
        pair |= {mode: stack.enter_context(start_side(mode, path, *flags)) for mode in MODES}
        for server in pair.values():
            server.ready()
        check(first)
        abort_in_mid_write(aborted)
        for victim, survivor, prompt in zip(MODES, reversed(MODES), others, strict=True):
            kill_in_mid_write(victim, survivor, prompt)
            pair[victim] = stack.enter_context(start_side(victim, path, *flags)).ready()
            check(prompt)  # Nothing of the failed write has been cached.


@pytest.mark.parametrize(
    "body",
    [
        BODY,
        {"text": "Hi", "sampling_params": greedy(1)},
        {"text": TEXT + "1", "sampling_params": SEEDED | {"repetition_penalty": 5}},
        {"text": TEXT + "2", "sampling_params": SEEDED | {"regex": "[a-c]{6}"}},
        {"text": "3" + TEXT, "sampling_params": SEEDED | {"n": 3}},
        # Together, these prompts are longer than either server's pool.
        {"input_ids": random_prompts(*[90] * 7), "sampling_params": greedy(3)},
    ],
)
def test_the_pair_gives_a_single_servers_tokens(servers, router, body):
    def tokens(reply):
        return [one["output_ids"] for one in (reply if isinstance(reply, list) else [reply])]

    assert tokens(router.generate(**body)) == tokens(servers[2].generate(**body))
    become_clean(*servers)


def test_streams_and_chat_choices_are_a_single_servers(servers, router):
    def answers(server):
        *_, last = events(server.open("/generate", BODY | {"stream": True}))
        chat = CHAT | {"n": 2, "seed": 3}
        whole = [one["message"] for one in server.call("/v1/chat/completions", chat)["choices"]]
        streamed = ["", ""]
        for event in events(server.open("/v1/chat/completions", chat | {"stream": True})):
            for choice in event["choices"]:
                streamed[choice["index"]] += choice["delta"].get("content") or ""
        return last["output_ids"], whole, streamed

    assert answers(router) == answers(servers[2])


def test_prompt_logprobs_and_cached_tokens_are_the_prefill_servers(servers, router):
    body = BODY | {"text": "4" + TEXT, "return_logprob": True, "logprob_start_len": 0}
    ours, theirs = (server.generate(**body)["meta_info"] for server in (router, servers[2]))
    for name in ("input_token_logprobs", "output_token_logprobs"):
        expected = [entry[0] for entry in theirs[name]]
        assert [entry[0] for entry in ours[name]] == pytest.approx(expected, abs=1e-4)
    again = router.generate(**BODY | {"text": "4" + TEXT})["meta_info"]
    assert (ours["cached_tokens"], again["cached_tokens"]) == (
        0,
        (ours["prompt_tokens"] - 1) // 4 * 4,
    )


def test_a_refusal_reaches_both_halves(servers, router):
    prefill, decode, _ = servers
    for status, message in errors(post(prefill, BODY), post(decode, BODY)):
        assert status == 400 and message.startswith("bootstrap_room: ")
    # Only the decode server can find this fault, and the router waits for both halves.
    ((status, message),) = errors(post(router, BODY | {"sampling_params": greedy(10**6)}))
    assert status == 400 and "do not fit" in message

    room = new_room(prefill)
    unlike = errors(post(prefill, BODY | room), post(decode, BODY | room | {"text": "Other"}))
    assert all(status == 400 and "differ in their prompt" in message for status, message in unlike)

    room = new_room(prefill)
    first = post(prefill, BODY | room)
    within_seconds(60, lambda: state(prefill)["num_used_tokens"])
    assert errors(post(prefill, BODY | room)) == [(400, "bootstrap_room: this room is in use")]
    assert post(decode, BODY | room).result()[0] == first.result()[0] == 200
    become_clean(prefill, decode)


def test_an_abort_or_a_leaving_client_fails_the_other_half(servers):
    prefill, decode, _ = servers
    body = BODY | new_room(prefill) | {"rid": "doomed"}
    aborted = post(prefill, body)
    within_seconds(60, lambda: state(prefill)["num_used_tokens"])
    prefill.open("/abort_request", {"rid": "doomed"}).close()
    assert aborted.result()[1]["meta_info"]["finish_reason"]["type"] == "abort"
    assert errors(post(decode, body)) == [(400, "on the prefill server: the request was aborted")]

    body = BODY | new_room(prefill)
    with closing(HTTPConnection(prefill.url.removeprefix("http://"))) as client:
        client.request("POST", "/generate", json.dumps(body))
        within_seconds(60, lambda: state(prefill)["num_used_tokens"])
    become_clean(prefill)
    ((status, message),) = errors(post(decode, body))
    assert status == 502 and "client has left" in message
    become_clean(decode)


def test_a_paused_decode_server_keeps_no_pages_held(servers):
    prefill, decode, single = servers
    body = BODY | {"text": "5" + TEXT, "sampling_params": SEEDED | {"n": 2}}
    decode.open("/pause_generation", {}).close()
    computed, answered = post_both(prefill, decode, body)
    try:
        assert computed.result(30)[0] == 200 and not answered.done()
    finally:
        decode.open("/continue_generation", {}).close()
    expected = [one["output_ids"] for one in single.generate(**body)]
    assert [one["output_ids"] for one in answered.result()[1]] == expected
    become_clean(prefill, decode)


def test_pages_from_before_a_weight_update_are_not_fetched(servers, talker, tmp_path):
    prefill, decode, _ = servers
    changed = deepcopy(talker.model)
    for name, weight in changed.named_parameters():
        if "v_proj" in name:
            weight.data.neg_()
    changed.save_pretrained(tmp_path)
    prompts = random_prompts(43, seed=5)
    body = with_logprobs(prompts, 4) | new_room(prefill)
    answered = post(decode, body)
    within_seconds(60, lambda: decode.open("/flush_cache").status == 400)  # The call is live.
    decode.open("/pause_generation", {"mode": "retract"}).close()
    try:
        decode.call("/update_weights_from_disk", {"model_path": str(tmp_path)})
        decode.open("/continue_generation", {}).close()
        assert post(prefill, body).result()[0] == 200
        assert_matches(changed, prompts, answered.result()[1])
    finally:
        decode.call("/update_weights_from_disk", {"model_path": str(talker.path)})
    become_clean(prefill, decode)


def test_a_missing_half_or_server_is_an_error(servers, talker):
    flags = [*FLAGS, "--disaggregation-timeout", 1, "--page-size", 8]
    decode = servers[1]
    with start_side("prefill", talker.path, *flags) as prefill:
        prefill.ready()
        lonely = post(prefill, BODY | new_room(prefill)), post(decode, BODY | new_room(prefill))
        assert all(status == 504 and "did not come" in why for status, why in errors(*lonely))
        unlike = errors(*post_both(prefill, decode, BODY))
        assert all(status == 400 and "--page-size: '8'" in why for status, why in unlike)
        nowhere = new_room(prefill) | {"bootstrap_port": free_port()}
        ((status, message),) = errors(post(decode, BODY | nowhere))
        assert status == 502 and "no prefill server is at" in message
        become_clean(prefill, decode)
