"""Seeded properties that every format of calls has."""

import json
import random
import sys

import pytest
from call_writers import FORMATS, WRITERS

from runtime.chat.deltas import Call, Content, Reasoning
from runtime.chat.messages import Function, Tool
from runtime.chat.parser import ReplyParser
from runtime.chat.reader import Reader
from runtime.chat.reasoning import REASONING_FORMATS, ReasoningFormat

TYPES = {
    "text": "string",
    "code": "string",
    "count": "integer",
    "ratio": "number",
    "on": "boolean",
    "items": "array",
    "from": "object",
}
SCHEMA = {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [Tool(Function(name, parameters=SCHEMA)) for name in ("get", "get_more", "fs.read-file")]
WORDS = [
    *("12", "-0.5", "1e3", "true", "None", "null", "[1]", "{'a': 1}", '"quoted"', "word"),
    *("Zürich", "日本語", "🙂", "\u2028", "\x00", "\\n", "\\u0041", "\n", "\n\n", "\r\n", "\t"),
    *" \"'\\<>{}[](),:;=",
    *("<think>", "</think>"),
]
every_format = pytest.mark.parametrize("name", WRITERS)


def reasoning_for(name):
    frames = FORMATS[name].frames
    return ReasoningFormat.of(frames) if frames else REASONING_FORMATS["qwen3"]


def parse(name, pieces, cut_short=False, **options):
    parser = ReplyParser(reasoning_for(name), FORMATS[name], TOOLS, **options)
    deltas = [delta for piece in pieces for delta in parser.feed(piece)] + parser.finish(cut_short)
    thought, content = (
        "".join(d.text for d in deltas if isinstance(d, kind)) for kind in (Reasoning, Content)
    )
    return thought, content, [(d.name, d.arguments) for d in deltas if isinstance(d, Call)]


def exactly(calls):
    """Calls in a form that tells 1 from 1.0 and from true."""
    loaded = ((name, json.loads(a) if isinstance(a, str) else a) for name, a in calls)
    return [(name, json.dumps(arguments, sort_keys=True)) for name, arguments in loaded]


def chunks(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 10, len(text) // 2])))
    return [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def tags_of(name):
    """The format's markers, and the lines of a call to a tool that has other parameters."""
    return [*FORMATS[name].markers, *WRITERS[name]([("other", {"size": 3})]).splitlines(True)]


def is_ambiguous(name, text):
    """Whether a bare string holds a closing tag and then what follows a real one.

    Formats without escapes write the same text for other calls too, so no parser can tell.
    """
    members = FORMATS[name].layout.members
    if not members or not members.text:
        return False
    if name == "gemma4":
        return any(part.lstrip().startswith((*",}]",)) for part in text.split('<|"|>')[1:])
    closing, key, call_end = members.reserved
    after_closing = [part.lstrip() for part in text.split(closing)[1:]]
    if any(part.startswith(key) for part in after_closing):
        return True
    ends_call = any(part.startswith(call_end) for part in after_closing)
    ends_call |= f"\n{call_end}" in f"\n{text}"
    return ends_call and key in text.split(call_end, 1)[1]  # That may be the next call's.


def random_value(name, kind, rng, depth=0):
    if kind == "string":
        while True:
            text = "".join(
                rng.choice(tags_of(name) if rng.random() < 0.4 else WORDS)
                for _ in range(rng.randrange(6))
            )
            if (depth and name != "gemma4") or not is_ambiguous(name, text):
                return text
    if kind in ("array", "object"):
        kinds = [*TYPES.values(), "null"] if depth < 3 else ["string"]
        items = [
            random_value(name, rng.choice(kinds), rng, depth + 1) for _ in range(rng.randrange(4))
        ]
        return items if kind == "array" else dict(zip(("a", "b c", "é"), items, strict=False))
    choices = {"integer": [0, -7, 2**70], "number": [1.0, -2.5e-9], "boolean": [True, False]}
    return rng.choice(choices.get(kind, [None]))


def random_calls(name, rng):
    def arguments():
        keys = rng.sample([*TYPES], rng.randrange(4))
        return {key: random_value(name, TYPES[key], rng) for key in keys}

    return [(rng.choice(TOOLS).function.name, arguments()) for _ in range(rng.randint(1, 3))]


def thinking(name, thought):
    reasoning = reasoning_for(name)
    gap = reasoning.frames.start if reasoning.frames else "\n\n"
    return reasoning.start + thought + reasoning.end + gap


def test_every_format_has_a_writer():
    assert {id(FORMATS[name]) for name in WRITERS} == set(map(id, FORMATS.values()))


@every_format
def test_random_calls_parse_back_exactly_however_they_are_cut(name):
    rng = random.Random(0)
    for _ in range(120):
        calls, thought = random_calls(name, rng), rng.choice(["", "Hm."])
        reply = (thought and thinking(name, thought)) + WRITERS[name](calls)
        whole = parse(name, [reply])
        assert (*whole[:2], exactly(whole[2])) == (thought, "", exactly(calls)), reply
        assert parse(name, chunks(reply, rng)) == whole, reply


@every_format
def test_damaged_replies_parse_alike_however_they_are_cut_and_lose_no_word(name):
    rng, with_calls = random.Random(1), 0
    for _ in range(120):
        call = WRITERS[name]([("get", {"text": "kept", "items": ["kept"]})])
        fragments = [*tags_of(name), *reasoning_for(name).markers, *'{}[]"\\<>;, \n', call, call]
        parts = [rng.choice(fragments) for _ in range(rng.randint(1, 8))]
        reply = "".join(p[: rng.randint(0, len(p))] if rng.random() < 0.2 else p for p in parts)
        options = {"thinking_opened": rng.random() < 0.2, "parallel": rng.random() < 0.8}
        whole = parse(name, [reply], **options)
        assert parse(name, chunks(reply, rng), **options) == whole, reply
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in whole[2])
        assert str(whole).count("kept") == reply.count("kept"), reply
        with_calls += bool(whole[2])
    assert with_calls > 3


@every_format
def test_a_turn_reads_the_same_wherever_its_prefill_ends(name):
    calls = [("get", {"text": "a b", "count": 2})]
    turn = thinking(name, "Hm, yes.") + WRITERS[name](calls)
    for cut in range(len(turn.removesuffix("<|end_message|>"))):
        thought, content, read = parse(name, turn[cut:], prefill=turn[:cut])
        assert thought == "Hm, yes."[max(cut - turn.index("Hm"), 0) :]
        assert (content, exactly(read)) == ("", exactly(calls))
    assert parse(name, [""], prefill=turn) == ("", "", [])


@pytest.mark.parametrize("name", [name for name in WRITERS if not FORMATS[name].frames])
def test_calls_count_if_they_end_the_thinking_and_the_turn(name):
    calls = [("get", {"text": "hi"}), ("get_more", {})]
    text = WRITERS[name](calls)
    thought = f"I need it.\n{text}"
    for ending in ("", "\n", "\n</think>", "</think>\n\n"):
        reply = f"<think>\n{thought}{ending}"
        whole = parse(name, [reply])
        assert (*whole[:2], exactly(whole[2])) == ("I need it.", "", exactly(calls))
        assert parse(name, reply) == whole
        assert parse(name, reply, cut_short=True) == (thought, "", [])
    assert parse(name, f"<think>\n{thought}\n</think>\n\nNo.") == (thought, "No.", [])
    assert parse(name, f"<think>\n{thought}\nOr not.") == (f"{thought}\nOr not.", "", [])
    drafted = parse(name, f"<think>\n{thought}\n</think>\n\n{WRITERS[name](calls[1:])}")
    assert drafted == (thought, "", [("get_more", "{}")])
    _, content, read = parse(name, [f"<think>\n{thought}"], parallel=False)
    assert len(read) == 1 and "get_more" in content and text.endswith(content)


@pytest.mark.parametrize("name", ["gpt-oss", "inkling"])
def test_a_framed_call_counts_if_it_ends_the_thinking_and_the_turn(name):
    frames, call = FORMATS[name].frames, ("get", '{"text":"hi"}')
    text = WRITERS[name]([("get", {"text": "hi"})]).removesuffix(frames.end).replace(": ", ":")
    thought = f"I need it.\n{text}"
    for earlier in ("", thinking(name, "")):
        for ending in ("", frames.end):
            reply = earlier + frames.thought + thought + ending
            assert parse(name, [reply]) == parse(name, reply) == ("I need it.", "", [call])
            assert parse(name, reply, cut_short=True) == (thought, "", [])
    assert parse(name, thinking(name, thought) + frames.answer + "No.") == (thought, "No.", [])
    assert parse(name, f"{frames.thought}{thought}\nOr not.") == (f"{thought}\nOr not.", "", [])
    prose = "Send it to=functions.get or to get."
    assert parse(name, frames.thought + prose) == (prose, "", [])


def work_of(parse_it, monkeypatch):
    """The calls that parsing makes, and the characters that its readers are given, take or join."""
    work = 0

    def count_call(frame, event, argument):
        nonlocal work
        work += 1

    def counting(method, size):
        def counted(reader, *arguments):
            nonlocal work
            result = method(reader, *arguments)
            work += size(reader, result)
            return result

        return counted

    with monkeypatch.context() as patch:
        patch.setattr(Reader, "add", counting(Reader.add, lambda reader, _: len(reader._text)))
        for method in ("_take", "since"):
            patch.setattr(Reader, method, counting(getattr(Reader, method), lambda _, t: len(t)))
        sys.setprofile(count_call)
        try:
            parse_it()
        finally:
            sys.setprofile(None)
    return work


@every_format
def test_work_is_linear_in_the_length_of_a_reply(name, monkeypatch):
    call = WRITERS[name]([("get", {"text": "@"})])
    head, tail = call.split("@")
    in_list = WRITERS[name]([("get", {"items": ["@"]})]).split("@")[0]
    start, markers = reasoning_for(name).start, FORMATS[name].markers
    shapes = [
        *((before, call + "\n") for before in ("", start)),
        *(("", unit) for unit in (head, in_list, "< ", " ")),
        *((head, unit) for unit in (tail, "word ", "[", "\n" + "\n".join(markers))),
        *((head, f"\n{marker}") for marker in markers[-2:]),
        (call, "word "),
        (start, "\n" + head),
    ]
    for before, unit in shapes:
        works = []
        for repeats in (12, 48):
            text = before + unit * max(repeats, repeats * 12 // len(unit))
            pieces = [text[i : i + 16] for i in range(0, len(text), 16)]
            works.append(work_of(lambda: parse(name, pieces), monkeypatch))  # noqa: B023
        assert works[1] < 4.5 * works[0], (before, unit)
