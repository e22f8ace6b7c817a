"""Grammars for llguidance. Checking one compiles it, so make them off the event loop."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from runtime.chat.messages import Function, Tool, ToolChoice
from runtime.chat.reasoning import ReasoningFormat
from runtime.errors import RequestError
from runtime.grammar.schema_limits import check_regex, check_schema

MAX_GRAMMAR_CHARACTERS = 2**18
# Forced text would be tokenised with added tokens such as <think>, which no grammar's text matches.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_START = _OPTIONS + "start: answer\n"
# Between two JSON tokens: a space, or one line break and an indent. Unbounded, it never has to end.
_JSON_GAP = r"\x20|\n[\x20\t]{0,32}"
_NO_PARAMETERS = {"additionalProperties": False}


def json_grammar(schema: Mapping[str, Any] | None, field: str) -> str:
    """JSON that fits `schema`, or with none, any JSON object."""
    return _checked(_json({"type": "object"} if schema is None else schema, field), field)


def regex_grammar(regex: str, field: str) -> str:
    """The whole answer matches `regex`. Digit and word classes are ASCII, as in JSON Schema."""
    from llguidance import regex_to_lark

    check_regex(regex, field)
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # Escaping would silently drop it.
        raise RequestError("the regex ends in a lone backslash", field)
    pattern = regex_to_lark(regex, "dw") or "(?:)"  # Two bare slashes would start a comment.
    return _checked(f"/{pattern}/", field)


def call_grammar(tools: Sequence[Tool], choice: ToolChoice | None, parallel: bool) -> str | None:
    """If `choice` forces a call, the list that `FORCED_CALLS` reads. Takes `offered_tools`."""
    named = choice.function.name if isinstance(choice, Tool) else None
    if named is None and choice != "required":
        return None
    calls: dict[str, str] = {}
    size = 0
    for index, tool in enumerate(tools):
        if named in (None, tool.function.name):
            field = f"tools[{index}].function.parameters"
            calls[field] = _call(tool.function, field)
            check_size(size := size + len(calls[field]), "tools")
    more = '("," " "? call)*' if parallel and named is None else ""
    try:
        return _checked(f'"[" call {more} "]"\ncall: ' + " | ".join(calls.values()), "tools")
    except RequestError:
        for field, call in calls.items():  # Name the tool, if a single one is at fault.
            _checked(call, field)
        raise


def think_first(
    grammar: str, reasoning: ReasoningFormat | None, prompt: str, added_ids: Mapping[str, int]
) -> str:
    """Let the model think before `grammar`, made here, applies. `added_ids` are the tokenizer's
    added tokens: llguidance matches one like `<think>` only by its id, and never as text."""
    if reasoning is None or reasoning.closed_by(prompt):
        return grammar
    # The parser reads text, so a marker that is spelled out must count here too.
    start = _literal(reasoning.start)
    thought = "up_to_spelled_end"
    if reasoning.start in added_ids:
        start += f" | <[{added_ids[reasoning.start]}]>"
    if reasoning.end in added_ids:
        thought += f" | TEXT <[{added_ids[reasoning.end]}]>"
    opening = "thought" if reasoning.opened_by(prompt) else f"(({start}) thought)?"
    return (
        f"{_OPTIONS}start: {opening} answer\n"
        f"thought: ({thought}) /\\n{{1,2}}/?\n"
        f"up_to_spelled_end[lazy]: TEXT {_literal(reasoning.end)}\n"
        "TEXT: /(?s:.*)/\n" + grammar.removeprefix(_START)
    )


def _call(function: Function, field: str) -> str:
    parameters = function.parameters or _NO_PARAMETERS
    if parameters.get("type", "object") != "object":
        raise RequestError("must describe an object", field)
    head = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "arguments": '
    # Each schema is compiled apart, so its references keep their root.
    arguments = _json({**parameters, "type": "object"}, field, lenient=not function.strict)
    return f'{_literal(head)} {arguments} "}}"'


def _json(schema: Mapping[str, Any], field: str, lenient: bool = False) -> str:
    check_schema(schema, field)
    # These replace any options of the client's, which could allow text that is not JSON.
    options = {"whitespace_pattern": _JSON_GAP, "lenient": lenient}
    return "%json " + json.dumps({**schema, "x-guidance": options}, ensure_ascii=False)


def _literal(text: str) -> str:
    return json.dumps(text)  # llguidance reads a string literal as JSON.


def check_size(characters: int, field: str) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(f"is longer than {MAX_GRAMMAR_CHARACTERS} characters", field)


def _checked(answer: str, field: str) -> str:
    from llguidance import LLMatcher

    check_size(len(answer), field)
    grammar = f"{_START}answer: {answer}\n"
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        # Leave out the place in the grammar and its listing: the client wrote neither.
        problem = re.sub(r"^at \d+\(\d+\): |\n +\d+ \| (?s:.*)", "", messages[0])
        raise RequestError(f"cannot be compiled: {' '.join(problem.split()):.500}", field)
    return grammar
