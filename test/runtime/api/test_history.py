"""What a client resends is rendered, under templates as strict as the publishers' own."""

import json
import re

import msgspec
import pytest
from call_writers import WRITERS
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from runtime.api.body import parse_json
from runtime.api.chat import ChatBody
from runtime.chat.deltas import Call, Content, as_message
from runtime.chat.parser import ReplyParser
from runtime.chat.reasoning import REASONING_FORMATS
from runtime.errors import RequestError
from runtime.text.template import ChatTemplate, TemplateOptions

NINE_CHARACTER_IDS = """{% for m in messages %}{% for call in m.tool_calls or [] %}
{% if call.id|length != 9 %}{{ raise_exception('bad id') }}{% endif %}call {{ call.id }};
{{ call.function.arguments }}
{% endfor %}{% if m.role == 'tool' %}
{% if m.tool_call_id|length != 9 %}{{ raise_exception('bad id') }}{% endif %}
result {{ m.tool_call_id }};{{ m.content }}{% endif %}{% endfor %}"""
SINGLE_CALLS = """{% for m in messages %}
{% if (m.tool_calls or [])|length > 1 %}{{ raise_exception('one call at once') }}{% endif %}
{{ m.role }}:{{ m.content }}{% for call in m.tool_calls or [] %}
{{ call.function.name }}{{ call.function.arguments }}{% endfor %}|{% endfor %}"""
# As gpt-oss's does, this reads `thinking`, and takes either that or text beside one call.
FIRST_CALL_ONLY = """{% for m in messages %}
{% if m.tool_calls and m.thinking and m.content %}{{ raise_exception('not both') }}{% endif %}
{{ m.role }}:{{ m.thinking }}{{ m.content }}{% for call in (m.tool_calls or [])[:1] %}
{{ call.function.name }}{{ call.function.arguments }}{% endfor %}|{% endfor %}"""
# Calls and results do not count as turns, so a user may not speak straight after a result.
ALTERNATING = """{% for m in messages if m.role != 'tool' and not m.tool_calls %}
{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('must alternate') }}
{% endif %}{% endfor %}{% for m in messages %}
{{ m.role }}:{{ m.content }}{{ m.tool_calls }}|{% endfor %}"""
DIALOGUE = "{% for m in messages if m.role != 'system' %}{{ m.role }}:{{ m.content }}|{% endfor %}"
FIRST_SYSTEM = "{% if messages[0].role == 'system' %}({{ messages[0].content }}){% endif %}"
LAST_SYSTEM = """{% for m in messages if m.role == 'system' %}\
{% if loop.last %}({{ m.content }}){% endif %}{% endfor %}"""
# Two more habits of gpt-oss's template.
HARMONY = """{% for tool in tools or [] %}{{ tool.function.name }}\
{% for p in tool.function.parameters.properties.values() if p.enum %}{{ '=' + p.default }}\
{% endfor %}{% endfor %}{% for m in messages %}\
{% if '<|channel|>final<|message|>' in m.content ~ m.thinking %}{{ raise_exception('a header') }}\
{% endif %}|{{ m.thinking }}{{ m.content }}{{ m.tool_calls }}{% endfor %}"""

USER = {"role": "user", "content": "Go"}
REPLY = as_message([Content("So."), Call(0, "look", '{"at": 1}'), Call(1, "wait", "{}")], "0" * 24)
RESULTS = [
    {"role": "tool", "tool_call_id": call["id"], "content": text}
    for call, text in zip(REPLY["tool_calls"], ["Sun", "Done"], strict=True)
]


def render(source, messages, **fields):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    tokenizer.chat_template = source
    body = msgspec.convert({"messages": messages, **fields}, ChatBody)
    return body.render(ChatTemplate(tokenizer, TemplateOptions()), body.tools or ())


def test_call_ids_are_shortened_for_a_template_that_checks_them():
    prompt = render(NINE_CHARACTER_IDS, [USER, REPLY, *RESULTS])
    calls, results = (
        re.findall(rf"{word} ([a-z0-9]{{9}});", prompt) for word in ("call", "result")
    )
    assert calls == results and len(set(calls)) == 2
    assert render(NINE_CHARACTER_IDS, [USER, REPLY, *RESULTS, USER]) == prompt


def test_other_call_ids_are_kept():
    result = {"role": "tool", "tool_call_id": "Abc123xyZ"}
    assert render(NINE_CHARACTER_IDS, [result]) == "result Abc123xyZ;"
    assert RESULTS[0]["tool_call_id"] in render("{{ messages }}", RESULTS)


def test_parallel_calls_are_paired_with_their_results_if_the_template_takes_one():
    assert render(SINGLE_CALLS, [USER, REPLY, *reversed(RESULTS), USER]) == (
        "user:Go|assistant:So.look{'at': 1}|tool:Sun|assistant:wait{}|tool:Done|user:Go|"
    )


def test_calls_become_text_if_the_template_still_refuses_them():
    calls = WRITERS["hermes"]([("look", {"at": 1}), ("wait", {})])
    results = "".join(f"<tool_response>\n{text}\n</tool_response>\n\n" for text in ("Sun", "Done"))
    assert render(ALTERNATING, [USER, REPLY, *RESULTS, USER]) == (
        f"user:Go|assistant:So.\n\n{calls}|user:{results}Go|"
    )


def test_a_template_that_shows_only_a_turns_first_call_still_gets_all_and_the_reasoning():
    assert render(FIRST_CALL_ONLY, [USER, REPLY | {"reasoning_content": "Hm."}, *RESULTS]) == (
        "user:Go|assistant:Hm.\n\nSo.look{'at': 1}|tool:Sun|assistant:wait{}|tool:Done|"
    )


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (FIRST_SYSTEM + DIALOGUE, "(a\nb)user:Go|user:c|"),
        (LAST_SYSTEM + DIALOGUE, "(a\nb)user:Go|user:c|"),
        (ALTERNATING, "user:a\nb\nGo\nc|"),
        (SINGLE_CALLS, "system:a|system:b|user:Go|system:c|"),
        ("{{ messages[-1].role }}", "system"),
    ],
    ids=["the first", "the last", "none", "all", "no conversation"],
)
def test_no_system_message_is_lost_whichever_the_template_shows(source, expected):
    first, last = ({"role": "system", "content": text} for text in "ac")
    assert render(source, [first, {"role": "developer", "content": "b"}, USER, last]) == expected


def test_a_system_message_is_kept_while_the_assistant_has_the_turn():
    source = "{% if messages[-1].role == 'user' %}" + FIRST_SYSTEM + "{% endif %}" + DIALOGUE
    opening = [{"role": "system", "content": "a"}, USER]
    assert render(source, opening) == "(a)user:Go|"
    assert render(source, [*opening, REPLY, *RESULTS]).startswith("user:a")


def test_a_default_that_the_template_takes_for_text_is_given_as_text():
    properties = {
        name: {"enum": [1, None, "x"], "default": one}
        for name, one in [("a", 1), ("b", None), ("c", "x")]
    }
    tools = [{"function": {"name": "look", "parameters": {"properties": properties}}}]
    assert render(HARMONY, [USER], tools=tools) == "look=1=null=x|Go"


def test_thinking_that_runs_into_its_answer_can_be_sent_back():
    parser = ReplyParser(REASONING_FORMATS["gpt-oss"], None)
    deltas = parser.feed("<|channel|>analysis<|message|>Hm.<|channel|>final<|message|>So.")
    reply = as_message(deltas + parser.finish(), "0" * 24)
    assert render(HARMONY, [USER, reply, USER]) == "|Go|Hm.\nSo.|Go"


@pytest.mark.parametrize(
    "messages", [[{"role": "assistant"}], [{"role": "assistant"}, REPLY, *RESULTS]]
)
def test_a_refusal_that_is_not_about_calls_stands(messages):
    with pytest.raises(RequestError, match="must alternate"):
        render(ALTERNATING, messages)


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (r"cut \ud83c", "cut \ufffd"),
        (r"\uDF89 \uD83C\uDF89 \ud83c\ud83c\udf89\udf89", "\ufffd 🎉 \ufffd🎉\ufffd"),
        (r"\\ud83c\udf89 \\\ud83c\n", "\\ud83c\ufffd \\\ufffd\n"),
    ],
)
def test_half_an_emoji_becomes_a_replacement_character(written, text):
    assert parse_json(f'{{"a": "{written}"}}'.encode()) == {"a": text}


def test_a_body_with_half_an_emoji_must_otherwise_be_json():
    with pytest.raises(RequestError, match="not a valid JSON"):
        parse_json(json.dumps({"a": "\ud83c"}).encode() + b"}")
