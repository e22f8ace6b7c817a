"""What a `quantization_config` says, whichever tool wrote it."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from model_executor.weights.formats.registry import Format

HEAD_MODULE = "lm_head"


class Scheme(NamedTuple):
    """Both functions take a module's name in the checkpoint."""

    format_of: Callable[[str], Format | None]  # None if the method does not apply to it.
    is_left_out: Callable[[str], bool] = lambda _: False
    quantizes_head: bool = False  # If set, `format_of` is asked about the head too.


def any_pattern(patterns: Iterable[str], then: str = "") -> Callable[[str], bool]:
    """Whether a name starts with one of the regular expressions, followed by `then`."""
    compiled = []
    for pattern in patterns:
        try:
            compiled.append(re.compile(f"(?:{pattern}){then}"))
        except re.error as error:
            raise ValueError(f"module {pattern!r} is a bad pattern: {error}") from error
    return lambda name: any(one.match(name) for one in compiled)


def listed_as_in_transformers(entries: list[str]) -> Callable[[str], bool]:
    """An entry is a name's end, or a pattern for its start up to a dot."""
    starts, ends = any_pattern(entries, r"(?:(?<=\.)|(?=\.|$))"), tuple(entries)
    return lambda name: name.endswith(ends) or starts(name)


def lists_head(entries: Iterable[str]) -> bool:
    """A multimodal release may put its wrapper's prefix before the head's name."""
    return any(HEAD_MODULE in entry for entry in entries)
