"""JSON answers, and errors in OpenAI's shape or Anthropic's."""

import logging
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from runtime.errors import RequestError
from runtime.frontend.call_record import note_refusal

logger = logging.getLogger(__name__)
ANTHROPIC_PATH = "/v1/messages"
_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    500: "api_error",
    503: "overloaded_error",
}


class PromptTooLong(RequestError):
    """Claude Code compacts its history when it reads this wording. Codex looks for the code."""

    code = "context_length_exceeded"

    def __init__(self, tokens: int, most: int, param: str) -> None:
        super().__init__(f"prompt is too long: {tokens} tokens > {most} maximum", param)


def json_response(body: Any, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body), status=status, content_type="application/json"
    )


def error_body(error: RequestError) -> dict[str, Any]:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    code = error.code if isinstance(error, PromptTooLong) else error.status
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": code}}


def anthropic_error_body(error: RequestError) -> dict[str, Any]:
    kind = _ANTHROPIC_ERROR_TYPES.get(error.status, "invalid_request_error")
    message = error.problem if isinstance(error, PromptTooLong) else str(error)
    return {"type": "error", "error": {"type": kind, "message": message}}


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as refusal:
        error = refusal
    except web.HTTPException as refusal:
        error = RequestError(refusal.text or refusal.reason, status=refusal.status)
    except (web.RequestPayloadError, HttpProcessingError) as refusal:
        error = RequestError(f"the body cannot be read: {refusal}")
    except Exception:
        logger.exception("A request to %r failed", request.path)
        error = RequestError("internal error; the server's log has the cause", status=500)
    note_refusal(error)
    shape = anthropic_error_body if request.path.startswith(ANTHROPIC_PATH) else error_body
    return json_response(shape(error), error.status)
