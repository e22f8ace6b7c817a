"""The HTTP application, and the routes that generate."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from runtime.api.body import MAX_BODY_BYTES, read_body, read_json
from runtime.api.call import Call
from runtime.api.chat import prepare_chat
from runtime.api.completions import prepare_completion
from runtime.api.cors import allow_origins
from runtime.api.fields import require_tokenizer
from runtime.api.generate import answer_generate, prepare_generate
from runtime.api.json_errors import PromptTooLong, error_body, errors_as_json, json_response
from runtime.api.keys import require_keys
from runtime.api.messages import answer_count_tokens, prepare_message
from runtime.api.observation import observe_calls
from runtime.api.operations import Operations
from runtime.api.responses import prepare_response
from runtime.api.responses_output import overflow_events
from runtime.api.sse import DATA_EVENTS, NAMED_EVENTS, Framing
from runtime.api.tokens import answer_detokenize, answer_tokenize
from runtime.disaggregation.sides import Side, side_of
from runtime.errors import RequestError
from runtime.frontend.call_record import note_refusal
from runtime.frontend.front_end import FrontEnd
from runtime.frontend.generation import Job
from runtime.frontend.metrics import HttpCounts
from runtime.systemone.gateway import decide
from runtime.systemone.schema import SchemaError

RANK_HEADER = "X-Data-Parallel-Rank"
PROBES = ("/health", "/health_generate", "/ready")
# A response with more logprobs, choices or tokens than this is built off the event loop.
INLINE_LOGPROBS = 10_000
INLINE_CHOICES = 512
INLINE_TOKENS = 4096
EVENTS_PER_TURN = 32  # The most events that a stream writes before other clients get a turn.
MAX_CHUNK_LOGPROBS = 2**18
LARGE_EVENT_BYTES = 2**15
PAUSE_SECONDS_A_BYTE = 1e-8
Prepare = Callable[[FrontEnd, Mapping[str, Any]], Awaitable[Call]]
Answer = Callable[[FrontEnd, Mapping[str, Any]], Awaitable[dict[str, Any]]]


def build_probe_app(problem: Callable[[], str | None]) -> web.Application:
    """An application with only the health probes, which is all that a worker node serves."""

    async def health(_: web.Request) -> web.Response:
        if reason := problem():
            raise RequestError(reason, status=503)
        return web.Response()

    app = web.Application(middlewares=[errors_as_json], client_max_size=MAX_BODY_BYTES)
    app.add_routes(web.get(path, health) for path in PROBES)
    return app


def build_app(front_end: FrontEnd) -> web.Application:
    app, counts = build_probe_app(lambda: front_end.problem), HttpCounts()
    operations, side = Operations(front_end, counts), side_of(front_end)
    app.cleanup_ctx.append(side.run)

    def generate(prepare: Prepare, framing: Framing = DATA_EVENTS) -> Handler:
        return partial(_generate, front_end, side, prepare, framing)

    def answer(function: Answer) -> Handler:
        return partial(_answer, front_end, function)

    app.add_routes(
        [
            web.post("/v1/chat/completions", generate(prepare_chat)),
            web.post("/v1/completions", generate(prepare_completion)),
            web.post("/v1/responses", partial(_respond, front_end, side)),
            web.post("/v1/messages", generate(prepare_message, NAMED_EVENTS)),
            web.post("/v1/messages/count_tokens", answer(answer_count_tokens)),
            web.post("/generate", generate(prepare_generate)),
            web.post("/v1/systemone", partial(_system_one, front_end)),
            *(web.post(f"{v1}/tokenize", answer(answer_tokenize)) for v1 in ("", "/v1")),
            *(web.post(f"{v1}/detokenize", answer(answer_detokenize)) for v1 in ("", "/v1")),
            *operations.descriptions(),
            *operations.changes(),
        ]
    )
    flags, admin_paths = front_end.flags, {route.path for route in operations.changes()}
    open_paths = {*PROBES, "/metrics"}
    observe_calls(app, front_end, counts, polled={*open_paths, "/get_load", "/v1/loads"})
    if flags.allowed_origins:
        allow_origins(app, flags.allowed_origins)
    app.middlewares.append(
        require_keys(flags.api_key, flags.admin_api_key, open_paths, admin_paths)
    )
    return app


async def _generate(
    front_end: FrontEnd, side: Side, prepare: Prepare, framing: Framing, request: web.Request
) -> web.StreamResponse:
    """Serve a generating route. A disconnect cancels this handler, which aborts its requests."""
    with front_end.accept_call():
        fields = await _call_fields(front_end, request)
        with side.half(fields, is_native=request.path == "/generate") as half:
            call = await prepare(front_end, fields)
            scores = (one.prompt_logprobs for one in call.requests)
            if call.stream and max(scores) > MAX_CHUNK_LOGPROBS:
                raise RequestError(
                    f"a streamed prompt may have {MAX_CHUNK_LOGPROBS} logprobs", "stream"
                )
            with half.submit(call.requests) as job:
                if not call.stream:
                    return await _whole(call, job)
                await half.before_stream(job)
                return await _stream(request, call, job, framing)


async def _whole(call: Call, job: Job) -> web.Response:
    await job.wait()
    if (
        job.logprob_count() > INLINE_LOGPROBS
        or len(job.generations) > INLINE_CHOICES
        or job.completion_tokens > INLINE_TOKENS
    ):
        return json_response(await asyncio.to_thread(call.response, job))
    return json_response(call.response(job))


async def _call_fields(front_end: FrontEnd, request: web.Request) -> dict[str, Any]:
    """The body of a generating route, with the group that a router's header names."""
    fields = await read_json(request)
    # SGLang reads `NAME:ADAPTER` as a LoRA adapter, so the base model must not answer for it.
    if isinstance(name := fields.get("model"), str) and name.startswith(f"{front_end.model_name}:"):
        raise RequestError("this names a LoRA adapter, and adapters are not supported", "model")
    if (rank := request.headers.get(RANK_HEADER)) is not None:
        if not re.fullmatch(r"[0-9]{1,9}", rank):
            raise RequestError("expected the number of an attention group", RANK_HEADER)
        fields["routed_dp_rank"] = int(rank)
    return fields


async def _respond(front_end: FrontEnd, side: Side, request: web.Request) -> web.StreamResponse:
    try:
        return await _generate(front_end, side, prepare_response, NAMED_EVENTS, request)
    except PromptTooLong as error:
        # Codex compacts its history only if this error ends a stream. A 400 just ends its turn.
        client = request.headers.get("originator") or request.headers.get(hdrs.USER_AGENT, "")
        if not (client.lower().startswith("codex") and (await read_json(request)).get("stream")):
            raise
        note_refusal(error)
        events = map(NAMED_EVENTS.encode, overflow_events(error, front_end.model_name))
        return web.Response(body=b"".join(events), content_type="text/event-stream")


async def _answer(front_end: FrontEnd, answer: Answer, request: web.Request) -> web.Response:
    return json_response(await answer(front_end, await read_json(request)))


async def _system_one(front_end: FrontEnd, request: web.Request) -> web.Response:
    with front_end.accept_call():
        tokenizer, model = require_tokenizer(front_end, "state"), front_end.config.target.spec
        try:
            if request.content_type.startswith("multipart/"):
                raise SchemaError(("assets",), "images are not supported")
            generate = partial(answer_generate, front_end)
            body = await decide(await read_body(request), generate, tokenizer, model.canvas)
        except SchemaError as error:
            return json_response(error.body, status=422)
        return json_response({"model": front_end.model_name, **body})


async def _stream(
    request: web.Request, call: Call, job: Job, framing: Framing = DATA_EVENTS
) -> web.StreamResponse:
    if any(one.grammar for one in call.requests):
        # A leader may still refuse the grammar. Hold back the headers, so that it can be a 400.
        await job.begin()
    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    )
    with suppress(ConnectionError):
        await response.prepare(request)
        try:
            written = 0
            async for chunk in call.chunks(job):
                await response.write(event := framing.encode(chunk))
                written += 1
                # `write` yields only when the socket is full, so pause for other clients here. A
                # large event was slow to build, and earns a longer pause.
                if len(event) > LARGE_EVENT_BYTES:
                    await asyncio.sleep(len(event) * PAUSE_SECONDS_A_BYTE)
                elif written % EVENTS_PER_TURN == 0:
                    await asyncio.sleep(0)
        except RequestError as error:
            await response.write(DATA_EVENTS.encode(error_body(error)))
        await response.write_eof(framing.ending)
    return response
