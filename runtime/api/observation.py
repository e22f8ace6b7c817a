"""Gives each HTTP call an id, counts it, and records it for the request log and for tracing."""

import asyncio
import re
import time
import uuid
from collections.abc import Container

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from distributed.errors import StartupError
from runtime.frontend.call_record import CURRENT_CALL, CallRecord, Recorder, Sink
from runtime.frontend.front_end import FrontEnd
from runtime.frontend.metrics import HttpCounts
from runtime.frontend.request_log import RequestLog

ID_HEADER = "X-Request-Id"
CLIENT_LEFT = 499  # nginx's status for a client that disconnects before its answer.
_ECHOED_ID = re.compile(r"[ -~]{1,256}")
_TRACE_HEADERS = ("traceparent", "tracestate")


def route_of(request: web.Request) -> str:
    """The pattern of the route that matched. Raw paths would give a metric endless labels."""
    resource = request.match_info.route.resource
    return resource.canonical if resource else "unmatched"


def observe_calls(
    app: web.Application, front_end: FrontEnd, counts: HttpCounts, polled: Container[str]
) -> None:
    """Calls to the `polled` routes are only counted, because they would drown the others."""
    sinks = _open_sinks(front_end)
    recorder = Recorder(sinks) if sinks else None

    @web.middleware
    async def observe(request: web.Request, handler: Handler) -> web.StreamResponse:
        record = _open_record(request)
        CURRENT_CALL.set(record)
        counts.requests[record.route, record.method] += 1
        try:
            response = await handler(request)
            record.status = response.status
            return response
        finally:
            record.status, record.ended = record.status or CLIENT_LEFT, time.monotonic()
            counts.responses[record.route, record.method, record.status] += 1
            if recorder and record.route not in polled:
                recorder.add(record)

    async def echo_id(_: web.Request, response: web.StreamResponse) -> None:
        if record := CURRENT_CALL.get():
            response.headers[ID_HEADER] = record.id

    app.middlewares.insert(0, observe)  # Outermost, so that it sees each error as a response.
    app.on_response_prepare.append(echo_id)
    if recorder:
        app.on_cleanup.append(lambda _: asyncio.to_thread(recorder.close))


def _open_record(request: web.Request) -> CallRecord:
    headers = request.headers
    given = headers.get(ID_HEADER, "")
    return CallRecord(
        given if _ECHOED_ID.fullmatch(given) else uuid.uuid4().hex,
        request.method if request.method in hdrs.METH_ALL else "OTHER",
        route_of(request),
        {name: headers[name] for name in _TRACE_HEADERS if name in headers},
    )


def _open_sinks(front_end: FrontEnd) -> list[Sink]:
    flags, sinks = front_end.flags, list[Sink]()
    if flags.log_requests:
        sinks.append(RequestLog(flags, lambda: front_end.tokenizer))
    if flags.enable_trace:
        try:
            from runtime.frontend.tracing import Tracing
        except ImportError as error:
            raise StartupError(f"--enable-trace needs Lockstep's tracing extra: {error}") from error
        sinks.append(Tracing(flags.otlp_traces_endpoint, front_end.model_name))
    return sinks
