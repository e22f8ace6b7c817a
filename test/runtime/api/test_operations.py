"""Keys, metrics, limits and the other routes that an operator's tools call."""

import gzip
import json
import re
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from oracle import assert_matches, generate, greedy, is_clean, random_prompts, within_seconds
from prometheus_client.parser import text_string_to_metric_families
from server_process import Client, Server, events

from runtime.api import body as limits

NAME = 'a "model"\\\n'


@pytest.fixture(scope="module")
def server(talker, tmp_path_factory):
    """Two replicas of two ranks."""
    config = tmp_path_factory.mktemp("config") / "flags.yaml"
    flags = {"api-key": "user", "admin_api_key": "admin", "served-model-name": NAME, "tp": 2}
    flags |= {"dp-size": 2, "max-running-requests": 2, "max-queued-requests": 4, "device": "cpu"}
    config.write_text(json.dumps(flags))
    graphs = ["--graph-backend", "static", "--cuda-graph-bs", 2, "--cuda-graph-bs-prefill", 16]
    with Server(talker.path, "--config", config, "--enable-metrics", *graphs) as process:
        process.key = "admin"
        yield process.ready()


def scrape(server):
    text = urllib.request.urlopen(f"{server.url}/metrics").read().decode()
    samples = [one for family in text_string_to_metric_families(text) for one in family.samples]
    assert {one.labels["model_name"] for one in samples} == {NAME}
    totals = dict.fromkeys((one.name for one in samples), 0)
    for one in samples:
        totals[one.name] += one.value
    return totals, samples


def labelled(samples, name, *labels):
    totals = Counter()
    for one in samples:
        if one.name == f"sglang:{name}":
            totals[tuple(one.labels[label] for label in labels)] += one.value
    return totals


def test_replicas_each_give_right_results(server, talker):
    prompts = random_prompts(5, 30, 17, 9)
    results = generate(server, prompts, 8)
    assert_matches(talker.model, prompts, results)
    assert {result["meta_info"]["dp_rank"] for result in results} == {0, 1}


@pytest.mark.parametrize(
    ("path", "statuses"),
    [
        *(
            (path, [200, 200, 200])
            for path in ("/health", "/health_generate", "/ready", "/metrics")
        ),
        *((path, [401, 200, 200]) for path in ("/v1/models", "/get_model_info", "/server_info")),
        *((path, [401, 403, 200]) for path in ("/flush_cache", "/flush%5Fcache")),
        ("/nowhere", [401, 404, 404]),
    ],
)
def test_each_route_takes_the_keys_that_it_should(server, path, statuses):
    answers = [Client(server.url, key).open(path) for key in ("wröng", "user", "admin")]
    assert [answer.status for answer in answers] == statuses
    assert not any(b'"admin"' in answer.read() for answer in answers)


def test_metrics_count_what_was_served(server):
    before, earlier = scrape(server)
    for _ in range(2):
        server.generate(input_ids=[3] * 40, sampling_params=greedy(5))
    after, samples = scrape(server)
    expected = {
        "num_requests_total": 2,
        "prompt_tokens_total": 80,
        "cached_tokens_total": 32,
        "generation_tokens_total": 10,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "e2e_request_latency_seconds_count": 2,
        "queue_time_seconds_count": 2,
        "per_stage_req_latency_seconds_count": 6,
        "prompt_tokens_histogram_sum": 80,
        "uncached_prompt_tokens_histogram_sum": 48,
        "generation_tokens_histogram_sum": 10,
        "kv_evictable_tokens": 32,
        "kv_available_tokens": -32,
    }
    grown = {name: after[name] - before.get(name, 0) for name in after}
    assert {name: grown[f"sglang:{name}"] for name in expected} == expected
    # Eight decodes of one row in a bucket of 2, and 8 uncached prompt tokens in a bucket of 16.
    names = ("replays", "eager_steps", "real_rows", "padded_rows")
    assert [grown[f"lockstep:graph_{name}_total"] for name in names] == [9, 1, 16, 32]
    stages = grown["sglang:per_stage_req_latency_seconds_sum"]
    assert stages == pytest.approx(grown["sglang:e2e_request_latency_seconds_sum"])
    passes = labelled(samples, "cuda_graph_passes_total", "mode")
    passes.subtract(labelled(earlier, "cuda_graph_passes_total", "mode"))
    assert +passes == {("decode_cuda_graph",): 8, ("prefill_cuda_graph",): 1, ("prefill_none",): 1}
    pages = str(server.call("/server_info")["max_total_num_tokens"] // 16)
    assert labelled(samples, "cache_config_info", "page_size", "num_pages") == {("16", pages): 2}
    assert after["sglang:gen_throughput"] > 0 < after["sglang:cache_hit_rate"]
    running = [one.labels for one in samples if one.name == "sglang:num_running_reqs"]
    assert [(own["tp_rank"], own["dp_rank"]) for own in running] == [("0", "0"), ("0", "1")]


def test_http_calls_are_counted_by_their_routes_pattern(server):
    def responses():
        return labelled(scrape(server)[1], "http_responses_total", "endpoint", "status_code")

    before = responses()
    for path in ("/v1/models/a", "/v1/models/b", "/nowhere"):
        server.open(path).close()
    Client(server.url).open("/generate", {}).close()
    assert responses() - before == {
        ("/v1/models/{name}", "404"): 2,
        ("unmatched", "404"): 1,
        ("/generate", "401"): 1,
        ("/metrics", "200"): 1,
    }


def test_every_route_keeps_salts_apart(server):
    text = "A tenant's secret prefix, of several pages."
    messages = [{"role": "user", "content": text}]
    bodies = {
        "/generate": {"text": text, "sampling_params": {"max_new_tokens": 1}},
        "/v1/completions": {"prompt": text, "max_tokens": 1},
        "/v1/chat/completions": {"messages": messages, "max_tokens": 1},
        "/v1/messages": {"messages": messages, "max_tokens": 1},
        "/v1/responses": {"input": text, "max_output_tokens": 1},
    }
    for path, body in bodies.items():
        hits = []
        for salt in (path, path + "2", path):
            reply = server.call(path, body | {"cache_salt": salt, "routed_dp_rank": 0})
            hits.append(bool(re.search(r"'cache(d|_read_input)_tokens': [1-9]", str(reply))))
        assert hits == [False, False, True], path
        for empty in (False, "", [], {}, [None]):
            server.call(path, body | {"cache_salt": empty, "priority": empty})
        with server.open(path, body | {"priority": 1}) as refusal:
            assert refusal.status == 400 and b"--enable-priority-scheduling" in refusal.read()


def test_a_routers_field_or_header_pins_a_group(server):
    body = {"input_ids": [1], "sampling_params": greedy(1)}
    for rank in (1, 1, 0, 0):
        assert server.generate(**body, data_parallel_rank=rank)["meta_info"]["dp_rank"] == rank
        with server.open("/generate", body, {"X-Data-Parallel-Rank": rank}) as response:
            assert json.load(response)["meta_info"]["dp_rank"] == rank
    assert server.open("/generate", body, {"X-Data-Parallel-Rank": "one"}).status == 400
    chat = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi", "max_tokens": 1}
    for path in ("/v1/chat/completions", "/v1/messages", "/v1/responses"):
        with server.open(path, chat | {"data_parallel_rank": 2}) as response:
            assert "must be below 2" in json.load(response)["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"model": f"{NAME}:sql"},
        {"return_prompt_token_ids": True},
        {"return_meta_info": True},
        {"return_sampling_mask": True},
        {"max_thinking_tokens": 5},
    ],
)
def test_a_field_that_would_not_be_honoured_is_refused(server, fields):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "model": "llama:8b"}
    server.call("/v1/chat/completions", chat)
    with server.open("/v1/chat/completions", chat | fields) as response:
        assert [json.load(response)["error"]["param"]] == [*fields]


def test_a_full_queue_refuses_the_excess_before_streaming(server):
    body = {"input_ids": [1], "sampling_params": greedy(1000), "stream": True}
    with ThreadPoolExecutor(20) as pool:
        responses = list(pool.map(lambda _: server.open("/generate", body), range(20)))
    assert sorted(response.status for response in responses) == [200] * 8 + [503] * 12

    def loads(name):
        return [load[name] for load in server.call("/v1/loads")["loads"]]

    within_seconds(60, lambda: loads("num_running_reqs") == [2, 2])
    assert sum(loads("num_waiting_reqs")) == 4 and all(loads("num_total_tokens"))
    polled = server.call("/get_load")
    assert [load["dp_rank"] for load in polled] == [0, 1]
    assert sum(load["num_reqs"] for load in polled) == 8
    assert all(load["num_tokens"] > load["num_waiting_reqs"] for load in polled)
    totals, _ = scrape(server)
    assert totals["sglang:token_usage"] > 0 and totals["sglang:utilization"] == 2
    for response in responses:
        response.close()
    within_seconds(60, lambda: is_clean(server.call("/server_info")))


def test_tokenize_and_detokenize_agree_with_transformers(server, talker):
    texts = ["in 日本<eos>", " x" * 2000]
    ids = talker.tokenizer(texts).input_ids
    answer = server.call("/tokenize", {"prompt": texts})
    assert (answer["tokens"], answer["count"]) == (ids, [len(own) for own in ids])
    assert server.call("/tokenize", {"prompt": texts[0]})["count"] == len(ids[0])
    assert server.call("/detokenize", {"tokens": ids[0]}) == {"text": "in 日本"}
    assert (
        server.call("/detokenize", {"tokens": ids, "skip_special_tokens": False})["text"] == texts
    )


def test_every_rank_writes_a_profile(server, tmp_path):
    (tmp_path / "file").touch()
    assert server.open("/start_profile", {"output_dir": f"{tmp_path}/file/in"}).status == 400
    server.call("/start_profile", {"output_dir": str(tmp_path), "num_steps": 2})
    generate(server, random_prompts(5, 6), 4)
    traces = server.call("/stop_profile", {})["traces"]
    assert len(set(traces)) == 4
    for path in traces:
        with gzip.open(path) as trace:
            assert any(event.get("name") == "aten::mm" for event in json.load(trace)["traceEvents"])


@pytest.mark.gpu
def test_a_profile_on_a_gpu_holds_its_kernels(talker, tmp_path):
    with Server(talker.path, "--dtype", "float32", "--max-total-tokens", 256) as server:
        server.ready().call("/start_profile", {"output_dir": str(tmp_path)})
        generate(server, random_prompts(5), 4)
        (path,) = server.call("/stop_profile", {})["traces"]
    with gzip.open(path) as trace:
        assert any(event.get("cat") == "kernel" for event in json.load(trace)["traceEvents"])


def test_echo_scores_the_prompt_alike_streamed_and_not(server, talker):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="user")
    asked = {"model": "any", "echo": True, "logprobs": 1, "max_tokens": 3, "temperature": 0}
    ids = talker.tokenizer.encode("in the 12")
    whole, by_ids = (
        client.completions.create(prompt=p, **asked).choices[0] for p in ("in the 12", ids)
    )
    assert whole.text.startswith("in the 12") and whole.text == by_ids.text
    scores, tops = whole.logprobs.token_logprobs, whole.logprobs.top_logprobs
    assert len(scores) == len(ids) + 3 and scores[0] is tops[0] is None
    assert scores[-3:] == [max(top.values()) for top in tops[-3:]]
    chunks = [c.choices[0] for c in client.completions.create(prompt=ids, stream=True, **asked)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [t for chunk in chunks for t in chunk.logprobs.tokens] == whole.logprobs.tokens
    only = client.completions.create(prompt=ids, **asked | {"max_tokens": 0})
    assert (only.choices[0].text, only.usage.completion_tokens) == ("in the 12", 0)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"a":' + b"[" * limits.MAX_DEPTH + b"]" * limits.MAX_DEPTH + b"}", "nested more than"),
        (b'{"input_ids":[' + b"1," * limits.MAX_VALUES + b"1,1]}", "values"),
        (b'{"a":[' + b"[]," * limits.MAX_KEYS_AND_CONTAINERS + b"[]]}", "keys, lists and objects"),
        (b'{"text":"\\\\\\"' + b"[," * limits.MAX_VALUES + b'"}', "cannot fit the context"),
        (b'{"text":"a","rid":"' + b"r" * 257 + b'"}', "length <= 256"),
    ],
    ids=["depth", "values", "containers", "marks in a string", "rid"],
)
def test_a_body_past_a_limit_is_refused_by_it(server, body, cause):
    with server.open("/generate", body) as response:
        assert response.status == 400 and cause in json.load(response)["error"]["message"]


def test_a_models_own_defaults_and_overrides_apply(talker, tmp_path):
    for path in talker.path.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    (tmp_path / "generation_config.json").write_text('{"top_k": 1, "temperature": 0.7}')
    (tmp_path / "own.jinja").write_text("{{ messages[0].content }}\r\n!\r\n", "utf-8-sig")
    flags = ["--json-model-override-args", '{"max_position_embeddings": 99}']
    flags += ["--chat-template", tmp_path / "own.jinja", "--incremental-streaming-output"]
    with Server(tmp_path, *flags) as server:
        assert server.ready().call("/v1/models")["data"][0]["max_model_len"] == 99
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9, "seed": 1}
        usual, free = (
            server.call("/v1/chat/completions", body | more)["choices"][0]["message"]["content"]
            for more in ({}, {"top_k": -1})
        )
        body = {"text": "Hi\n!", "sampling_params": greedy(9), "stream": True}
        chunks = list(events(server.open("/generate", body)))
        assert usual == "".join(chunk["text"] for chunk in chunks) != free
        assert sum(len(chunk["output_ids"]) for chunk in chunks) == 9
