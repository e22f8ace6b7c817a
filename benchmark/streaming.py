"""One streamed request to an OpenAI-compatible server, timed chunk by chunk."""

import asyncio
import os
import time
from typing import Any

import aiohttp
import msgspec

from benchmark.settings import BenchmarkError

LONGEST_MESSAGE = 300
# Below the time after which servers close an idle connection, which could fail a request.
KEEP_ALIVE_SECONDS = 2


class Failure(msgspec.Struct):
    cause: str
    message: str


class Outcome(msgspec.Struct):
    """Times are `time.monotonic()`, which all processes of a machine share."""

    started: float
    ended: float = 0.0
    chunk_times: list[float] = []  # Of the chunks that brought tokens,
    chunk_tokens: list[int] = []  # and how many each brought.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    has_usage: bool = False
    finish_reason: str | None = None
    failure: Failure | None = None


# Only the fields that are read, since the decoder skips the others at almost no cost.
class _Delta(msgspec.Struct, gc=False):
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    def has_output(self) -> bool:
        if self.delta:
            return any(msgspec.structs.astuple(self.delta))
        return bool(self.text) or self.finish_reason is None  # A token can have no text.


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int = 0
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


def open_session() -> aiohttp.ClientSession:
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("OPENAI_API_KEY", "").strip():
        if not key.isprintable():
            raise BenchmarkError("OPENAI_API_KEY holds a line break or another control character")
        headers["Authorization"] = f"Bearer {key}"
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
        timeout=aiohttp.ClientTimeout(),  # Callers set their own.
        headers=headers,
    )


def printable(text: str | bytes) -> str:
    """A server's words as one short line that cannot steer a terminal."""
    text = text.decode(errors="replace") if isinstance(text, bytes) else text
    return "".join(c if c.isprintable() else " " for c in text[:LONGEST_MESSAGE]).strip()


async def send(
    session: aiohttp.ClientSession, url: str, body: bytes, started: float, timeout: float
) -> Outcome:
    """Latencies will count from `started`. A failure is recorded, never raised."""
    outcome, response = Outcome(started), None
    try:
        async with (
            asyncio.timeout(timeout),
            session.post(url, data=body, allow_redirects=False) as response,
        ):
            if response.status == 200:
                outcome.failure = await _read_stream(response, outcome)
            else:
                message = printable(await response.read())
                outcome.failure = Failure(f"HTTP {response.status}", message)
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
        cause = "connection" if response is None else "cut short"
        outcome.failure = Failure(cause, printable(str(error)))
    except TimeoutError:
        outcome.failure = Failure("timeout", f"not finished after {timeout:g} s")
    outcome.ended = time.monotonic()
    return outcome


async def _read_stream(response: aiohttp.ClientResponse, outcome: Outcome) -> Failure | None:
    unfinished_line = b""
    while received := await response.content.readany():
        now = time.monotonic()
        *lines, unfinished_line = (unfinished_line + received).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:") or (data := line[5:].strip()) in (b"[DONE]", b""):
                continue
            try:
                chunk = _decode_chunk(data)
            except (msgspec.DecodeError, UnicodeError) as error:
                return Failure("bad event", printable(f"{error}: {data!r}"))
            if chunk.error:
                return Failure("error event", printable(data))
            _record(chunk, now, outcome)
    if outcome.finish_reason is None:
        return Failure("cut short", printable(f"no finish_reason in the {response.content_type}"))
    if outcome.finish_reason in ("abort", "error"):
        return Failure("cut short", f"the finish_reason is {outcome.finish_reason}")
    return None


def _record(chunk: _Chunk, now: float, outcome: Outcome) -> None:
    choice, usage = chunk.choices[0] if chunk.choices else None, chunk.usage
    total = usage.completion_tokens if usage else None
    if choice:
        outcome.finish_reason = choice.finish_reason or outcome.finish_reason
        # A total that comes only at the end does not say which chunk brought which token.
        if total is not None and (outcome.has_usage or not outcome.chunk_times):
            brought = total - outcome.output_tokens
        else:
            brought = int(choice.has_output())
        if brought > 0:
            outcome.output_tokens += brought
            outcome.chunk_times.append(now)
            outcome.chunk_tokens.append(brought)
    if usage and total is not None:
        outcome.has_usage = True
        outcome.prompt_tokens, outcome.output_tokens = usage.prompt_tokens, total
        if usage.prompt_tokens_details:
            outcome.cached_tokens = usage.prompt_tokens_details.cached_tokens or 0
