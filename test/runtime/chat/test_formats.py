"""What is particular to each format of calls and of reasoning."""

import json

import pytest
from call_writers import BAR, DSML, FORMATS, WRITERS, deepseek

from runtime.chat.deltas import Call, Content, Reasoning
from runtime.chat.messages import Function, Tool
from runtime.chat.parser import ReplyParser
from runtime.chat.reasoning import REASONING_FORMATS, choose_reasoning_format
from runtime.chat.sections import Opening
from runtime.chat.tool_formats import choose_tool_format

STRING = {"type": "string"}
SCHEMA = {"properties": {"a": STRING, "days": {"type": "integer"}}}
TAGGED = ["qwen3_coder", "glm45", "glm47", "minimax-m2", "deepseekv32"]
THINK = REASONING_FORMATS["qwen3"]


def parse(name, text, schema=SCHEMA, reasoning=None, **options):
    """The reasoning, content and calls, which must not depend on how the text is cut."""
    results = []
    for pieces in ([text], text):
        tools = [Tool(Function("f", parameters=schema))]
        parser = ReplyParser(REASONING_FORMATS.get(reasoning), FORMATS.get(name), tools, **options)
        deltas = [delta for piece in pieces for delta in parser.feed(piece)] + parser.finish()
        texts = ("".join(d.text for d in deltas if type(d) is k) for k in (Reasoning, Content))
        results.append((*texts, [json.loads(d.arguments) for d in deltas if type(d) is Call]))
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize("name", TAGGED)
def test_a_value_may_quote_its_formats_tags_and_even_a_whole_call(name):
    closing, key, call_end = FORMATS[name].layout.members.reserved
    example = WRITERS[name]([("other", {"size": 3, "unit": "cm"})])
    for value in (
        "Example:\n" + FORMATS[name].layout.members.other.head_for("size") + "3",
        f"close each value with {closing} and go on",
        f"end with\n{call_end}\nand stop",
        f"{key}{key}{closing}{closing}",
        "A call ends so:" + WRITERS[name]([("f", {"a": "@"})]).partition("@")[2] + "\nSee?",
        f"Write this:\n{example}\nThat is all.",
    ):
        for arguments in ({"a": value}, {"a": value, "days": 2}):
            assert parse(name, WRITERS[name]([("f", arguments)] * 2)) == ("", "", [arguments] * 2)


@pytest.mark.parametrize("name", TAGGED)
def test_text_and_other_calls_after_a_call_are_not_taken_for_its_value(name):
    call, unknown = (WRITERS[name]([(tool, {"a": "x", "extra": 1})]) for tool in "fg")
    closing, key, call_end = FORMATS[name].layout.members.reserved
    ending = WRITERS[name]([("f", {"a": "@"})]).partition("@")[2].strip()
    for after in (
        f"I closed it with {closing}.",
        f"I closed it with {closing}{call_end}, as told.",
        f"After {closing} {key} may follow.\nThat is all.",
        f"A call ends so:\n```\n{ending}\n```",
        unknown,
        f"And {unknown}",
    ):
        assert parse(name, f"{call}\n{after}") == ("", after, [{"a": "x", "extra": 1}])


@pytest.mark.parametrize("name", TAGGED)
def test_a_call_to_an_unknown_tool_spares_the_next(name):
    _, content, calls = parse(name, WRITERS[name]([("unknown", {"a": "x"}), ("f", {"a": "y"})]))
    assert "unknown" in content and calls == [{"a": "y"}]


@pytest.mark.parametrize("name", ["qwen3_coder", "glm47", "minimax-m2"])
def test_a_stray_quote_does_not_hide_the_end_of_a_value(name):
    arguments = {"days": "[it's]", "a": "x"}
    assert parse(name, WRITERS[name]([("f", arguments)])) == ("", "", [arguments])


@pytest.mark.parametrize("name", ["qwen3_coder", "glm45", "minimax-m2"])
def test_a_value_may_lack_its_closing_tag(name):
    closing = FORMATS[name].layout.members.other.tail
    text = WRITERS[name]([("f", {"a": "x", "days": 2})]).replace(closing, "\n")
    assert parse(name, text) == ("", "", [{"a": "x", "days": 2}])


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"additionalProperties": STRING}, "12"),
        ({"properties": {"a": {"type": "integer"}}, "additionalProperties": STRING}, 12),
        ({"patternProperties": {"^a": STRING, "^n": {"type": "integer"}}}, "12"),
        ({"patternProperties": {"^n": STRING}}, 12),
        ({"patternProperties": {"^(a+)+$": STRING}}, "12"),
        ({"properties": {"a": {"$ref": "#/properties/b/anyOf/0"}, "b": {"anyOf": [STRING]}}}, "12"),
        ({"properties": {"a": {"$ref": "#/$defs/x~1y%20z"}}, "$defs": {"x/y z": STRING}}, "12"),
        ({"properties": {"a": {"$ref": "#s"}}, "$defs": {"x": {"$anchor": "s", **STRING}}}, "12"),
        ({"$ref": "#/$defs/all", "$defs": {"all": {"properties": {"a": STRING}}}}, "12"),
        ({"oneOf": [{"allOf": [{"properties": {"a": STRING}}]}]}, "12"),
        ({"if": {}, "then": {"properties": {"a": STRING}}}, "12"),
        ({"properties": {"a": {"type": "str", "enum": None}}}, "12"),
        ({"properties": None, "patternProperties": {"(": 1}, "$ref": "#"}, 12),
    ],
)
def test_a_parameters_type_is_found_wherever_the_schema_states_it(schema, value):
    assert parse("qwen3_coder", WRITERS["qwen3_coder"]([("f", {"a": 12})]), schema)[2] == [
        {"a": value}
    ]


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        ("array", "['x', \"y's\", (1, None),]", ["x", "y's", [1, None]]),
        (
            "object",
            "{'x': True, \"y\": [false, {'z': -1.5}]}",
            {"x": True, "y": [False, {"z": -1.5}]},
        ),
        ("array", r"['\d', '</parameter>']", ["\\d", "</parameter>"]),
        ("string", "['x']", "['x']"),
        ("array", "[__import__('os').getpid()]", "[__import__('os').getpid()]"),
        ("array", "[1e999, {1}, b'x']", "[1e999, {1}, b'x']"),
        ("array", r"['\ud83c']", r"['\ud83c']"),
        ("integer", "(1)", "(1)"),
    ],
)
def test_pythons_spelling_is_read_and_never_run(kind, text, value):
    reply = WRITERS["qwen3_coder"]([("f", {"a": text})])
    assert parse("qwen3_coder", reply, {"properties": {"a": {"type": kind}}})[2] == [{"a": value}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"a": "x\ty\nz"}}\n</tool_call>'),
        ("granite", '<|tool_call|> [\n{"name": "f", "arguments": {"a": "x\ty\nz"}}\n]'),
        ("granite", r'<tool_call>[{"arguments": {"a": "x\ty\nz"}, "name": "f"}]'),
        ("mistral", r'[TOOL_CALLS] [{"name": "f", "arguments": {"a": "x\ty\nz"}, "id": "a1"}]'),
        ("mistral", r'[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": "x\ty\nz"}'),
        ("llama3", r'[f(a="x\ty\nz")]'),
        ("llama3", "<|python_tag|>[ f( a = 'x\ty\nz', ) ]"),
        ("pythonic", r'<|python_start|>[f(a="x\ty\nz")]<|python_end|>'),
        ("gemma4", r'<|tool_call>call:f{ "a": "x\ty\nz" }<tool_call|>'),
        (
            "minimax-m2",
            "<minimax:tool_call><invoke name=f><parameter name='a'>x\ty\nz</parameter></invoke>",
        ),
        ("gpt-oss", r' to=functions.f<|channel|>commentary json<|message|>{"a": "x\ty\nz"}'),
    ],
)
def test_other_spellings_of_a_call_are_read(name, text):
    reasoning = name if FORMATS[name].frames else None
    assert parse(name, text, reasoning=reasoning) == ("", "", [{"a": "x\ty\nz"}])


@pytest.mark.parametrize("text", ["[1, 2]", "[f(x)]", "[f(a=g())]", "[see](here)", "Call [f()]"])
def test_brackets_that_hold_no_python_call_are_content(text):
    assert parse("llama3", text) == ("", text, [])


def test_a_value_marked_as_a_string_is_one_whatever_the_schema_says():
    arguments = {"a": 12, "days": "12"}
    for name in ("deepseekv4", "gemma4"):
        assert parse(name, WRITERS[name]([("f", arguments)]))[2] == [arguments]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gemma4", "<|channel>thought\nHm.\n<channel|>On it."),
        ("mistral", "[THINK]Hm.[/THINK]On it."),
        ("glm45", "\n<think>Hm.</think>\nOn it.\n"),
        (
            "inkling",
            "<|content_thinking|>Hm.<|end_message|>"
            "<|message_model|><|content_text|>On it.<|end_message|><|message_model|>",
        ),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>Hm.<|end|>"
            "<|start|>assistant<|channel|>commentary<|message|>On it.<|end|><|start|>assistant",
        ),
    ],
)
def test_thinking_text_and_a_call_are_separated(name, text):
    reply = text + WRITERS[name]([("f", {"a": "x"})])
    assert parse(name, reply, reasoning=name) == ("Hm.", "On it.", [{"a": "x"}])


def test_thinking_that_is_not_separated_keeps_its_tags_unless_it_is_framed():
    text, options = "<think>\nHm.\n</think>\n\nNo.", {"separate_reasoning": False}
    assert parse("hermes", text, reasoning="qwen3", **options) == ("", text, [])
    framed = "<|content_thinking|>Hm. <|end_message|><|message_model|><|content_text|>No."
    assert parse(None, framed, reasoning="inkling", **options) == ("", "Hm. No.", [])


@pytest.mark.parametrize(
    ("before", "message", "written", "expected"),
    [
        ("ai: ", "<think>\nThree,", " so nine.\n</think>\n\nNine.", (" so nine.", "Nine.")),
        ("ai: <think></think>", "<think>Three,", " nine</think>Nine.", (" nine", "Nine.")),
        ("ai: <think>\n", "Three,", " nine</think>Nine.", (" nine", "Nine.")),
        ("ai: ", "It is \n", "<think>a</think>", ("", "<think>a</think>")),
        ("user: <think>\nai: ", "It is", " nine</think>", ("", " nine</think>")),
        ("ai: ", "See <tool_call>{", "oops", ("", "oops")),
    ],
)
def test_only_the_assistants_own_prefill_sets_where_a_reply_starts(
    before, message, written, expected
):
    for shown in (message, message.strip()):  # Some templates trim a message.
        opening = Opening.of(THINK, before + shown, message)
        options = {"thinking_opened": opening.opened, "prefill": opening.prefill}
        assert parse("hermes", written, reasoning="qwen3", **options) == (*expected, [])


def test_a_framed_prefill_continues_its_message():
    opening = Opening.of(REASONING_FORMATS["inkling"], "<|message_model|><|content_text|>It", "It")
    reply = parse("inkling", " is.<|end_message|>", reasoning="inkling", prefill=opening.prefill)
    assert reply == ("", " is.", [])


@pytest.mark.parametrize(
    ("template", "name", "reasoning"),
    [
        ('<tool_call>{\\"name\\": N, \\"arguments\\": A}</think>', "hermes", "qwen3"),
        ("<think><tool_call><function=N><parameter=K>", "qwen3_coder", "qwen3"),
        ("<think><tool_call>N\n<arg_key>K</arg_key>\n<arg_value>", "glm45", "glm45"),
        ("<think><tool_call>N<arg_key>K</arg_key><arg_value>", "glm47", "glm45"),
        ('<think><minimax:tool_call><invoke name="N">', "minimax-m2", "minimax"),
        ("<|channel>thought<channel|><|tool_call>call:", "gemma4", "gemma4"),
        ("<|message_model|><|content_thinking|>", "inkling", "inkling"),
        ("<|start|>assistant<|channel|>final<|message|>", "gpt-oss", "gpt-oss"),
        ("<think><|tool_calls_section_begin|>", "kimi_k2", "kimi_k2"),
        (deepseek("call begin") + f"function<{BAR}", "deepseekv3", None),
        (deepseek("call begin") + "{% if thinking %}<think>", "deepseekv31", "deepseek-v3"),
        (f"'{DSML}' + 'function_calls>'<think>", "deepseekv32", "deepseek-v3"),
        (f"'{DSML}' + 'tool_calls>'<think>", "deepseekv4", "deepseek-v4"),
        (f"'{DSML}' + ' calls>'<think>", "deepseekv41", "deepseek-v41"),
        ("<|start_of_role|>respond with <|tool_call|> followed by", "granite", None),
        ("[TOOL_CALLS][", "mistral", None),
        ("[THINK][TOOL_CALLS]N[ARGS]", "mistral-3.2", "mistral"),
        ('<|start_header_id|>{"name": N, "parameters": A}', "llama3", None),
        ("[func_name1(params_name1=params_value1)]", "pythonic", None),
        ("<tool_call>N {{ call.arguments }}", None, None),
        ("<|start_header_id|>{{ content }}", None, None),
    ],
)
def test_the_formats_are_recognised_in_a_template(template, name, reasoning):
    assert choose_tool_format("auto", template) is FORMATS.get(name)
    assert choose_reasoning_format("auto", template) is REASONING_FORMATS.get(reasoning)
    unasked = REASONING_FORMATS[reasoning] if name in ("gemma4", "gpt-oss", "inkling") else None
    assert choose_reasoning_format(None, template) is unasked


def test_a_named_parser_wins_but_takes_its_layout_from_the_template():
    template = "<think><tool_call>N<arg_key>K</arg_key><arg_value>"
    assert choose_tool_format("hermes", template) is FORMATS["hermes"]
    assert choose_tool_format("glm", template) is FORMATS["glm47"]
    assert choose_reasoning_format("gemma4", template) is REASONING_FORMATS["gemma4"]
