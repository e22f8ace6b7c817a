"""`--log-requests`: one line for each call."""

import json
import logging
import os
import socket
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from logging.handlers import WatchedFileHandler
from pathlib import Path
from typing import Any

from distributed.errors import StartupError
from runtime.frontend.call_record import CallRecord
from runtime.frontend.generation import Job
from runtime.frontend.request import GenerationRequest
from runtime.text.tokenizer import Tokenizer

SAMPLING_LEVEL, TEXT_LEVEL, WHOLE_TEXT_LEVEL = 1, 2, 3
# Below `WHOLE_TEXT_LEVEL`, a line has this many prompts and outputs, of this many characters each.
SHOWN_TEXTS = 4
SHOWN_CHARACTERS = 2048
_SAMPLING = ("choices", "max_tokens", "temperature", "top_k", "top_p", "min_p", "seed")


class RequestLog:
    def __init__(self, flags: Namespace, tokenizer: Callable[[], Tokenizer | None]) -> None:
        """`tokenizer` is a function, because the log opens before the tokenizer has loaded."""
        self._level = flags.log_requests_level
        self._is_json = flags.log_requests_format == "json"
        self._tokenizer = tokenizer
        # The longer key goes first, in case it holds the other.
        keys = filter(None, (flags.api_key, flags.admin_api_key))
        self._keys = sorted(keys, key=len, reverse=True)
        self._handlers = [_open(target) for target in dict.fromkeys(flags.log_requests_target)]

    def write(self, record: CallRecord) -> None:
        fields = {name: value for name, value in self._fields(record).items() if value is not None}
        if self._is_json:
            line = _quote(fields)
        else:
            line = " ".join(f"{name}={_quote(value)}" for name, value in fields.items())
        for handler in self._handlers:
            handler.handle(logging.makeLogRecord({"msg": line}))

    def close(self) -> None:
        for handler in self._handlers:
            handler.close()

    def _fields(self, record: CallRecord) -> dict[str, Any]:
        fields = {
            "time": datetime.fromtimestamp(record.unix_time, UTC).isoformat("T", "milliseconds"),
            "request_id": self._shown(record.id),
            "method": record.method,
            "route": record.route,
            "status": record.status,
            "seconds": round(record.ended - record.started, 4),
        }
        if error := record.error:
            fields["error_status"] = error.status
            fields["error_param"] = error.param and self._shown(error.param)
            if self._level >= TEXT_LEVEL:  # A message may quote the request.
                fields["error"] = self._shown(error.problem)
        return fields | (self._job_fields(record.job) if record.job else {})

    def _job_fields(self, job: Job) -> dict[str, Any]:
        first = job.generations[0]
        fields: dict[str, Any] = {
            "rid": self._shown(first.request.rid),
            "dp_rank": first.route.group,
            **{f"{name}_seconds": round(end - start, 4) for name, start, end in first.stages()},
            "prompt_tokens": job.prompt_tokens,
            "cached_tokens": job.cached_tokens,
            "completion_tokens": job.completion_tokens,
            "finish": Counter(one.finish.kind for one in job.generations if one.finish),
        }
        if self._level >= SAMPLING_LEVEL:
            fields["sampling"] = _sampling(first.request)
        if self._level >= TEXT_LEVEL:
            most = SHOWN_TEXTS if self._level < WHOLE_TEXT_LEVEL else None
            requests = {id(one.request): one.request for one in job.generations}.values()
            fields["prompts"] = [self._text(one.prompt_ids) for one in [*requests][:most]]
            fields["outputs"] = [self._text(one.token_ids) for one in job.generations[:most]]
        return fields

    def _text(self, token_ids: Sequence[int]) -> str:
        if (tokenizer := self._tokenizer()) is None:
            return self._shown(" ".join(map(str, token_ids)))
        pieces = tokenizer.text_bytes(token_ids, skip_special=False)
        return self._shown(b"".join(pieces).decode(errors="replace"))

    def _shown(self, text: str) -> str:
        """A client's text, without the keys that an agent may have pasted into it."""
        for key in self._keys:
            text = text.replace(key, "[key]")
        if self._level < WHOLE_TEXT_LEVEL and len(text) > SHOWN_CHARACTERS:
            return f"{text[: SHOWN_CHARACTERS // 2]} ... {text[-SHOWN_CHARACTERS // 2 :]}"
        return text


def _sampling(request: GenerationRequest) -> dict[str, Any]:
    return {name: value for name in _SAMPLING if (value := getattr(request, name)) is not None}


def _quote(value: Any) -> str:
    """JSON that also escapes whatever could break the line or steer a terminal, such as U+2028."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.translate({ord(c): json.dumps(c)[1:-1] for c in set(text) if not c.isprintable()})


def _open(target: str) -> logging.Handler:
    if target == "stdout":
        return logging.StreamHandler(os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8"))
    path = Path(target, f"requests-{socket.gethostname()}-{os.getpid()}.log")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return WatchedFileHandler(path, encoding="utf-8")  # It reopens a rotated file.
    except OSError as error:
        raise StartupError(f"--log-requests-target {target}: {error}") from error
