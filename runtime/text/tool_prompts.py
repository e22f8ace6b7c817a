"""Writes into the messages what a chat template would leave out: tools, calls and their results."""

import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import msgspec

from runtime.chat.calls.layout import Layout
from runtime.chat.frames import Frames
from runtime.chat.literals import quote
from runtime.chat.messages import Message

Turn = dict[str, Any]
Tools = list[dict[str, Any]] | None
# Renders messages and tools, and returns None if the template refuses them.
Render = Callable[[list[Message], list[dict[str, Any]]], str | None]

_INSTRUCTIONS = "You can call these tools:\n{tools}\n\nTo call one, write:\n{example}"
_SAYS_NOTHING = ("", {"type": "object", "properties": {}})  # What a bare tool is filled up with.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Coverage(NamedTuple):
    """What a template puts in the prompt."""

    tools: bool = True
    calls: bool = True
    results: bool = True
    system: bool = True
    parallel_calls: bool = True  # Llama 3.1's refuses a turn's second call, and gpt-oss's drops it.
    reasoning_key: str = _REASONING_KEYS[0]  # Where it looks for a turn's reasoning.
    text_with_reasoning: bool = True  # Whether a turn that calls may have both.


def probe_coverage(render: Render) -> Coverage:
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
    function = {"name": "probed_tool", "description": "A tool.", "parameters": parameters}
    invocation = {"name": "probed_tool", "arguments": {"a": "probed_call"}}
    system = {"role": "system", "content": "probed_system"}
    user = {"role": "user", "content": "Hello."}
    first = {"id": "123456789", "function": invocation}
    call: Turn = {"role": "assistant", "tool_calls": [first]}
    result = {"role": "tool", "tool_call_id": "123456789", "content": "probed_result"}

    def shows(text: str, messages: list[Any], if_refused: bool) -> bool:
        tools = [{"type": "function", "function": function}]
        prompt = render(msgspec.convert(messages, list[Message]), tools)
        return if_refused if prompt is None else text in prompt

    def thinking(key: str, **others: str) -> list[Any]:
        return [user, call | {"other_keys": {key: "probed_thought"}} | others, result]

    calls = shows("probed_call", [user, call], if_refused=True)
    second = {"id": "987654321", "function": invocation | {"arguments": {"a": "probed_second"}}}
    two_calls = call | {"tool_calls": [first, second]}
    read_keys = (key for key in _REASONING_KEYS if shows("probed_thought", thinking(key), False))
    key = next(read_keys, None)
    return Coverage(
        tools=shows("probed_tool", [user], if_refused=True),
        calls=calls,
        results=shows("probed_result", [user, call, result], if_refused=calls),
        system=shows("probed_system", [system, user], if_refused=False),
        parallel_calls=shows("probed_second", [user, two_calls], if_refused=False)
        or not shows("probed_call", [user, call], if_refused=False),
        reasoning_key=key or _REASONING_KEYS[0],
        text_with_reasoning=not key or shows("probed_thought", thinking(key, content="So."), False),
    )


def fill_gaps(turns: list[Turn], tools: Tools, coverage: Coverage, layout: Layout) -> list[Turn]:
    """`turns`, with what the template lacks written into their content, and calls in `layout`."""
    turns = [_with_reasoning_shown(turn, coverage) for turn in turns]
    if not coverage.calls:
        turns = [_with_calls_as_text(turn, layout) for turn in turns]
    elif not coverage.parallel_calls:
        turns = _one_call_a_turn(turns)
    if not coverage.results:
        turns = _with_results_as_text(turns)
    if tools and not coverage.tools:
        listing = "\n".join(_describe(tool.get("function", tool)) for tool in tools)
        example = layout.write([("NAME", {"KEY": "VALUE"})])
        turns = _instructed(turns, _INSTRUCTIONS.format(tools=listing, example=example), coverage)
    return turns


def with_call_ids(turns: list[Turn], call_id: Callable[[str, int], str]) -> list[Turn]:
    """`turns`, with each call and its result under the id that the model itself would write."""
    renamed, ids, count = [], dict[str, str](), 0
    for turn in map(dict, turns):
        if calls := [dict(call) for call in turn.get("tool_calls", ())]:
            turn["tool_calls"] = calls
        for call in calls:
            own = ids[call["id"]] = call_id(call["function"]["name"], count)
            call["id"], count = own, count + 1
        if turn.get("tool_call_id") in ids:
            turn["tool_call_id"] = ids[turn["tool_call_id"]]
        renamed.append(turn)
    return renamed


def without_headers(turns: list[Turn], frames: Frames) -> list[Turn]:
    """gpt-oss's template refuses a header within a message, though the model may write one."""

    def plain(text: str) -> str:
        return text.replace(frames.thought, "\n").replace(frames.answer, "\n")

    keys = ("content", *_REASONING_KEYS)
    return [
        turn | {key: plain(turn[key]) for key in keys if isinstance(turn.get(key), str)}
        if turn["role"] == "assistant"
        else turn
        for turn in turns
    ]


def with_text_defaults(tools: Tools) -> Tools:
    """gpt-oss's template adds the default of an `enum` or a `oneOf` to a string."""
    tools = deepcopy(tools)
    for tool in tools or ():
        properties = tool.get("function", tool).get("parameters", {}).get("properties")
        for schema in properties.values() if isinstance(properties, dict) else ():
            is_choice = isinstance(schema, dict) and ("enum" in schema or "oneOf" in schema)
            if is_choice and not isinstance(schema.get("default", ""), str):
                schema["default"] = quote(schema["default"])
    return tools


def _describe(function: Mapping[str, Any]) -> str:
    return quote({key: value for key, value in function.items() if value not in _SAYS_NOTHING})


def _with_reasoning_shown(turn: Turn, coverage: Coverage) -> Turn:
    if not (thought := turn.get("reasoning_content")):
        return turn
    if "tool_calls" in turn and not coverage.text_with_reasoning:
        return turn | {coverage.reasoning_key: _paragraphs(thought, turn["content"]), "content": ""}
    return turn | {coverage.reasoning_key: thought}


def _one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Give each call a turn of its own, followed by its result."""
    groups: list[list[Turn]] = []
    group_of: dict[str | None, list[Turn]] = {}  # The latest calls' groups, by call id.
    for turn in turns:
        if turn["role"] == "tool" and turn.get("tool_call_id") in group_of:
            group_of[turn["tool_call_id"]].append(turn)
        elif calls := turn.get("tool_calls"):
            own = [[turn | {"tool_calls": calls[:1]}]]
            own += ([{"role": "assistant", "content": "", "tool_calls": [c]}] for c in calls[1:])
            group_of = {call["id"]: group for call, group in zip(calls, own, strict=True)}
            groups += own
        else:
            groups.append([turn])
            group_of = {}
    return [turn for group in groups for turn in group]


def _with_calls_as_text(turn: Turn, layout: Layout) -> Turn:
    if "tool_calls" not in turn:
        return turn
    functions = [call["function"] for call in turn["tool_calls"]]
    text = layout.write([(f["name"], _as_mapping(f["arguments"])) for f in functions])
    rest = {key: value for key, value in turn.items() if key != "tool_calls"}
    return rest | {"content": _paragraphs(turn["content"], text)}


def _as_mapping(arguments: str | Mapping[str, Any]) -> Mapping[str, Any]:
    return dict(json.loads(arguments)) if isinstance(arguments, str) else arguments


def _with_results_as_text(turns: list[Turn]) -> list[Turn]:
    """Results become a user's text. They join their neighbours, as roles may have to alternate."""
    groups: list[list[Turn]] = []
    for turn in turns:
        roles = {turn["role"], groups[-1][-1]["role"]} if groups else set()
        if roles in ({"tool"}, {"tool", "user"}):
            groups[-1].append(turn)
        else:
            groups.append([turn])
    return [
        {"role": "user", "content": _paragraphs(*map(_as_user_text, group))}
        if len(group) > 1 or group[0]["role"] == "tool"
        else group[0]
        for group in groups
    ]


def _as_user_text(turn: Turn) -> str:
    text: str = turn["content"]
    return f"<tool_response>\n{text}\n</tool_response>" if turn["role"] == "tool" else text


def _instructed(turns: list[Turn], instructions: str, coverage: Coverage) -> list[Turn]:
    first, *rest = turns
    if coverage.system:
        if first["role"] == "system":
            return [first | {"content": _paragraphs(first["content"], instructions)}, *rest]
        return [{"role": "system", "content": instructions}, *turns]
    for index, turn in enumerate(turns):
        if turn["role"] == "user":
            told = turn | {"content": _paragraphs(instructions, turn["content"])}
            return [*turns[:index], told, *turns[index + 1 :]]
    return [{"role": "user", "content": instructions}, *turns]


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
