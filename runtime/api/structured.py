"""The fields that ask for structured output."""

from typing import Any, Literal

import msgspec

from runtime.api.fields import require_tokenizer
from runtime.errors import RequestError
from runtime.frontend.front_end import FrontEnd
from runtime.frontend.request import Grammar
from runtime.grammar.builder_process import JsonSource, RegexSource, Source
from runtime.grammar.sources import check_size

Schema = dict[str, Any]


class _NamedSchema(msgspec.Struct):
    schema: Schema | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _NamedSchema | None = None


async def compile_grammar(
    front_end: FrontEnd,
    json_schema: str | Schema | None,
    regex: str | None,
    response_format: ResponseFormat | None = None,
    prefix: str = "",
) -> Grammar | None:
    """The grammar for `json_schema`, `regex` or `response_format`. At most one may be set."""
    asked: list[Source] = []
    if response_format and response_format.type == "json_object":
        asked.append(JsonSource(None, prefix + "response_format"))
    elif response_format and response_format.type == "json_schema":
        if not (named := response_format.json_schema) or named.schema is None:
            raise RequestError("this type needs a schema", "response_format.json_schema.schema")
        asked.append(JsonSource(named.schema, prefix + "response_format"))
    if json_schema not in (None, ""):
        field = prefix + "json_schema"
        asked.append(JsonSource(_as_schema(json_schema, field), field))
    if regex:
        asked.append(RegexSource(regex, prefix + "regex"))
    if len(asked) > 1:
        first = asked[0].field.removeprefix(prefix)
        raise RequestError(f"cannot be combined with {first}", asked[1].field)
    return await make_grammar(front_end, asked[0]) if asked else None


async def make_grammar(front_end: FrontEnd, source: Source) -> Grammar:
    require_tokenizer(front_end, source.field)
    return Grammar(await front_end.grammar_builders.build(source), source.field)


def _as_schema(schema: str | Schema | None, field: str) -> Schema | None:
    if not isinstance(schema, str):
        return schema
    check_size(len(schema), field)
    try:
        return msgspec.json.decode(schema, type=Schema)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"must be a JSON object: {error}", field) from error
