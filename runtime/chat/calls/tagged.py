"""Formats that put each argument between tags, with no escaping.

A value may therefore hold the format's own tags. A tag ends the value only if the text after it can
be the rest of the call, and the tool's schema decides the cases that remain.
"""

import re
from collections.abc import Container
from dataclasses import dataclass, replace

from runtime.chat.calls.format import NAME, CallRead, Schemas, ToolFormat
from runtime.chat.calls.layout import Layout, Members, Wrapper
from runtime.chat.literals import as_object, quote
from runtime.chat.parameters import Parameters
from runtime.chat.reader import SPACES, Read, Reader

DSML = "\uff5cDSML\uff5c"
_KEY_AND_KIND = re.compile(r'(.*) string="(true|false)"')


@dataclass(frozen=True)
class _Tags:
    block: str  # Comes before a call, or before a run of calls. The model may leave it out.
    call: str
    name_end: str
    key: str
    key_end: tuple[str, ...]
    value_end: str
    call_end: str
    padding: str = ""  # Stands on both sides of a value, and is no part of it.

    @property
    def reserved(self) -> tuple[str, ...]:
        return self.value_end, self.key, self.call_end

    def read(self, reader: Reader, schemas: Schemas) -> CallRead:
        yield from reader.skip(self.block)
        if (name := (yield from self._read_name(reader))) is None:
            return None
        parameters, members = schemas.get(name) or Parameters({}), dict[str, str]()
        while not (yield from reader.skip_spaced(self.call_end)):
            if (key_and_kind := (yield from self._read_key(reader))) is None:
                return None
            key, kind = key_and_kind
            members[key] = ""
            types = parameters.types(key)
            is_literal = kind == "false" if kind else bool(types) and "string" not in types
            text = yield from self._read_value(reader, parameters, members, is_literal)
            if text is None:
                return None
            typed_by = Parameters({}) if kind else parameters
            members[key] = quote(text) if kind == "true" else typed_by.as_json(key, text)
        return name, as_object(members)

    def _read_name(self, reader: Reader) -> Read[str | None]:
        if not (yield from reader.skip_spaced(self.call)):
            return None
        name = _unquoted((yield from reader.span(NAME)))
        return name if name and (yield from reader.skip(self.name_end)) else None

    def _read_key(self, reader: Reader) -> Read[tuple[str, str] | None]:
        """A parameter's name, and the value of its `string` attribute if it has one."""
        if not (yield from reader.skip(self.key)):
            return None
        text = yield from reader.span(NAME)
        for tag in self.key_end:
            if not (yield from reader.skip_spaced(tag)):
                return None
        marked = _KEY_AND_KIND.fullmatch(text)
        return (_unquoted(marked[1]), marked[2]) if marked else (_unquoted(text), "")

    def _read_value(
        self, reader: Reader, parameters: Parameters, taken: Container[str], is_literal: bool
    ) -> Read[str | None]:
        start = reader.mark()
        is_padded = yield from reader.sees(self.padding or "\n")
        if is_literal:  # A tag within one of its strings is certainly text.
            yield from reader.span(SPACES)
            if (yield from reader.literal(python=True)) is None:
                reader.rewind(start)
        quotes_tags = False
        while (yield from reader.until(self.reserved)):
            end, starts_line = reader.mark(), reader.previous == "\n"
            if is_closed := (yield from reader.skip(self.value_end)):
                yield from reader.span(SPACES)
            following = reader.mark()
            # The model sometimes starts a line with the next tag, without closing this value.
            may_end = is_closed or starts_line
            if (yield from reader.skip(self.call_end)):
                is_plain = is_closed and not quotes_tags
                is_plain = is_plain and (yield from self._skip_block_end(reader))
                ends = may_end and not (yield from self._find_stray_end(reader, is_plain))
            elif (yield from reader.sees(self.key)):
                key = yield from self._read_key(reader)
                # A parameter that the schema lacks must follow a value that was closed as usual.
                is_usual = is_closed and (starts_line or not (self.padding and is_padded))
                ends = key is not None and (
                    (may_end and key[0] not in taken and parameters.expects(key[0]))
                    or (is_usual and not quotes_tags)
                )
            else:
                continue
            if ends:
                reader.rewind(following)
                text = reader.since(start).removesuffix(reader.since(end))
                last = self.padding if is_closed else "\n"
                return text.removeprefix(self.padding).removesuffix(last)
            quotes_tags = True
        return None

    def _find_stray_end(self, reader: Reader, is_plain: bool) -> Read[bool]:
        """Read up to the end of a value that no later call has opened, if there is one.

        It shows that the tags which seemed to end the call were text within that value.
        `is_plain` says that nothing casts doubt on those tags. Prose after them may then quote
        closing tags, so only an end that is just like a real one counts.
        """
        while (yield from reader.until((self.value_end, self.call))):
            place, is_padded = reader.mark(), reader.previous.endswith(self.padding)
            if (yield from reader.skip(self.value_end)):
                yield from reader.span(SPACES)
                if (yield from reader.sees(self.key, self.call_end)) and (
                    not is_plain or (is_padded and (yield from self._reads_as_rest(reader)))
                ):
                    reader.rewind(place)
                    return True
            elif (yield from self._read_name(reader)) and (yield from reader.skip_spaced(self.key)):
                return False
        return False

    def _reads_as_rest(self, reader: Reader) -> Read[bool]:
        """Whether a parameter follows, or the call's end and then another call or nothing."""
        if not (yield from reader.skip(self.call_end)):
            return (yield from self._read_key(reader)) is not None
        if not (yield from self._skip_block_end(reader)):
            return False
        yield from reader.span(SPACES)
        openers = filter(None, (self.block, self.call))
        return not (yield from reader.peek()) or (yield from reader.sees(*openers))

    def _skip_block_end(self, reader: Reader) -> Read[bool]:
        """After a call, consume its block's end. A format or a next call may leave that out."""
        return (
            not self.block
            or (yield from reader.skip_spaced("</" + self.block[1:]))
            or (yield from reader.sees(self.call))
        )


def _unquoted(text: str) -> str:
    return text.strip().strip("\"'")


def _invoke_format(block: str, prefix: str, text: str = "", other: str = "") -> ToolFormat:
    """A format of `invoke` tags within a `block` tag. `text` and `other` mark a value's kind."""
    tags = _Tags(
        f"<{block}>",
        f"<{prefix}invoke name=",
        ">",
        f"<{prefix}parameter name=",
        (">",),
        f"</{prefix}parameter>",
        f"</{prefix}invoke>",
    )
    as_text, as_other = (
        Wrapper(f'{tags.key}"$key"{attribute}>', f"{tags.value_end}\n")
        for attribute in (text, other)
    )
    return ToolFormat(
        tags.read,
        Layout(
            f'{tags.call}"$name">\n',
            f"{tags.call_end}\n",
            begin=f"<{block}>\n",
            end=f"</{block}>",
            members=Members(as_other, as_text, reserved=tags.reserved),
        ),
        openers=(tags.block, tags.call),
        trailers=(f"</{block}>",),
        markers=(tags.block, f"</{block}>", *tags.reserved, *filter(None, [prefix.strip()])),
    )


_QWEN = _Tags(
    "<tool_call>", "<function=", ">", "<parameter=", (">",), "</parameter>", "</function>", "\n"
)
_QWEN_VALUE = Wrapper("<parameter=$key>\n", "\n</parameter>\n")
QWEN3_CODER = ToolFormat(
    _QWEN.read,
    Layout(
        "<tool_call>\n<function=$name>\n",
        "</function>\n</tool_call>",
        between="\n",
        members=Members(_QWEN_VALUE, _QWEN_VALUE, reserved=_QWEN.reserved),
    ),
    openers=(_QWEN.block, _QWEN.call),
    trailers=("</tool_call>",),
    markers=(_QWEN.block, "</tool_call>", _QWEN.call, *_QWEN.reserved),
)

_GLM = _Tags(
    "",
    "<tool_call>",
    "",
    "<arg_key>",
    ("</arg_key>", "<arg_value>"),
    "</arg_value>",
    "</tool_call>",
)


def _glm_layout(gap: str) -> Layout:
    value = Wrapper(f"<arg_key>$key</arg_key>{gap}<arg_value>", f"</arg_value>{gap}")
    members = Members(value, value, reserved=_GLM.reserved)
    return Layout(f"<tool_call>$name{gap}", "</tool_call>", between=gap, members=members)


GLM45 = ToolFormat(
    _GLM.read,
    _glm_layout("\n"),
    openers=(_GLM.call,),
    markers=(_GLM.call, *_GLM.key_end, *_GLM.reserved),
)
GLM47 = replace(GLM45, layout=_glm_layout(""))
MINIMAX_M2 = _invoke_format("minimax:tool_call", "")
DEEPSEEK_V32, DEEPSEEK_V4 = (
    _invoke_format(DSML + block, DSML, ' string="true"', ' string="false"')
    for block in ("function_calls", "tool_calls")
)
DEEPSEEK_V41 = _invoke_format(f"{DSML} calls", f"{DSML} ", ' string="true"', ' string="false"')
