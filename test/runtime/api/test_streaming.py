"""A large call's stream, in this process, where the event loop's turns can be counted."""

import asyncio
import json
from itertools import groupby
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from aiohttp.test_utils import make_mocked_request

from runtime.api import block_call, http
from runtime.api.completions import prepare_completion
from runtime.api.generate import PROMPTS_PER_TURN, prepare_generate
from runtime.api.messages_output import MessageCall
from runtime.api.responses_output import ResponseCall
from runtime.frontend.generation import Generation, Job
from scheduler.requests import Progress

PROMPTS = 500
FRONT_END = SimpleNamespace(
    tokenizer=None,
    model_name="any",
    caps_calls=True,
    flags=SimpleNamespace(incremental_streaming_output=False),
    config=SimpleNamespace(target=SimpleNamespace(spec=SimpleNamespace(sampling_defaults={}))),
)


class CountedGeneration(Generation):
    reads = 0

    def __getattribute__(self, name):
        CountedGeneration.reads += name == "token_ids"
        return super().__getattribute__(name)


async def mark_turns(timeline):
    while True:
        timeline.append(None)
        await asyncio.sleep(0)


def stream_finished_call():
    """The stream's events, with a None wherever another task had a turn."""
    timeline = []

    async def run():
        options = {"continuous_usage_stats": True}
        body = {"prompt": [[1, 2, 3]] * PROMPTS, "n": 2, "stream": True, "stream_options": options}
        call, job = await prepare_completion(FRONT_END, body), Job()
        for request in call.requests:
            for choice in range(2):
                one = CountedGeneration(job, 0, None, request, None)
                cached_tokens = 2 + choice
                one.end(one.add(Progress(0, 7, None, "length", cached_tokens, 0, None)))
        request = make_mocked_request("POST", "/")
        request.writer.write = AsyncMock(side_effect=lambda e: timeline.append(json.loads(e[6:])))
        other = asyncio.ensure_future(mark_turns(timeline))
        await http._stream(request, call, job)
        other.cancel()

    CountedGeneration.reads = 0
    asyncio.run(run())
    return timeline


def test_usage_in_every_chunk_takes_linear_work():
    events = [event for event in stream_finished_call() if event]
    assert [event["choices"][0]["index"] for event in events] == list(range(2 * PROMPTS))
    assert events[-1]["usage"] == {
        "prompt_tokens": 3 * PROMPTS,
        "completion_tokens": 2 * PROMPTS,
        "total_tokens": 5 * PROMPTS,
        "prompt_tokens_details": {"cached_tokens": 2 * PROMPTS},
    }
    assert CountedGeneration.reads <= 5 * len(events)


def test_a_stream_with_a_backlog_lets_other_clients_run():
    runs = [len([*run]) for is_event, run in groupby(stream_finished_call(), bool) if is_event]
    assert max(runs) <= http.EVENTS_PER_TURN < sum(runs)


def test_parsing_a_batch_lets_other_clients_run():
    async def run():
        other = asyncio.ensure_future(mark_turns(turns))
        call = await prepare_generate(FRONT_END, {"input_ids": [[i] for i in range(4096)]})
        other.cancel()
        return call

    turns = []
    assert [one.prompt_ids for one in asyncio.run(run()).requests] == [[i] for i in range(4096)]
    assert len(turns) >= 4096 // PROMPTS_PER_TURN


@pytest.mark.parametrize(
    ("api", "extras", "types"),
    [
        (MessageCall, (), ["message_start", "ping", "ping"]),
        (ResponseCall, ({}, {}), ["response.created", *["response.in_progress"] * 3]),
    ],
)
def test_a_stream_with_nothing_to_say_is_kept_alive(monkeypatch, api, extras, types):
    monkeypatch.setattr(block_call, "KEEP_ALIVE_SECONDS", 0.001)

    async def run():
        call, job = await prepare_completion(FRONT_END, {"prompt": [1], "stream": True}), Job()
        call.new_parser = None
        generation = Generation(job, 0, None, call.requests[0], None)
        chunks = api(call, "any", *extras).chunks(job)
        assert [(await anext(chunks))["type"] for _ in types] == types
        generation.end(generation.add(Progress(0, 7, None, "length", 0, 0, None)))
        assert [event["type"] async for event in chunks][-1].endswith(("_stop", ".incomplete"))

    asyncio.run(run())
