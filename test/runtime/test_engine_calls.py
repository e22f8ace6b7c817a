import asyncio
import warnings
from pathlib import Path

import numpy as np
import pytest
from oracle import greedy, is_clean, within_seconds

from runtime import Engine, RequestError
from runtime.api import generate
from runtime.frontend import limits
from runtime.text import tokenizer

# It runs for minutes unless it is aborted.
ENDLESS = {"input_ids": [[1]] * 4000, "sampling_params": greedy(200)}


@pytest.fixture(scope="module")
def engine(talker):
    with Engine(talker.path, device="cpu", log_level="warning", tp_size=np.int64(1)) as engine:
        yield engine


def test_a_prompt_can_be_given_under_sglangs_names(engine):
    expected = engine.generate("Hi", greedy(4))["output_ids"]
    with warnings.catch_warnings(action="error"):
        assert engine.generate(prompt="Hi", sampling_params=greedy(4))["output_ids"] == expected
        assert engine.generate(None, greedy(4), [1, 2], lora_path=None)["output_ids"]
    with pytest.warns(UserWarning, match="prompt is ignored"):
        assert engine.generate("Hi", greedy(4), prompt="Other")["output_ids"] == expected


def test_a_misspelt_keyword_warns_at_the_callers_line_and_the_call_runs(engine):
    with pytest.warns(UserWarning, match="'sampling_param' .*mean 'sampling_params'") as caught:
        assert engine.generate("Hi", sampling_param={"max_new_tokens": 1})["output_ids"]
    assert [warning.filename for warning in caught] == [__file__]


def test_numpy_ids_and_numbers_mean_what_pythons_do(engine):
    ids = np.array([[1, 2, 3], [4, 5, 6]], np.int32)
    plain = {"max_new_tokens": 3, "temperature": 0.5, "sampling_seed": 7, "logit_bias": {5: 2.0}}
    typed = {"max_new_tokens": np.int64(3), "temperature": np.float64(0.5)}
    typed |= {"sampling_seed": np.uint8(7), "logit_bias": {np.int64(5): np.float32(2)}}

    def outputs(input_ids, params):
        return [one["output_ids"] for one in engine.generate(None, params, input_ids)]

    expected = outputs(ids.tolist(), plain)
    for form in (ids, list(ids), [list(row) for row in ids]):
        assert outputs(form, typed) == expected
    assert len(engine.generate(np.array(["a", "b"]), greedy(1))) == 2
    with pytest.raises(RequestError, match="cannot be written as JSON"):
        engine.generate("Hi", {"temperature": np.float32("nan")})
    with pytest.raises(RequestError, match="input_ids"):
        engine.generate(input_ids=np.array([1.5]))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input_ids": [[1], [2], [9999]]}, "input_ids"),
        ({"text": ["a", "b", "long " * 50_000]}, "text"),
        ({"text": ["a"] * 3, "sampling_params": [{}, {}, {"top_p": 2}]}, "sampling_params.top_p"),
        ({"text": ["a"] * 3, "sampling_params": [{}, {}, {"regex": "("}]}, "sampling_params.regex"),
        ({"text": ["a"] * 3, "top_logprobs_num": [1, 1, -1]}, "top_logprobs_num"),
    ],
)
def test_an_error_in_a_batch_names_the_item(engine, fields, param):
    with pytest.raises(RequestError, match=r"\(item 2 of the batch\)$") as refusal:
        engine.generate(**fields)
    assert (refusal.value.param, refusal.value.item) == (param, 2)


def test_a_call_may_pass_every_cap_of_http(engine, monkeypatch):
    assert len(engine.generate(["Hi"] * 8193, greedy(1))) == 8193
    assert engine.get_server_info()["max_queued_requests"] > 2**30
    for name in ("MAX_PROMPT_LOGPROBS", "MAX_OUTPUT_LOGPROBS", "MAX_CALL_BIASES"):
        monkeypatch.setattr(limits, name, 0)
    monkeypatch.setattr(tokenizer, "MAX_CALL_TOKENS", 0)
    monkeypatch.setattr(generate, "MAX_GRAMMARS", 0)
    params = {"max_new_tokens": 2, "regex": "a", "logit_bias": {5: 1}}
    assert (
        engine.generate("Hi you", params, return_logprob=True, logprob_start_len=0)["text"] == "a"
    )


def test_the_progress_bar_counts_requests_only_when_asked(engine, capsys):
    engine.generate(["a"] * 3, greedy(2))
    assert capsys.readouterr().err == ""
    engine.generate(["a"] * 3, greedy(2) | {"n": 2}, progress=True)
    shown = capsys.readouterr()
    assert "6/6 requests" in shown.err and shown.out == ""


def test_async_calls_run_together_and_give_the_same_answers(engine):
    prompts = ["a", "Hi", "Well?"]
    expected = [one["output_ids"] for one in engine.generate(prompts, greedy(5))]

    async def streamed(prompt):
        chunks = await engine.async_generate(prompt=prompt, sampling_params=greedy(5), stream=True)
        return [chunk async for chunk in chunks][-1]

    async def main():
        for call in (streamed, lambda prompt: engine.async_generate(prompt, greedy(5))):
            answers = await asyncio.gather(*map(call, prompts))
            assert [one["output_ids"] for one in answers] == expected
        with pytest.raises(RequestError, match=r"outside the vocabulary, 0 to \d+$"):
            await engine.async_generate(input_ids=[9999], stream=True)

    asyncio.run(main())


@pytest.mark.parametrize("how", ["cancel", "close", "close unread"])
def test_leaving_an_async_call_aborts_it(engine, how):
    async def main():
        if how == "cancel":
            call = asyncio.create_task(engine.async_generate(**ENDLESS))
            await asyncio.to_thread(within_seconds, 20, lambda: not is_clean(engine.server_info()))
            call.cancel()
        else:
            call = await engine.async_generate(**ENDLESS, stream=True)
            if how == "close":
                await anext(call)
            await call.aclose()
        await asyncio.to_thread(within_seconds, 20, lambda: is_clean(engine.server_info()))

    asyncio.run(main())


def test_a_profile_is_written_where_it_was_asked(engine, tmp_path):
    engine.start_profile(output_dir=tmp_path)
    engine.generate("Hi", greedy(2))
    (trace,) = map(Path, engine.stop_profile()["traces"])
    assert trace.parent == tmp_path and trace.stat().st_size > 1000
