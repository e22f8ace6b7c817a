"""A real server with real weights, through the official client and plain HTTP."""

import json
import socket
from urllib.parse import urlsplit

import openai
import pytest
import torch
from oracle import generate, greedy, half_precision_errors, is_clean, within_seconds
from server_process import SMOLLM, Server, events

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ENDLESS = {"max_tokens": 900, "ignore_eos": True}


@pytest.fixture(scope="module")
def server():
    with Server(SMOLLM, "--context-length", 2048, "--max-total-tokens", 1024) as process:
        yield process.ready()


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def chat(client, messages=QUESTION, **options):
    options = {"temperature": 0, "max_tokens": 16} | options
    return client.chat.completions.create(model=SMOLLM, messages=messages, **options)


def complete(client, prompt="The capital of France is", **options):
    options = {"temperature": 0, "max_tokens": 8} | options
    return client.completions.create(model=SMOLLM, prompt=prompt, **options)


def wait_until_clean(server):
    within_seconds(20, lambda: is_clean(server.call("/server_info")))


def test_a_chat_is_answered_and_ends_by_itself(client, smollm_tokenizer):
    answer = chat(client)
    assert answer.choices[0].message.content == "The capital of France is Paris."
    assert answer.choices[0].finish_reason == "stop"
    prompt = smollm_tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True).input_ids
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), 8)
    assert [model.id for model in client.models.list()] == [SMOLLM]


@pytest.mark.gpu
def test_bf16_logprobs_are_within_twice_the_error_of_transformers(server, smollm, smollm_tokenizer):
    texts = ["The capital of France is", "def fibonacci(n):", "Once upon a time, " * 40, "1, 2, 3,"]
    prompts = smollm_tokenizer(texts).input_ids
    results = generate(server, prompts, 64)
    info = server.call("/server_info")
    resolved = [info[name] for name in ("dtype", "graph_backend", "attention_backend")]
    assert resolved == ["bfloat16", "cuda", "flashinfer"] and info["capture_plans"][0]["replays"]
    half = type(smollm).from_pretrained(SMOLLM, dtype=torch.bfloat16).cuda()
    ours, theirs = half_precision_errors(smollm, half, prompts, results)
    print([result["text"] for result in results])
    print(f"error: mean {ours.mean():.4f}, max {ours.max():.4f}")
    print(f"transformers' error: mean {theirs.mean():.4f}, max {theirs.max():.4f}")
    assert ours.mean() <= 2 * theirs.mean() and ours.max() <= 2 * theirs.max()


def test_a_streamed_chat_equals_the_unstreamed_one(server, client):
    messages = [{"role": "user", "content": [{"type": "text", "text": "Repeat: 日本語 🙂🙂"}]}]
    options = {"temperature": 0.9, "seed": 3, "n": 2, "logprobs": True, "top_logprobs": 5}
    server.open("/flush_cache?timeout=20")
    whole = chat(client, messages, **options)
    server.open("/flush_cache?timeout=20")
    *chunks, last = chat(
        client, messages, stream=True, stream_options={"include_usage": True}, **options
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {chunk.object for chunk in chunks} == {"chat.completion.chunk"}
    assert chunks[-1].metadata == whole.metadata == {"weight_version": "default"}
    for choice in whole.choices:
        opening, *parts = [
            chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index
        ]
        assert opening.delta.role == "assistant"
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [
            choice.finish_reason
        ]
        tokens = choice.logprobs.content
        assert [t.token for part in parts for t in part.logprobs.content] == [
            t.token for t in tokens
        ]
        assert all(len({other.token for other in token.top_logprobs}) == 5 for token in tokens)
        raw = b"".join(bytes(token.bytes) for token in tokens).removesuffix(b"<|im_end|>")
        assert raw.decode(errors="replace") == choice.message.content
    assert whole.choices[0].message.content != whole.choices[1].message.content


def test_the_clients_stream_helper_assembles_every_choice(client):
    options = {"n": 3, "logprobs": True, "top_p": 0, "max_tokens": 3}
    with client.chat.completions.stream(model=SMOLLM, messages=QUESTION, **options) as stream:
        stream.until_done()
        choices = stream.current_completion_snapshot.choices
    tokens = [[token.token for token in choice.logprobs.content] for choice in choices]
    assert tokens == [["The", " capital", " of"]] * 3


def test_completions_take_batches_of_text_or_ids(client, smollm_tokenizer):
    texts = ["The capital of France is", "1, 2, 3, 4,"]
    by_text = complete(client, texts, n=2, max_tokens=2)
    assert [(c.index, c.text) for c in by_text.choices] == list(
        enumerate([" Paris."] * 2 + [" 5"] * 2)
    )
    by_ids = complete(client, smollm_tokenizer(texts).input_ids, max_tokens=2)
    assert [choice.text for choice in by_ids.choices] == [" Paris.", " 5"]
    assert by_text.usage.prompt_tokens == by_ids.usage.prompt_tokens


def test_completion_logprobs_include_the_requested_ids(client, smollm_tokenizer):
    (unlikely,) = smollm_tokenizer(" banana").input_ids
    answer = complete(
        client, max_tokens=2, logprobs=1, extra_body={"logprob_token_ids": [unlikely]}
    )
    logprobs = answer.choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == ([" Paris", "."], [0, 6])
    assert list(logprobs.top_logprobs[0]) == [" Paris", " banana"]
    assert logprobs.top_logprobs[0][" Paris"] == logprobs.token_logprobs[0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_is_cut_even_inside_a_token(server, client, stream):
    answer = complete(client, "1, 2, 3,", stop=["5, 6", "never"], stream=stream, max_tokens=900)
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    assert "".join(choice.text for choice in choices) == " 4, "
    assert choices[-1].finish_reason == "stop"
    assert complete(client, stop="ri").choices[0].text == " Pa"
    wait_until_clean(server)


def test_min_tokens_and_ignore_eos_hold_off_the_end(client):
    assert chat(client, extra_body={"min_tokens": 12}).usage.completion_tokens > 12
    answer = chat(client, extra_body={"ignore_eos": True})
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (16, "length")


def test_generate_streams_cumulatively_and_keeps_the_stop_token(server, smollm_tokenizer):
    (period,) = smollm_tokenizer(".").input_ids
    params = {"temperature": 0, "stop_token_ids": [period]}
    body = {"text": "The capital of France is", "rid": "r1", "sampling_params": params}
    whole = server.call("/generate", body | {"return_logprob": True, "lora_path": None})
    assert (whole["text"], whole["output_ids"][1:]) == (" Paris", [period])
    meta = whole["meta_info"]
    assert (meta["id"], meta["finish_reason"]) == ("r1", {"type": "stop", "matched": period})
    assert [entry[1:] for entry in meta["output_token_logprobs"]] == [
        [i, None] for i in whole["output_ids"]
    ]

    *earlier, last = events(server.open("/generate", body | {"stream": True}))
    assert (last["text"], last["output_ids"]) == (whole["text"], whole["output_ids"])
    for chunk in earlier:
        assert (
            last["text"].startswith(chunk["text"]) and chunk["meta_info"]["finish_reason"] is None
        )
    params["no_stop_trim"] = True
    assert server.call("/generate", body)["text"] == " Paris."


def test_the_cache_is_flushed_only_when_idle_and_a_request_can_be_aborted(server):
    def cached():
        return server.generate(text="word " * 40, sampling_params=greedy(1))["meta_info"][
            "cached_tokens"
        ]

    assert (cached(), cached()) == (0, 32)
    body = {"text": "Hi", "rid": "long", "stream": True, "sampling_params": greedy(1000)}
    stream = events(server.open("/generate", body))
    next(stream)
    assert server.open("/flush_cache").status == 400
    assert server.open("/abort_request", {"rid": "long"}).status == 200
    assert list(stream)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    assert server.open("/flush_cache", b"").status == 200
    assert cached() == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_pages(server, stream):
    def running():
        (state,) = server.call("/server_info")["internal_states"]
        return state["num_running_reqs"]

    address = urlsplit(server.url)
    body = json.dumps({"prompt": "Hi", "n": 64, "stream": stream, **ENDLESS})
    with socket.create_connection((address.hostname, address.port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        within_seconds(60, running)
    wait_until_clean(server)


CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BAD_REQUESTS = [
    (CHAT, b'{"messages": [', None, "not a valid JSON"),
    (CHAT, b'{"messages": "\xff"}', None, "not a valid JSON"),
    (CHAT, b'{"a":' + b"[" * 100_000, None, "nested more than"),
    (CHAT, [], None, "not a valid JSON object"),
    (CHAT, {}, "messages", "missing"),
    (CHAT, {"messages": []}, "messages", "length"),
    (CHAT, {"messages": [{"content": "x"}]}, "messages[0].role", "missing"),
    (
        CHAT,
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        "messages[0].content[0]",
        "image_url",
    ),
    (CHAT, {"messages": QUESTION, "temperature": "hot"}, "temperature", "got `str`"),
    (CHAT, {"messages": QUESTION, "top_p": 2}, "top_p", "<= 1"),
    (
        CHAT,
        {"messages": QUESTION, "max_completion_tokens": 10**30},
        "max_completion_tokens",
        "do not fit",
    ),
    (CHAT, {"messages": QUESTION, "echo": True}, "echo", "not supported here"),
    (COMPLETIONS, {"prompt": ""}, "prompt", "empty"),
    (COMPLETIONS, {"prompt": [1, "a"]}, "prompt", "only ids"),
    (COMPLETIONS, {"prompt": [[1], [49152]], "stream": True}, "prompt", "outside the vocabulary"),
    (COMPLETIONS, {"prompt": "x" * 10**7}, "prompt", "context length"),
    (COMPLETIONS, {"prompt": [1] * 3000, "stream": True}, "prompt", "no room"),
    (COMPLETIONS, {"prompt": "a", "max_tokens": 1500}, "max_tokens", "the whole KV pool is 1024"),
    (COMPLETIONS, {"prompt": "a", "min_tokens": 9, "max_tokens": 8}, "min_tokens", "exceeds"),
    (COMPLETIONS, {"prompt": ["a"] * 100, "n": 100}, "prompt", "8192 allowed"),
    (COMPLETIONS, {"prompt": "a", "prompt_logprobs": 0}, "prompt_logprobs", "not supported"),
    ("/generate", {"text": "a", "temperature": 0}, "temperature", "belong in sampling_params"),
    (COMPLETIONS, {"prompt": "a", "diffusion_read_only": 1}, "diffusion_read_only", "vllm_xargs"),
    ("/generate", {"input_ids": [-1]}, "input_ids", "outside the vocabulary"),
    ("/generate", {"text": "a", "input_ids": [1]}, "text", "exactly one"),
    ("/generate", {"text": ["a"], "sampling_params": [{}, {}]}, "sampling_params", "2 entries"),
    (
        "/generate",
        {"text": "a", "sampling_params": {"max_tokens": 1}},
        "sampling_params.max_tokens",
        "unknown",
    ),
    (
        "/generate",
        {"text": "a", "sampling_params": {"stop_token_ids": [2**70]}},
        "sampling_params.stop_token_ids",
        "outside",
    ),
    (
        "/generate",
        {"text": "a", "return_logprob": True, "token_ids_logprob": [10**6]},
        "token_ids_logprob",
        "outside",
    ),
    ("/generate", {"text": "a", "routed_dp_rank": 1}, "routed_dp_rank", "below 1"),
    ("/abort_request", {}, "rid", "abort_all"),
    ("/flush_cache?timeout=soon", None, "timeout", "seconds"),
]


@pytest.mark.parametrize(
    ("path", "body", "field", "cause"), BAD_REQUESTS, ids=range(len(BAD_REQUESTS))
)
def test_bad_input_gets_a_400_that_names_the_field(server, path, body, field, cause):
    response = server.open(path, body)
    error = json.load(response)["error"]
    assert (response.status, error["type"], error["param"]) == (400, "invalid_request_error", field)
    assert cause in error["message"]


def test_bad_input_does_not_disturb_a_running_stream(server, client):
    expected = complete(client, "1, 2, 3,", max_tokens=40).choices[0].text
    stream = complete(client, "1, 2, 3,", max_tokens=40, stream=True)
    for path, body, *_ in BAD_REQUESTS:
        assert server.open(path, body).status == 400
    assert "".join(chunk.choices[0].text for chunk in stream) == expected
    assert server.open("/health").status == 200
    assert "Traceback" not in server.log
