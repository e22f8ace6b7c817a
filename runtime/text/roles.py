"""Gives messages the roles that a chat template shows, so that none is refused or dropped."""

from collections.abc import Callable
from itertools import groupby, takewhile

from runtime.text.tool_prompts import Turn

# Whether the template renders the text of every message, given messages with these roles.
Shows = Callable[[tuple[str, ...]], bool]
_DIALOGUE = ("user", "assistant", "user")


def in_shown_roles(turns: list[Turn], shows: Shows) -> list[Turn]:
    """A system message that would be lost stays in place as user text.

    Moving that text to the front would instead change the cached prefix.
    """
    if not shows(_DIALOGUE):  # Such a template is not for conversations, so probes prove nothing.
        return turns
    leading = [*takewhile(_is_system, turns)]
    rest = turns[len(leading) :]
    if len(leading) > 1 and not shows(("system", "system", "user")):
        leading = [_joined(leading)]
    # Mistral Nemo's template shows the system message only if the user spoke last.
    is_mid_turn = rest and rest[-1]["role"] in ("assistant", "tool") and shows(_DIALOGUE[:2])
    if leading and not shows(("system", *_DIALOGUE[: 2 if is_mid_turn else 1])):
        leading, rest = [], [*map(_as_user, leading), *rest]
    opening = ("system",) if leading else ()
    if any(map(_is_system, rest)) and not shows((*opening, *_DIALOGUE, "system")):
        rest = [_as_user(turn) if _is_system(turn) else turn for turn in rest]
    if not shows(("user", "user")):
        runs = groupby(rest, lambda turn: turn["role"])
        rest = [one for role, run in runs for one in ([_joined([*run])] if role == "user" else run)]
    return leading + rest


def _is_system(turn: Turn) -> bool:
    return bool(turn["role"] == "system")


def _as_user(turn: Turn) -> Turn:
    return turn | {"role": "user"}


def _joined(turns: list[Turn]) -> Turn:
    return turns[0] | {"content": "\n".join(turn["content"] for turn in turns)}
