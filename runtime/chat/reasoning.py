"""How models mark their thinking."""

from collections.abc import Mapping
from dataclasses import dataclass

from runtime.chat.frames import HARMONY, INKLING, Frames


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str
    tokens: tuple[str, ...] = ()  # The special tokens, where `start` and `end` are not just those.
    frames: Frames | None = None

    @classmethod
    def of(cls, frames: Frames) -> "ReasoningFormat":
        return cls(frames.thought, frames.end, frames.markers, frames)

    @property
    def markers(self) -> tuple[str, ...]:
        return self.tokens or (self.start, self.end)

    # Only the prompt's very end counts: a marker before it may be a user's own text.
    def opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.start)

    def closed_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.end)


# The models that use <think> differ only in whether the template or the model writes it. The prompt
# shows which, so one format serves them all.
_THINK = ReasoningFormat("<think>", "</think>")
_GEMMA4 = ReasoningFormat("<|channel>thought", "<channel|>", ("<|channel>", "<channel|>"))
_GPT_OSS, _INKLING = ReasoningFormat.of(HARMONY), ReasoningFormat.of(INKLING)
_MISTRAL = ReasoningFormat("[THINK]", "[/THINK]")
REASONING_FORMATS: Mapping[str, ReasoningFormat] = {
    "qwen3": _THINK,  # A format's first name is the one that is reported.
    "deepseek-r1": _THINK,
    "deepseek-v3": _THINK,
    "deepseek-v4": _THINK,
    "deepseek-v41": _THINK,
    "gemma4": _GEMMA4,
    "glm45": _THINK,
    "gpt-oss": _GPT_OSS,
    "inkling": _INKLING,
    "kimi_k2": _THINK,
    "minimax": _THINK,
    "minimax-append-think": _THINK,
    "mistral": _MISTRAL,
    "qwen3-thinking": _THINK,
}
# A template has the first format of which it holds any text.
_SIGNS = (
    (_INKLING, ("<|message_model|>",)),
    (_GPT_OSS, ("<|channel|>",)),
    (_GEMMA4, _GEMMA4.markers),
    (_MISTRAL, _MISTRAL.markers),
    (_THINK, _THINK.markers),
)


def detect_reasoning_format(template: str) -> ReasoningFormat | None:
    return next((found for found, texts in _SIGNS if any(t in template for t in texts)), None)


def choose_reasoning_format(name: str | None, template: str) -> ReasoningFormat | None:
    """The format that `--reasoning-parser` names.

    Some formats need no flag. Their markers are special tokens, so an unparsed reply would run its
    thinking and its answer together.
    """
    shown = detect_reasoning_format(template)
    if name is None:
        return shown if shown in (_GEMMA4, _GPT_OSS, _INKLING) else None
    return REASONING_FORMATS.get(name, shown)


def reasoning_format_name(found: ReasoningFormat | None, asked: str | None) -> str | None:
    """A value of `--reasoning-parser` that gives `found`, which is `asked` if that does."""
    names = [name for name, one in REASONING_FORMATS.items() if one == found]
    return asked if asked in names else next(iter(names), None)
