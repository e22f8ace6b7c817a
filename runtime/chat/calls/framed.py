"""Formats in which each call is a message of its own. A reader gets that message's whole text."""

import re

from runtime.chat import frames
from runtime.chat.calls.format import CallRead, Schemas, ToolFormat
from runtime.chat.calls.json_calls import read_named_call, read_object
from runtime.chat.calls.layout import Layout
from runtime.chat.reader import Reader

_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")


def _read_inkling(reader: Reader, _: Schemas) -> CallRead:
    start = reader.mark()
    yield from frames.INKLING.read_header(reader)
    if not reader.since(start).endswith(frames.INKLING.call_sign):
        return None
    return (yield from read_named_call(reader))


def _read_harmony(reader: Reader, _: Schemas) -> CallRead:
    start = reader.mark()
    is_header = yield from frames.HARMONY.read_header(reader)
    if not (is_header and (recipient := _RECIPIENT.search(reader.since(start)))):
        return None
    arguments = yield from read_object(reader, ())
    return (recipient[1], arguments) if arguments else None


def _framed(unframed: ToolFormat, messages: frames.Frames) -> ToolFormat:
    return ToolFormat(
        unframed.read,
        unframed.layout,
        bare_openers=("",),
        markers=messages.markers,
        frames=messages,
        in_thought=unframed,
    )


INKLING = _framed(
    ToolFormat(
        _read_inkling,
        Layout(
            '$name<|content_invoke_tool_json|>{"name":"$name","args":',
            "}<|end_message|>",
            between=frames.INKLING.start,
        ),
        openers=(frames.INKLING.call_sign,),
        bare_openers=("$name" + frames.INKLING.call_sign,),
    ),
    frames.INKLING,
)
GPT_OSS = _framed(
    ToolFormat(
        _read_harmony,
        # The token that follows a call ends the turn.
        Layout(
            "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>",
            "",
            between=None,
        ),
        openers=("<|channel|>", " to=functions."),
    ),
    frames.HARMONY,
)
