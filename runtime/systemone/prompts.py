"""From questions to token ids: a prompt, perhaps a canvas, and where each label is to be read."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from model_executor.models.spec import Canvas
from runtime.errors import RequestError
from runtime.systemone.schema import Noul, Question, SchemaError
from runtime.text.tokenizer import Tokenizer

DEFAULT_INSTRUCTIONS = "Which of these describes the state best?"


class Slot(NamedTuple):
    question: Question
    position: int  # Among the output tokens.
    label_ids: list[int]


class Probe(NamedTuple):
    """One request to the engine."""

    prompt_ids: list[int]
    canvas: list[int] | None
    slots: list[Slot]


def next_token_probes(
    tokenizer: Tokenizer, state: str, questions: Sequence[Question]
) -> list[Probe]:
    """One for each question. They all start with the state, so it is prefilled once."""
    opening = tokenizer.chat_frame()[1]
    if opening.rstrip().endswith("<think>"):
        raise RequestError(
            "this model's chat template forces reasoning, so it cannot start with a label"
        )
    probes = []
    for question in questions:
        label = "yes or no" if isinstance(question.asked, Noul) else "the letter of the best option"
        request = f"{_describe(question, 'Question')}\nAnswer with {label}."
        slot = Slot(question, 0, _label_ids(tokenizer, question, opening, ""))
        probes.append(Probe(_prompt(tokenizer, state, request), None, [slot]))
    return probes


def canvas_probes(
    tokenizer: Tokenizer, state: str, questions: Sequence[Question], canvas: Canvas
) -> list[Probe]:
    """As few as hold the questions in order. The form is a line each: its number and a mask."""
    if tokenizer.eos_token_id is None:
        raise RequestError("the tokenizer has no end-of-sequence token to close a canvas with")
    probes, remaining = [], list(questions)
    while remaining:
        form, seed, slots = "", [], list[Slot]()
        for number, question in enumerate(remaining, start=1):
            stem = f"{form}\n{number}:" if form else f"{number}:"
            before = tokenizer.encode_plain(stem)
            if len(before) + 2 > canvas.length:  # The label and the end-of-sequence token.
                break
            slots.append(Slot(question, len(before), _label_ids(tokenizer, question, stem, " ")))
            form, seed = (
                f"{stem} {next(iter(question.alternatives))}",
                [*before, slots[-1].label_ids[0]],
            )
        if not slots or any(seed[slot.position] != slot.label_ids[0] for slot in slots):
            raise SchemaError(("questions", remaining[0].name), "its answer does not fit a canvas")
        for slot in slots:
            seed[slot.position] = canvas.mask_id
        seed += [tokenizer.eos_token_id] + [tokenizer.pad_token_id] * (
            canvas.length - len(seed) - 1
        )
        listed = (
            _describe(slot.question, f"Question {n}") for n, slot in enumerate(slots, start=1)
        )
        request = _paragraphs(
            [*listed, "Reply with a line for each question: its number, a colon and one label."]
        )
        probes.append(Probe(_prompt(tokenizer, state, request), seed, slots))
        del remaining[: len(slots)]
    return probes


def _prompt(tokenizer: Tokenizer, state: str, request: str) -> list[int]:
    text = _paragraphs([f"State:\n{state}", request])
    return tokenizer.encode_quoted(text, "state")


def _describe(question: Question, title: str) -> str:
    lines = [f"{label}. {text}" if text else label for label, text in question.alternatives.items()]
    return "\n".join([f"{title}: {question.instructions or DEFAULT_INSTRUCTIONS}", *lines])


def _paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(texts)


def _label_ids(tokenizer: Tokenizer, question: Question, stem: str, gap: str) -> list[int]:
    """Each label must add exactly one token of its own to `stem`."""
    before, ids = tokenizer.encode_plain(stem), list[int]()
    for label in question.alternatives:
        *start, last = tokenizer.encode_plain(stem + gap + label)
        if start != before or last in ids:
            location = ("questions", question.name)
            raise SchemaError(
                location, f"the label {label!r} is not one token in this model's vocabulary"
            )
        ids.append(last)
    return ids
