"""The fields of a chat request that reach its template."""

import json

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from runtime.api.chat import parse_chat
from runtime.errors import RequestError
from runtime.text.template import ChatTemplate, TemplateOptions

NAMES = ("enable_thinking", "thinking", "reasoning_effort", "documents", "tools", "messages")
SOURCE = "{{ {" + ", ".join(f"'{name}': {name} | default(none)" for name in NAMES) + "} | tojson }}"
QUESTION = {"role": "user", "content": "Well?"}
OFF, ON = (dict.fromkeys(NAMES[:2], thinks) for thinks in (False, True))


def seen(**fields):
    """The variables that the template is given."""
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    tokenizer.chat_template = SOURCE
    body = parse_chat({"messages": [QUESTION]} | fields)
    prompt = body.render(ChatTemplate(tokenizer, TemplateOptions()), body.tools or ())
    return {name: value for name, value in json.loads(prompt).items() if value is not None}


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({}, {}),
        ({"enable_thinking": False}, OFF),
        ({"thinking": False}, OFF),
        ({"thinking": {"type": "enabled"}}, ON),
        ({"reasoning": {"effort": "low", "enabled": True}}, ON | {"reasoning_effort": "low"}),
        (
            {"reasoning": {"effort": "low", "exclude": False, "max_tokens": None}},
            {"reasoning_effort": "low"},
        ),
        ({"reasoning": True}, ON),
        ({"thinking_budget": 0}, OFF),
        ({"thinking_budget": -1}, {}),
        ({"thinking_budget": 64, "enable_thinking": False}, OFF),
        ({"thinking": {"type": "disabled", "budget_tokens": 0, "clear_thinking": True}}, OFF),
        ({"reasoning_effort": "none"}, OFF | {"reasoning_effort": "none"}),
        ({"enable_thinking": False, "chat_template_kwargs": ON}, ON),
        ({"documents": [{"text": "4417"}]}, {"documents": [{"text": "4417"}]}),
    ],
)
def test_top_level_fields_become_variables(fields, variables):
    assert seen(**fields) == variables | {"messages": [QUESTION]}


@pytest.mark.parametrize("name", ["thinking_budget", "max_thinking_tokens"])
def test_a_budget_that_the_template_does_not_read_is_refused(name):
    with pytest.raises(RequestError, match=f"{name}: a budget"):
        seen(**{name: 64})


@pytest.mark.parametrize("name", ["reasoning", "thinking"])
def test_a_messages_other_keys_are_passed_on(name):
    reply = {"role": "assistant", "content": "So.", name: "Hm.", "prefix": False}
    shown = seen(messages=[QUESTION, reply | {"refusal": None}])["messages"][1]
    assert shown.items() >= (reply | {"reasoning_content": "Hm."}).items()
    assert "refusal" not in shown


def test_a_functions_strict_is_passed_on_if_it_was_given():
    tools = [{"function": {"name": "f", "strict": True}}, {"function": {"name": "g"}}]
    first, second = (tool["function"] for tool in seen(tools=tools)["tools"])
    assert first["strict"] is True and "strict" not in second
