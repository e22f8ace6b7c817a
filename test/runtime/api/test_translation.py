"""The chat requests that bodies of the Responses and Messages APIs turn into."""

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from runtime.api import messages, responses
from runtime.api.fields import parse_fields
from runtime.api.responses_tools import custom_input
from runtime.chat.messages import offered_tools
from runtime.errors import RequestError
from runtime.text.template import ChatTemplate, TemplateOptions

TURN = """{{ m.role }}:{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}\
{{ m.content }}{% for call in m.tool_calls or [] %}<{{ call.id }} {{ call.function.name }} \
{{ call.function.arguments | tojson }}>{% endfor %}{{ m.tool_call_id }}|"""
PLAIN = f"""{{% for tool in tools or [] %}}[{{{{ tool.function.name }}}}]{{% endfor %}}\
{{% for m in messages %}}{TURN}{{% endfor %}}{{{{ enable_thinking }}}}{{{{ reasoning_effort }}}}"""
NO_LATE_SYSTEM = f"""{{% for m in messages %}}\
{{% if m.role != 'system' or loop.first %}}{TURN}{{% endif %}}{{% endfor %}}"""
ALTERNATING = f"""{{% for m in messages %}}\
{{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}}{{{{ raise_exception('no') }}}}\
{{% endif %}}{TURN}{{% endfor %}}"""


def translate(route, source=PLAIN, **fields):
    """The chat request and its prompt."""
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    tokenizer.chat_template = source
    template = ChatTemplate(tokenizer, TemplateOptions())
    chat = parse_fields({"max_tokens": 1} | fields, route._Body).translate().chat
    return chat, chat.render(template, offered_tools(chat.tools, chat.tool_choice))


def prompt(route, source=PLAIN, **fields):
    return translate(route, source, **fields)[1]


def said(role, content):
    return {"role": role, "content": content}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def function(name):
    return {"type": "function", "name": name}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (PLAIN, "system:a\nb|user:c|user:d|system:e|"),
        (NO_LATE_SYSTEM, "system:a\nb|user:c|user:d|user:e|"),
        (ALTERNATING, "user:a\nb\nc\nd\ne|"),
    ],
    ids=["plain", "no late system", "alternating"],
)
def test_system_text_stays_in_place_under_any_template(source, expected):
    later = [said("user", "c"), said("user", "d"), said("system", "e")]
    items = [said("developer", "b"), *later]
    assert prompt(responses, source, instructions="a", input=items) == expected
    assert prompt(messages, source, system=[text("a"), text("b")], messages=later) == expected


def test_a_replys_items_or_blocks_are_one_turn():
    expected = 'user:Go|assistant:(Hm)So far<c sky__look {"at": 1}>|tool:Sun\nRainc|user:And?|'
    call = {"call_id": "c", "namespace": "sky", "name": "look", "arguments": "{'at': 1}"}
    items = [
        said("user", [text("Go", "input_text")]),
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "?"},
        {"type": "reasoning", "content": [text("Hm", "reasoning_text")]},
        said("assistant", [text("So ", "output_text")]) | {"id": "m", "status": None},
        {"type": "function_call", **call},
        said("assistant", "far"),
        {"type": "function_call_output", "call_id": "c", "output": [text("Sun"), text("Rain")]},
        said("user", "And?"),
    ]
    assert prompt(responses, input=items) == expected
    reply = [
        {"type": "redacted_thinking", "data": "?"},
        {"type": "thinking", "thinking": "Hm", "signature": "any"},
        text("So "),
        {"type": "tool_use", "id": "c", "name": "sky__look", "input": {"at": 1}},
        text("far") | {"cache_control": {"type": "ephemeral"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "c", "content": [text("Sun"), text("Rain")]}
    history = [said("user", "Go"), said("assistant", reply), said("user", [text("And?"), result])]
    assert prompt(messages, messages=history) == expected


def test_a_final_assistant_message_is_continued_unless_it_calls():
    use = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    assert prompt(messages, messages=[said("assistant", "It is")]) == "assistant:It is"
    assert prompt(messages, messages=[said("assistant", [use])]) == "assistant:<c f {}>|"
    assert prompt(responses, input=[said("assistant", "It is")]) == "assistant:It is|"


BILLING = "x-anthropic-billing-header: cc_version=1;"


@pytest.mark.parametrize("system", [[text(BILLING), text("Be kind")], f"{BILLING}\nBe kind"])
def test_the_billing_header_is_dropped(system):
    assert prompt(messages, system=system, messages=[said("user", "")]) == "system:Be kind|user:|"


@pytest.mark.parametrize(
    ("route", "fields", "variables"),
    [
        (messages, {"thinking": {"type": "adaptive", "display": "omitted"}}, "True"),
        (messages, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "True"),
        (messages, {"thinking": {"type": "disabled"}}, "False"),
        (messages, {"output_config": {"effort": "low"}}, "low"),
        (responses, {"reasoning": {"effort": "high", "summary": "auto"}}, "high"),
        (responses, {"reasoning": {"effort": "none"}}, "Falsenone"),
    ],
)
def test_thinking_and_effort_reach_the_template(route, fields, variables):
    history = [said("user", "")]
    assert prompt(route, input=history, messages=history, **fields) == f"user:|{variables}"


def test_a_deferred_tool_is_hidden_until_a_result_names_it():
    tools = [
        {"name": "search", "input_schema": {}},
        {"name": "web_search", "type": "web_search_20250305"},
        *({"name": name, "input_schema": {}, "defer_loading": True} for name in "ab"),
    ]
    found = [{"type": "tool_reference", "tool_name": "b"}]
    result = said("user", [{"type": "tool_result", "tool_use_id": "", "content": found}])
    assert prompt(messages, tools=tools, messages=[said("user", "")]) == "[search]user:|"
    assert prompt(messages, tools=tools, messages=[result]) == "[search][b]tool:b|"
    forced = {"type": "tool", "name": "a"}
    chat, _ = translate(messages, tools=tools, tool_choice=forced, messages=[said("user", "")])
    assert chat.tool_choice.function.name == "a"


def test_a_choice_can_name_a_namespaces_member_or_a_subset():
    tools = [function("f"), {"type": "namespace", "name": "n", "tools": [function("f")]}]
    member = function("f") | {"namespace": "n"}
    chat, shown = translate(responses, input="", tools=tools, tool_choice=member)
    assert (chat.tool_choice.function.name, shown) == ("n__f", "[f][n__f]user:|")
    subset = {"type": "allowed_tools", "mode": "required", "tools": [member]}
    chat, shown = translate(responses, input="", tools=tools, tool_choice=subset)
    assert (chat.tool_choice, shown) == ("required", "[n__f]user:|")


def test_the_limit_on_tools_counts_the_members_of_namespaces():
    members = [function(str(number)) for number in range(600)]
    tools = [{"type": "namespace", "name": name, "tools": members} for name in "ab"]
    with pytest.raises(RequestError, match="tools: at most 1024"):
        translate(responses, input="", tools=tools)


def test_a_custom_tool_is_a_function_of_one_string():
    shape = {"type": "grammar", "syntax": "lark", "definition": 'start: "+"'}
    items = [
        {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "+"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": "ok"},
    ]
    tools = [{"type": "custom", "name": "patch", "format": shape}]
    chat, shown = translate(responses, input=items, tools=tools)
    assert shown == '[patch]assistant:<c patch {"input": "+"}>|tool:okc|'
    assert shape["definition"] in chat.tools[0].function.description
    assert [*map(custom_input, ['{"patch": "+"}', '{"input": 1}'])] == ["+", '{"input": 1}']


def test_sampling_fields_are_passed_on():
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 3, "min_p": 0.1, "repetition_penalty": 2}
    history = [said("user", "")]
    for route in (responses, messages):
        chat, _ = translate(route, input=history, messages=history, priority=0, **sampling)
        assert {name: getattr(chat, name) for name in sampling} == sampling
