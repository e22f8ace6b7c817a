"""argparse types that parse and check the values of flags."""

import argparse
import json
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from distributed.network import split_address


def checked(
    kind: Callable[[str], Any], wanted: str, is_valid: Callable[[Any], bool]
) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if is_valid(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {wanted}, got {text!r}")

    return parse


positive_int = checked(int, "a positive integer", lambda value: 0 < value < 2**31)
chunk = checked(int, "a positive integer or -1", lambda value: value > 0 or value == -1)
fraction = checked(float, "a fraction above 0 and at most 1", lambda value: 0 < value <= 1)
positive = checked(float, "a number above 0 and at most 1e6", lambda value: 0 < value <= 1e6)
port = checked(int, "a port from 0 to 65535", lambda value: 0 <= value < 2**16)
index = checked(int, "an index from 0", lambda value: value >= 0)
seconds = checked(float, "1 to 1e7 seconds", lambda value: 1 <= value <= 1e7)


def _scaled(text: str) -> int:
    """An integer, perhaps with a decimal or binary suffix: 32k is 32,000, and 32Ki is 32,768."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)(k|M|G|Ki|Mi|Gi)", text)):
        return int(text)
    number, suffix = found.groups()
    base = 1024 if suffix.endswith("i") else 1000
    return int(Fraction(number) * base ** ("KMG".index(suffix[0].upper()) + 1))


token_count = checked(
    _scaled, "a positive integer, such as 32768 or 32Ki", lambda value: 0 < value < 2**31
)


def _is_address(text: str) -> bool:
    host, port = split_address(text)
    return host not in ("", "0.0.0.0", "::") and 0 < port < 2**16


address = checked(str, "HOST:PORT, as the other nodes reach it", _is_address)

# As browsers write an origin: in lower case, with no slash at the end.
origin = checked(
    lambda text: text.lower().removesuffix("/"),
    "* or an origin, such as https://chat.example.com",
    lambda text: bool(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", text)),
)


def gpu_ids(text: str) -> list[int]:
    return [index(part) for part in text.split(",")]


def dtype(name: str) -> str:
    return {"bf16": "bfloat16", "half": "float16", "float": "float32"}.get(name, name)


json_object = checked(json.loads, "a JSON object", lambda value: isinstance(value, dict))


def key(text: str) -> str:
    """An API key. An empty key is refused, as it most likely comes from an unset variable."""
    if not (text.isascii() and text.isprintable() and text and text == text.strip()):
        raise argparse.ArgumentTypeError("expected printable ASCII, with no space at either end")
    return text
