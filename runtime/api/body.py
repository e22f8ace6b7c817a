"""Reads a request's JSON body.

Decoding holds the GIL, so a body complex enough to stall other streams is refused undecoded.
"""

import asyncio
import re
from typing import Any

import msgspec
import numpy as np
from aiohttp import web

from runtime.errors import RequestError

MAX_BODY_BYTES = 64 * 2**20
MAX_DEPTH = 128
MAX_VALUES = 2**22
MAX_KEYS_AND_CONTAINERS = 2**19
MAX_LONE_SURROGATES = 2**16
INLINE_BYTES = 2**16
_ALL_BUT_MARKS = bytes(set(range(256)) - set(b'"[]{},:'))
# The escape of a high surrogate with no low one after it, or of a low one with no high one before.
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?i:[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]..\\ud)[c-f][0-9a-f]{2})"
)


async def read_body(request: web.Request) -> bytes:
    if (request.content_length or 0) > request.client_max_size:
        raise RequestError(f"the body is larger than {request.client_max_size} bytes", status=413)
    raw = await request.read()
    if len(raw) > INLINE_BYTES:
        await asyncio.to_thread(_check_shape, raw)
    elif raw.count(b"[") + raw.count(b"{") > MAX_DEPTH:
        _check_shape(raw)
    return raw


async def read_json(request: web.Request) -> dict[str, Any]:
    return parse_json(await read_body(request))


def parse_json(raw: bytes) -> dict[str, Any]:
    try:
        try:
            return msgspec.json.decode(raw, type=dict[str, Any])
        except msgspec.DecodeError:
            if not _LONE_SURROGATE.search(raw):
                raise
            return msgspec.json.decode(_replace_lone_surrogates(raw), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"the body is not a valid JSON object: {error}") from error


def _replace_lone_surrogates(raw: bytes) -> bytes:
    """Put U+FFFD for half an emoji, which JavaScript clients send when they cut a text short."""
    respelled = raw.replace(b"\\\\", b"\\u005c")  # Every backslash now starts an escape.
    return _LONE_SURROGATE.sub(rb"\\ufffd", respelled, MAX_LONE_SURROGATES)


def _check_shape(raw: bytes) -> None:
    unescaped = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _ALL_BUT_MARKS), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # Drop punctuation in strings.
    opens, closes = ((marks == ord(a)) | (marks == ord(b)) for a, b in ("[{", "]}"))
    if np.count_nonzero(marks == ord(",")) > MAX_VALUES:
        raise RequestError(f"the body has more than {MAX_VALUES} values")
    if np.count_nonzero(opens | (marks == ord(":"))) > MAX_KEYS_AND_CONTAINERS:
        raise RequestError(
            f"the body has more than {MAX_KEYS_AND_CONTAINERS} keys, lists and objects"
        )
    brackets = opens[opens | closes][: 2 * MAX_KEYS_AND_CONTAINERS]
    if np.where(brackets, 1, -1).cumsum().max(initial=0) > MAX_DEPTH:
        raise RequestError(f"the body is nested more than {MAX_DEPTH} deep")
