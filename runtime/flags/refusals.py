"""A parser that names every bad flag in one message, where argparse would stop at the first."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from distributed.errors import StartupError

_FLAG = re.compile(r"--[\w-]+(=|$)")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(message)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        try:
            flags, unknown = self.parse_known_args(args, namespace)
        except StartupError as error:
            self.error("; ".join(problems_of(self, args)) or str(error))
        if unknown:
            self.error(_unrecognized(unknown))
        return flags


def problems_of(parser: argparse.ArgumentParser, argv: Sequence[str]) -> list[str]:
    """What is wrong with each flag of `argv`, found by parsing one flag at a time."""
    problems, unknown = [], []
    for words in _by_flag(argv):
        try:
            unknown += parser.parse_known_args(words)[1]
        except StartupError as error:
            problems.append(str(error))
    return [*dict.fromkeys(problems), *([_unrecognized(unknown)] if unknown else [])]


def _by_flag(argv: Sequence[str]) -> list[list[str]]:
    groups: list[list[str]] = [[]]
    for word in argv:
        # A key that starts with dashes must not be named as an unknown flag.
        is_key = len(groups[-1]) == 1 and groups[-1][0].endswith("api-key")
        if _FLAG.match(word) and not is_key:
            groups.append([])
        groups[-1].append(word)
    return groups


def _unrecognized(words: Sequence[str]) -> str:
    # Leave out an unknown flag's value, which for a misspelt `--api-key` is the key.
    names = [word.partition("=")[0] for word in words if word.startswith("--")]
    return f"unrecognized arguments: {' '.join(names or words)}"
