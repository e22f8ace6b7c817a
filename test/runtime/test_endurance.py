"""Seeded floods of requests, good and bad, against one server with a draft."""

import asyncio
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import psutil
import pytest
from oracle import greedy, is_clean, within_seconds
from server_process import Server, events

pytestmark = pytest.mark.no_forks  # A fork would start with free heap that could hide a leak.

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
MESSAGE = {"role": "user", "content": "hi"}
ODDITIES = [
    *(None, True, False, 0, 1, -1, 2, 276, 277, 2**31, 2**64, -(2**70), 0.5, -0.0, 1e-46, 1e308),
    *("", " ", "a", "\0", "日本", "{", "(", "<eos>", "\N{REPLACEMENT CHARACTER}", "x" * 2000),
    *([], [[]], [None], [1, "a"], [[1], [2]], [-1], ["a", "b"], {}, {"": {}}, {"1": 1}, {"-1": 1}),
]
SAMPLING = {
    **{"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "n": 2, "stop": ["e", "th"]},
    **{"stop_token_ids": [5], "ignore_eos": True, "no_stop_trim": True, "logit_bias": {"5": 9}},
    **{"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.2, "regex": "[a-f]+"},
    **{"json_schema": {"type": "integer"}, "skip_special_tokens": False},
}
OPENAI = SAMPLING | {
    **{"seed": 1, "min_tokens": 1, "stream": True, "stream_options": {"include_usage": True}},
    **{"response_format": {"type": "json_object"}, "logprob_token_ids": [1], "model": "m"},
    **{"vllm_xargs": {"diffusion_seed_canvas": [1]}, "rid": "r"},
}
CHAT = OPENAI | {
    **{"logprobs": True, "top_logprobs": 2, "tools": [TOOL], "tool_choice": "required"},
    **{"chat_template_kwargs": {"a": 1}, "continue_final_message": True},
    "messages": [MESSAGE, {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}],
}
NATIVE = {
    **{"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2, "stream": True},
    **{"token_ids_logprob": [1], "routed_dp_rank": 0, "text": ["a", "b"], "input_ids": [1]},
    "sampling_params": {"max_new_tokens": 3, "regex": "a+", "logit_bias": {"5": 9}, "n": 2},
}
# Each route's smallest body, and values that are right for its other fields.
ROUTES = {
    "/v1/completions": ({"prompt": "a b", "max_tokens": 3}, OPENAI | {"echo": True, "logprobs": 2}),
    "/v1/chat/completions": ({"messages": [MESSAGE], "max_tokens": 3}, CHAT),
    "/generate": ({"text": "a b", "sampling_params": {"max_new_tokens": 3}}, NATIVE),
    "/tokenize": ({"prompt": "a"}, {"add_special_tokens": False}),
    "/detokenize": ({"tokens": [1]}, {"skip_special_tokens": False}),
}


@pytest.fixture(scope="module")
def server(talker):
    flags = ["--context-length", 200, "--max-total-tokens", 1024, "--chunked-prefill-size", 256]
    flags += ["--speculative-algorithm", "STANDALONE", "--speculative-num-steps", 1]
    flags += ["--speculative-draft-model-path", talker.path, "--dtype", "float32"]
    with Server(talker.path, *flags, "--page-size", 4, "--reasoning-parser", "auto") as process:
        yield process.ready()


def spoiled(rng, value):
    """`value`, with one part of it replaced."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.2:
        return rng.choice(ODDITIES)
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = spoiled(rng, value[key])
    return copy


def flood(server, send, count, concurrency):
    async def run():
        todo = iter(range(count))
        async with aiohttp.ClientSession(server.url) as session:

            async def worker():
                return [await send(session, random.Random(index)) for index in todo]

            done = await asyncio.gather(*(worker() for _ in range(concurrency)))
        return Counter(outcome for own in done for outcome in own)

    return asyncio.run(run())


def test_any_body_gets_a_2xx_or_a_4xx_and_leaves_a_neighbour_unchanged(server):
    neighbour = {"text": "once", "sampling_params": greedy(190), "stream": True}
    expected = list(events(server.open("/generate", neighbour)))[-1]["output_ids"]

    flooding = True

    def accompany():
        outputs = []
        while flooding:
            outputs.append(list(events(server.open("/generate", neighbour)))[-1]["output_ids"])
        return outputs

    async def send(session, rng):
        path = rng.choice([*ROUTES, *list(ROUTES)[:3] * 3])
        body, extras = ROUTES[path]
        body = body | dict(rng.sample(list(extras.items()), rng.randint(0, min(len(extras), 5))))
        for _ in range(rng.choice([0, 1, 1, 2])):
            body = spoiled(rng, body)
        async with session.post(path, json=body) as response:
            text = await response.text()
        assert response.status < 500 and '"server_error"' not in text, (path, body, text)
        return response.status

    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(accompany)
        try:
            outcomes = flood(server, send, 1500, 16)
        finally:
            flooding = False
    assert outcomes.keys() == {200, 400} and min(outcomes.values()) > 300
    assert beside.result() and all(output == expected for output in beside.result())
    assert "Traceback" not in server.log


def test_streamed_text_and_stops_equal_the_unstreamed_result(server):
    async def send(session, rng):
        stops = ["".join(rng.choices("\N{REPLACEMENT CHARACTER}eth{", k=2)) for _ in range(3)]
        body = {"prompt": "a", "max_tokens": 20, "seed": rng.randrange(99), "stop": stops}
        async with session.post("/v1/completions", json=body) as response:
            (whole,) = (await response.json())["choices"]
        async with session.post("/v1/completions", json=body | {"stream": True}) as response:
            lines = (await response.read()).splitlines(keepends=True)
        chunks = [event["choices"][0] for event in events(lines)]
        assert "".join(chunk["text"] for chunk in chunks) == whole["text"]
        assert chunks[-1]["matched_stop"] == whole["matched_stop"]
        return whole["finish_reason"]

    assert flood(server, send, 60, 16).keys() == {"stop", "length"}


def test_5000_mixed_requests_with_aborts_and_disconnects_leak_nothing(server):
    async def send(session, rng):
        fate = rng.choice(["whole", "whole", "stream", "abort", "disconnect", "give up"])
        extras = dict(rng.sample(list(SAMPLING.items()), 1))
        prompt = [rng.randrange(3)] * rng.randint(0, 40) + rng.choices(range(256), k=3)
        count = rng.randint(1, 3) if fate in ("whole", "stream") else 150
        body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": count, **extras}}
        body |= {"stream": fate not in ("whole", "give up"), "rid": str(rng.random())}
        body |= {"return_logprob": rng.random() < 0.2, "logprob_start_len": len(prompt) - 3}
        try:
            async with asyncio.timeout(rng.random() / 20 if fate == "give up" else None):
                async with session.post("/generate", json=body) as response:
                    assert response.status == 200
                    if fate == "abort":
                        await session.post("/abort_request", json={"rid": body["rid"]})
                    if fate == "disconnect":
                        await response.content.readline()
                        response.close()
                    else:
                        assert b'"error"' not in await response.read()
        except TimeoutError:
            pass
        return fate

    def settled_memory():
        within_seconds(60, lambda: is_clean(server.call("/server_info")))
        processes = [psutil.Process(server.process.pid), *server.ranks]
        return [process.memory_info().rss / 2**20 for process in processes]

    flood(server, send, 1000, 64)
    before = settled_memory()
    assert len(flood(server, send, 4000, 64)) == 5
    growth = [after - start for start, after in zip(before, settled_memory(), strict=True)]
    print(f"MiB after 1,000 requests: {before}; growth over 4,000 more: {growth}")
    assert max(growth) < 8
    assert "Traceback" not in server.log
