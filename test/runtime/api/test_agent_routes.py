"""The Responses and Messages routes through the official SDKs, from ranks that emit scripts."""

import asyncio
import json
import re
from typing import Literal

import agents
import anthropic
import openai
import pydantic
import pytest
from rank_patch import patched_ranks
from scripted_ranks import SCRIPTED
from server_process import Client, Server

KEY = "secret"
CONTEXT = 1024
TEMPLATE = """\
{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}\
{% for m in messages %}{% if m.role == 'system' and not loop.first %}\
{{ raise_exception('the system message comes first') }}{% endif %}{{ m.role }}:\
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
{% for call in m.tool_calls or [] %}<tool_call>{"name": "{{ call.function.name }}", \
"arguments": {{ call.function.arguments | tojson }}}</tool_call>{% endfor %}<eos>{% endfor %}\
{% if add_generation_prompt %}assistant:{% if enable_thinking is false %}</think>{% endif %}\
{% endif %}"""


def written(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>{call}</tool_call>"


CALLS, ANSWER, CODEX_CALLS, EMPTY, BREAKS = range(1, 6)
SCRIPTS = {
    CALLS: f"<think>Where?</think>On it.{written('look', at='日本')}{written('wait')}<eos>",
    ANSWER: "<think>Done.</think>It is sunny.<eos>",
    CODEX_CALLS: f"{written('sky__look', at='home')}So{written('patch', input='+ é')}<eos>",
    EMPTY: "<eos>",
    BREAKS: "a\u2028b\u2029c\x85d<eos>",
}
PLACE = {
    "type": "object",
    "properties": {"at": {"enum": ["日本", "home"]}},
    "required": ["at"],
    "additionalProperties": False,
}
SCHEMAS = {"look": PLACE, "wait": {"type": "object", "properties": {}}}
FUNCTIONS = [{"type": "function", "name": n, "parameters": s} for n, s in SCHEMAS.items()]
TOOLS = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
QUESTION = [{"role": "user", "content": "How is the weather over there?"}]
VALID = {
    "/v1/responses": {"input": QUESTION, "max_output_tokens": 4},
    "/v1/messages": {"messages": QUESTION, "max_tokens": 4},
}


@pytest.fixture(scope="module")
def server(talker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    (folder / "template.jinja").write_text(TEMPLATE)
    scripts = {seed: talker.tokenizer.encode(text) for seed, text in SCRIPTS.items()}
    flags = ["--reasoning-parser", "qwen3", "--device", "cpu", "--api-key", KEY]
    flags += ["--chat-template", folder / "template.jinja"]
    environment = patched_ranks(folder, SCRIPTED.format(scripts=scripts))
    with Server(talker.path, *flags, env=environment) as server:
        server.key = KEY
        yield server.ready()


def connect(sdk, url, key=KEY):
    return sdk(
        base_url=url, api_key=key, max_retries=0, timeout=60, _strict_response_validation=True
    )


@pytest.fixture(scope="module")
def gpt(server):
    return connect(openai.OpenAI, f"{server.url}/v1")


@pytest.fixture(scope="module")
def claude(server):
    return connect(anthropic.Anthropic, server.url)


def without_ids(models):
    ids = {"id", "call_id", "parsed_arguments", "parsed_output"}
    return [one.model_dump(exclude=ids, exclude_none=True, warnings=False) for one in models]


def respond(gpt, seed, **options):
    """The unstreamed response, once a stream has given the same in every way that clients read."""
    options = {"model": "any", "input": QUESTION, "extra_body": {"seed": seed}} | options
    whole = gpt.responses.create(**options)
    events = list(gpt.responses.create(stream=True, **options))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    final = events[-1].response
    assert events[-1].type == f"response.{whole.status}"
    assert without_ids(final.output) == without_ids(whole.output)
    assert final.metadata == whole.metadata == {"weight_version": "default"}
    assert final.usage.output_tokens_details == whole.usage.output_tokens_details
    assert [e.item for e in events if e.type == "response.output_item.done"] == final.output
    for index, item in enumerate(final.output):
        deltas = [e for e in events if e.type.endswith(".delta") and e.output_index == index]
        text = item.content[0].text if hasattr(item, "content") else None
        assert {delta.item_id for delta in deltas} <= {item.id}
        assert "".join(delta.delta for delta in deltas) == getattr(
            item, "arguments", getattr(item, "input", text)
        )
    return whole


def message(claude, seed, **options):
    """The unstreamed message, once the SDK has assembled the same from a stream."""
    options = {"model": "any", "messages": QUESTION, "max_tokens": 32_000} | options
    whole = claude.messages.create(extra_body={"seed": seed}, **options)
    with claude.messages.stream(extra_body={"seed": seed}, **options) as stream:
        final = stream.get_final_message()
    assert without_ids(final.content) == without_ids(whole.content)
    assert (final.stop_reason, final.stop_sequence) == (whole.stop_reason, whole.stop_sequence)
    assert prompt_tokens(final) == prompt_tokens(whole)
    assert final.metadata == whole.metadata == {"weight_version": "default"}
    assert final.usage.output_tokens == whole.usage.output_tokens
    return whole


def prompt_tokens(reply):
    return reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def test_openais_sdk_completes_a_tool_loop(gpt, talker):
    first = respond(gpt, CALLS, tools=FUNCTIONS)
    thought, text, *calls = first.output
    assert (thought.content[0].text, text.content[0].text) == ("Where?", "On it.")
    assert [(c.name, c.arguments) for c in calls] == [("look", '{"at": "日本"}'), ("wait", "{}")]
    assert len({item.id for item in first.output} | {call.call_id for call in calls}) == 6
    thinking = len(talker.tokenizer.encode("<think>Where?</think>"))
    assert first.usage.output_tokens_details.reasoning_tokens == thinking
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "Sun"} for c in calls
    ]
    history = [*QUESTION, *(item.model_dump() for item in first.output), *results]
    options = {"model": "any", "input": history, "tools": FUNCTIONS, "extra_body": {"seed": ANSWER}}
    with gpt.responses.stream(**options) as stream:
        assert stream.get_final_response().output_text == "It is sunny."


def test_anthropics_sdk_completes_a_tool_loop(claude):
    first = message(claude, CALLS, tools=TOOLS, thinking={"type": "adaptive"})
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Where?", "On it.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("look", {"at": "日本"}), ("wait", {})]
    assert thought.signature and calls[0].id != calls[1].id
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Sun"} for call in calls]
    history = [
        *QUESTION,
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    options = {"model": "any", "messages": history, "tools": TOOLS}
    second = claude.beta.messages.create(max_tokens=99, extra_body={"seed": ANSWER}, **options)
    assert (second.content[-1].text, second.stop_reason) == ("It is sunny.", "end_turn")
    assert claude.messages.count_tokens(**options).input_tokens == prompt_tokens(second)


@pytest.mark.parametrize("streamed", [False, True])
def test_the_agents_sdk_completes_a_tool_loop(server, streamed):
    agents.set_tracing_disabled(True)
    seen, script = [], {"seed": CALLS}

    @agents.function_tool
    def look(at: str) -> str:
        seen.append(at)
        return "Sun"

    @agents.function_tool
    def wait() -> str:
        script["seed"] = ANSWER
        agent.model_settings = agents.ModelSettings(extra_body=script)
        return "Done"

    async def run():
        async with connect(openai.AsyncOpenAI, f"{server.url}/v1") as client:
            agent.model = agents.OpenAIResponsesModel("any", client)
            if not streamed:
                return await agents.Runner.run(agent, "Weather?")
            result = agents.Runner.run_streamed(agent, "Weather?")
            async for _ in result.stream_events():
                pass
            return result

    settings = agents.ModelSettings(extra_body=script)
    agent = agents.Agent("forecaster", tools=[look, wait], model_settings=settings)
    result = asyncio.run(run())
    assert (seen, result.final_output, len(result.raw_responses)) == (["日本"], "It is sunny.", 2)


def chat_turns(gpt, claude, seed):
    history = [{"role": "system", "content": "Be kind."}, *QUESTION]
    options = {"model": "any", "messages": history, "max_tokens": 200}
    options["tools"] = [{"type": "function", "function": function} for function in FUNCTIONS]
    first = gpt.chat.completions.create(seed=CALLS, **options)
    history.append((reply := first.choices[0].message).model_dump())
    history += [{"role": "tool", "tool_call_id": c.id, "content": "Sun"} for c in reply.tool_calls]
    second = gpt.chat.completions.create(seed=seed, stop=" ", **options | {"max_tokens": 12})
    usage, text = second.usage, second.choices[0].message.content
    counts = first.usage.prompt_tokens, usage.prompt_tokens, usage.completion_tokens
    return (*counts, text), usage.prompt_tokens_details.cached_tokens


def response_turns(gpt, claude, seed):
    history = [*QUESTION]
    options = {"model": "any", "instructions": "Be kind.", "input": history, "tools": FUNCTIONS}
    first = gpt.responses.create(extra_body={"seed": CALLS}, **options)
    history += first.output
    history += [
        {"type": "function_call_output", "call_id": call.call_id, "output": "Sun"}
        for call in first.output[2:]
    ]
    extra = {"seed": seed, "stop": " "}
    second = gpt.responses.create(extra_body=extra, max_output_tokens=12, **options)
    counts = first.usage.input_tokens, second.usage.input_tokens, second.usage.output_tokens
    return (*counts, second.output_text), second.usage.input_tokens_details.cached_tokens


def message_turns(gpt, claude, seed):
    history = [*QUESTION]
    options = {"model": "any", "system": "Be kind.", "messages": history, "tools": TOOLS}
    first = claude.messages.create(extra_body={"seed": CALLS}, max_tokens=200, **options)
    calls = first.content[2:]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Sun"} for call in calls]
    history += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    options |= {"max_tokens": 12, "stop_sequences": [" "]}
    second = claude.messages.create(extra_body={"seed": seed}, **options)
    counts = prompt_tokens(first), prompt_tokens(second), second.usage.output_tokens
    return (*counts, second.content[-1].text), second.usage.cache_read_input_tokens


def test_a_conversation_is_the_same_on_all_three_routes(server, gpt, claude):
    """The second turn is the model's own, so it depends on every token of the prompt."""
    routes, page = (chat_turns, response_turns, message_turns), 16
    outcomes = []
    for turns in routes:
        assert server.open("/flush_cache?timeout=10", {}).status == 200
        outcome, cached = turns(gpt, claude, seed=77)
        assert cached >= outcome[0] // page * page > 0
        outcomes.append(outcome)
    assert outcomes == [outcomes[0]] * 3 and outcomes[0][-1]
    # Only equal tokens can hit the pages that another route left.
    for turns in routes[:2]:
        assert turns(gpt, claude, seed=77)[1] == (outcomes[0][1] - 1) // page * page


def test_codexs_tools_come_back_under_their_own_names(gpt):
    tools = [
        {"type": "namespace", "name": "sky", "description": "", "tools": FUNCTIONS},
        {"type": "custom", "name": "patch"},
        {"type": "web_search"},
    ]
    extras = {"store": True, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k"}
    answer = respond(gpt, CODEX_CALLS, tools=tools, **extras)
    look, between, patch = answer.output
    assert between.content[0].text == "So"
    assert (look.type, look.namespace, look.name) == ("function_call", "sky", "look")
    assert (patch.type, patch.namespace, patch.input) == ("custom_tool_call", None, "+ é")
    assert [tool.type for tool in answer.tools] == ["namespace", "custom", "web_search"]


def test_the_reason_for_stopping_is_reported(gpt, claude):
    cut = respond(gpt, ANSWER, max_output_tokens=10)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in cut.output] == ["completed", "incomplete"]
    assert message(claude, ANSWER, max_tokens=10).stop_reason == "max_tokens"
    stopped = message(claude, ANSWER, stop_sequences=["sun"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "sun")
    assert stopped.content[-1].text == "It is "


def test_an_empty_reply_can_be_sent_back(gpt, claude):
    output, content = respond(gpt, EMPTY).output, message(claude, EMPTY).content
    reply = {"role": "assistant", "content": content}
    as_items = respond(gpt, EMPTY, input=[*QUESTION, *output, *QUESTION])
    as_blocks = message(claude, EMPTY, messages=[*QUESTION, reply, *QUESTION])
    assert as_items.usage.input_tokens == prompt_tokens(as_blocks)
    assert message(claude, EMPTY, messages=[*QUESTION, reply]).content == []


class Place(pydantic.BaseModel, extra="forbid"):
    at: Literal["日本", "home"]


def test_structured_output_and_forced_calls_fit_their_schemas(gpt, claude):
    options = {"model": "any", "input": QUESTION, "reasoning": {"effort": "none"}}
    assert isinstance(gpt.responses.parse(text_format=Place, **options).output_parsed, Place)
    choice = {"type": "function", "name": "look"}
    [call] = respond(gpt, 99, tools=FUNCTIONS, tool_choice=choice, **options).output
    Place.model_validate_json(call.arguments)

    options = {"thinking": {"type": "disabled"}}
    shape = {"format": {"type": "json_schema", "schema": PLACE}}
    [text] = message(claude, 99, output_config=shape, **options).content
    Place.model_validate_json(text.text)
    choice = {"type": "any", "disable_parallel_tool_use": True}
    [use] = message(claude, 99, tools=TOOLS[:1], tool_choice=choice, **options).content
    Place.model_validate(use.input)


def named_events(response):
    """A stream's events, each of which must be a line with its type and a line of data."""
    with response:
        events = response.read().decode().split("\n\n")
    assert events.pop() == ""
    for name, data in map(str.splitlines, events):
        event = json.loads(data.removeprefix("data: "))
        assert name == f"event: {event['type']}"
        yield event


def test_events_come_in_each_apis_order(server):
    def order(path, **fields):
        body = VALID[path] | fields | {"stream": True, "seed": CALLS}
        names = " ".join(event["type"] for event in named_events(server.open(path, body)))
        return re.sub(r"(\S+delta )\1+", r"\1", names.replace("response.", "")).split()

    def item(*names):
        return ["output_item.added", *names, "output_item.done"]

    text = ["content_part.added", "output_text.delta", "output_text.done", "content_part.done"]
    assert order("/v1/responses", tools=FUNCTIONS, max_output_tokens=None) == [
        *("created", "in_progress"),
        *item("reasoning_text.delta", "reasoning_text.done"),
        *item(*text),
        *item("function_call_arguments.delta", "function_call_arguments.done") * 2,
        "completed",
    ]
    blocks = ["content_block_start", "content_block_delta", "content_block_stop"] * 4
    expected = ["message_start", *blocks, "message_delta", "message_stop"]
    assert order("/v1/messages", tools=TOOLS, max_tokens=200) == expected


def test_unicodes_line_breaks_do_not_split_an_event(server):
    body = {"input": "Hi", "stream": True, "seed": BREAKS}
    [reply] = [*named_events(server.open("/v1/responses", body))][-1]["response"]["output"]
    assert reply["content"][0]["text"] + "<eos>" == SCRIPTS[BREAKS]


@pytest.mark.parametrize("path", VALID)
def test_an_aborted_stream_ends_in_its_apis_error(server, path):
    endless = {"max_tokens": 900, "max_output_tokens": 900, "ignore_eos": True}
    stream = server.open(path, VALID[path] | endless | {"stream": True, "rid": "doomed"})
    assert server.open("/abort_request", {"rid": "doomed"}).status == 200
    *_, last = named_events(stream)
    if path == "/v1/responses":
        error = openai.types.responses.ResponseFailedEvent.model_validate(last).response.error
    else:
        error = anthropic.types.ErrorResponse.model_validate(last).error
    assert "aborted" in error.message


@pytest.mark.parametrize("length", [CONTEXT, 20 * CONTEXT])
def test_an_overlong_prompt_is_worded_as_each_client_expects(gpt, claude, length):
    history = [{"role": "user", "content": "x" * length}]
    count = claude.messages.count_tokens(model="any", messages=history).input_tokens
    assert length < count < length + 20
    with pytest.raises(anthropic.BadRequestError) as refusal:
        claude.messages.create(model="any", messages=history, max_tokens=9, stream=True)
    wording = f"prompt is too long: {count} tokens > {CONTEXT - 1} maximum"
    assert refusal.value.body["error"] == {"type": "invalid_request_error", "message": wording}
    with pytest.raises(openai.BadRequestError) as refusal:
        gpt.responses.create(model="any", input=history, stream=True)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")


def test_codex_gets_an_overflow_as_the_event_that_makes_it_compact(gpt):
    options = {
        "model": "any",
        "input": "x" * CONTEXT,
        "extra_headers": {"originator": "codex_exec"},
    }
    with gpt.responses.with_streaming_response.create(stream=True, **options) as stream:
        last = json.loads([*filter(None, stream.iter_lines())][-1].removeprefix("data: "))
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError):
        gpt.responses.create(**options)


def test_server_info_names_the_formats_that_were_found(server):
    info = server.call("/server_info")
    assert (info["tool_call_parser"], info["reasoning_parser"]) == ("hermes", "qwen3")


def test_max_tokens_shrinks_to_the_room_left(claude):
    empty = claude.messages.count_tokens(model="any", messages=[{"role": "user", "content": ""}])
    history = [{"role": "user", "content": "x" * (CONTEXT - 1 - empty.input_tokens)}]
    reply = message(claude, ANSWER, messages=history)
    assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 1)


IMAGE = [{"role": "user", "content": [{"type": "image"}]}]
UNENFORCEABLE = {"type": "array", "uniqueItems": True}
STRICT = {"name": "f", "strict": True}
ODD = {"type": "object", "properties": {"a": UNENFORCEABLE}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": {"id": "c"}}, "conversation"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"n": 2}, "n"),
        ({"input": []}, "input"),
        ({"input": [{"id": "msg_1"}]}, "input[0].item_reference"),
        ({"input": IMAGE}, "input[0].content[0]"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id"),
        ({"max_output_tokens": CONTEXT}, "max_output_tokens"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [{"type": "web_search"}, *FUNCTIONS * 2]}, "tools[3].name"),
        ({"tools": [{"type": "function", "name": "f" * 257}]}, "tools[0].name"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": UNENFORCEABLE}}}, "text.format"),
        (
            {"tools": [{"type": "web_search"}, {"type": "function", "parameters": ODD} | STRICT]}
            | {"tool_choice": "required"},
            "tools[1].parameters",
        ),
    ],
)
def test_a_bad_response_request_names_its_field_before_any_streaming(gpt, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        gpt.responses.create(model="any", input="Hi", stream=True, extra_body=fields)
    assert refusal.value.param == param


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"max_tokens": None}, "max_tokens: "),
        ({"messages": IMAGE}, "messages[0].content[0]: blocks of type 'image'"),
        ({"system": [{"type": "text"}]}, "system[0].text: "),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema: "),
        ({"tool_choice": {"type": "tool", "name": "f"}}, "tool_choice.name: "),
        ({"tool_choice": {"type": "any"}}, "tool_choice: "),
        ({"output_config": {"format": {"schema": UNENFORCEABLE}}}, "output_config.format: "),
        ({"mcp_servers": [{"name": "m"}]}, "mcp_servers: "),
    ],
)
def test_a_bad_message_request_names_its_field_before_any_streaming(server, fields, start):
    with server.open("/v1/messages", VALID["/v1/messages"] | fields | {"stream": True}) as response:
        error = anthropic.types.ErrorResponse.model_validate_json(response.read()).error
    assert (response.status, error.type) == (400, "invalid_request_error")
    assert error.message.startswith(start)


def test_a_key_is_needed_in_either_header(server):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        message(connect(anthropic.Anthropic, server.url, "wrong"), EMPTY)
    assert refusal.value.body["error"]["type"] == "authentication_error"
    for path in (*VALID, "/v1/messages/count_tokens"):
        assert Client(server.url).open(path, {}).status == 401
    assert server.call("/v1/messages/count_tokens", {"messages": QUESTION})["input_tokens"] > 0


def test_both_routes_are_counted_in_the_metrics(server):
    def requests():
        text = server.open("/metrics").read().decode()
        return sum(map(float, re.findall(r"^sglang:num_requests_total\S* (\S+)", text, re.M)))

    before = requests()
    for path, body in VALID.items():
        server.call(path, body)
    assert requests() == before + 2
