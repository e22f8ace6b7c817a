"""The HTTP routes."""

import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from datetime import date
from functools import partial
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from runtime.api.call import Call
from runtime.api.chat import prepare_chat
from runtime.api.completions import prepare_completion
from runtime.api.fields import MAX_BODY_BYTES, parse_fields, parse_json, require_tokenizer
from runtime.api.generate import answer_generate, prepare_generate
from runtime.errors import RequestError
from runtime.front_end import FrontEnd
from runtime.generation import Job
from runtime.systemone.gateway import decide
from runtime.systemone.schema import SchemaError

logger = logging.getLogger(__name__)
PROBES = ("/health", "/health_generate", "/ready")
Prepare = Callable[[FrontEnd, Mapping[str, Any]], Awaitable[Call]]


class _AbortBody(msgspec.Struct):
    rid: str | None = None
    abort_all: bool | None = None


def build_probe_app(problem: Callable[[], str | None]) -> web.Application:
    """All that a node other than 0 serves."""

    async def health(_: web.Request) -> web.Response:
        if reason := problem():
            raise RequestError(reason, status=503)
        return web.Response()

    app = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_BODY_BYTES)
    app.add_routes(web.get(path, health) for path in PROBES)
    return app


def build_app(front_end: FrontEnd) -> web.Application:
    routes, app = _Routes(front_end), build_probe_app(lambda: front_end.problem)
    app.add_routes(
        [
            web.post("/v1/chat/completions", partial(routes.generate, prepare_chat)),
            web.post("/v1/completions", partial(routes.generate, prepare_completion)),
            web.post("/generate", partial(routes.generate, prepare_generate)),
            web.post("/v1/systemone", routes.system_one),
            web.get("/v1/models", routes.models),
            web.get("/server_info", routes.server_info),
            web.get("/get_server_info", routes.server_info),
            web.get("/flush_cache", routes.flush_cache, allow_head=False),
            web.post("/flush_cache", routes.flush_cache),
            web.post("/abort_request", routes.abort_request),
        ]
    )
    return app


class _Routes:
    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end = front_end
        self._created = int(time.time())

    async def generate(self, prepare: Prepare, request: web.Request) -> web.StreamResponse:
        """A disconnect cancels this handler, and leaving `submit` then aborts its requests."""
        with self._front_end.accept_call():
            call = await prepare(self._front_end, parse_json(await request.read()))
            with self._front_end.submit(call.requests) as job:
                if call.stream:
                    return await _stream(request, call, job)
                await job.wait()
                return _json(call.response(job))

    async def system_one(self, request: web.Request) -> web.Response:
        front_end = self._front_end
        tokenizer, canvas = (
            require_tokenizer(front_end, "state"),
            front_end.config.target.spec.canvas,
        )
        try:
            if request.content_type.startswith("multipart/"):
                raise SchemaError(("assets",), "images are not supported")
            with front_end.accept_call():
                generate = partial(answer_generate, front_end)
                body = await decide(await request.read(), generate, tokenizer, canvas)
        except SchemaError as error:
            return _json(error.body, status=422)
        return _json({"model": front_end.model_name, **body})

    async def models(self, _: web.Request) -> web.Response:
        self._front_end.require_ready()
        model = {
            "id": self._front_end.model_name,
            "object": "model",
            "created": self._created,
            "owned_by": "lockstep",
            "max_model_len": self._front_end.config.limits.context_length,
        }
        # System One's client reads `models`, and OpenAI's reads `data`.
        started = date.fromtimestamp(self._created).isoformat()
        listed = {"name": model["id"], "description": "Served by Lockstep", "release_date": started}
        return _json({"object": "list", "data": [model], "models": [listed]})

    async def server_info(self, _: web.Request) -> web.Response:
        return _json(await self._front_end.server_info())

    async def flush_cache(self, request: web.Request) -> web.Response:
        try:
            timeout = float(request.query.get("timeout", 0))
        except ValueError:
            timeout = -1
        if not 0 <= timeout <= 86_400:
            raise RequestError("expected a number of seconds, from 0 to 86400", "timeout")
        await self._front_end.flush_cache(timeout)
        return web.Response(text="Cache flushed.\n")

    async def abort_request(self, request: web.Request) -> web.Response:
        body = parse_fields(parse_json(await request.read()), _AbortBody)
        self._front_end.abort(body.rid, bool(body.abort_all))
        return web.Response()


async def _stream(request: web.Request, call: Call, job: Job) -> web.StreamResponse:
    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    )
    with suppress(ConnectionError):
        await response.prepare(request)
        try:
            async for chunk in call.chunks(job):
                await response.write(b"data: %b\n\n" % msgspec.json.encode(chunk))
        except RequestError as error:
            await response.write(b"data: %b\n\n" % msgspec.json.encode(_error_body(error)))
        await response.write_eof(b"data: [DONE]\n\n")
    return response


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as refusal:
        error = refusal
    except web.HTTPException as refusal:
        error = RequestError(refusal.text or refusal.reason, status=refusal.status)
    except web.RequestPayloadError as refusal:
        error = RequestError(f"the body cannot be read: {refusal}")
    except Exception:
        logger.exception("A request to %r failed", request.path)
        error = RequestError("internal error; the server's log has the cause", status=500)
    return _json(_error_body(error), error.status)


def _error_body(error: RequestError) -> dict[str, Any]:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.status}
    }


def _json(body: Any, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body), status=status, content_type="application/json"
    )
