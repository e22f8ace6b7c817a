"""From the arguments of `Engine`'s methods to request bodies, and from a body to its answer."""

import json
import os
import warnings
from collections.abc import AsyncGenerator, Mapping
from contextlib import nullcontext
from difflib import get_close_matches
from typing import Any

import msgspec

from runtime.api.body import parse_json
from runtime.api.generate import KNOWN_FIELDS, prepare_generate
from runtime.errors import RequestError
from runtime.frontend.front_end import FrontEnd
from runtime.frontend.progress import progress_bar

SUBMITTED = object()


def as_body(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields go through JSON, so that they get the checks that HTTP applies."""
    try:
        sampling = msgspec.to_builtins(fields.get("sampling_params"), enc_hook=_plain)
        json.dumps(sampling, allow_nan=False)  # msgspec would write NaN as null.
        return parse_json(msgspec.json.encode(fields, enc_hook=_plain))
    except (TypeError, ValueError) as error:
        raise RequestError(f"the request cannot be written as JSON: {error}") from error


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers, and torch's tensors.
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def generate_body(
    text: Any, sampling_params: Any, input_ids: Any, prompt: Any, fields: Mapping[str, Any]
) -> dict[str, Any]:
    """A `/generate` body. HTTP ignores unknown fields, but in Python one is most likely a typo."""
    complaints = []
    if text is None and input_ids is None:
        text = prompt
    elif prompt is not None:
        complaints.append("prompt is ignored, because text or input_ids is given")
    for name in sorted(fields.keys() - KNOWN_FIELDS):
        meant = get_close_matches(name, [*KNOWN_FIELDS, "prompt", "progress"], n=1, cutoff=0.8)
        advice = f"; did you mean {meant[0]!r}?" if meant else ""
        complaints.append(f"the unknown keyword {name!r} is ignored{advice}")
    for complaint in complaints:
        warnings.warn(complaint, stacklevel=3)
    return as_body(
        {"text": text, "sampling_params": sampling_params, "input_ids": input_ids, **fields}
    )


async def run_generate(
    front_end: FrontEnd, body: dict[str, Any], progress: bool
) -> AsyncGenerator[Any, None]:
    """Yield the answer, or for a stream `SUBMITTED` and then the chunks. Closing it aborts."""
    try:
        with front_end.accept_call():
            call = await prepare_generate(front_end, body)
            with (
                front_end.require_ready().submit(call.requests) as job,
                progress_bar(job) if progress else nullcontext(),
            ):
                if call.stream:
                    yield SUBMITTED
                    async for chunk in call.chunks(job):
                        yield chunk
                    return
                await job.wait()
        yield call.response(job)
    except RequestError as error:
        if error.item is None or not _is_batch(body):
            raise
        problem = f"{error.problem} (item {error.item} of the batch)"
        raise RequestError(problem, error.param, error.status, error.item) from None


def _is_batch(body: Mapping[str, Any]) -> bool:
    prompts = body["text"] or body["input_ids"]
    return isinstance(prompts, list) and any(not isinstance(first, int) for first in prompts[:1])
