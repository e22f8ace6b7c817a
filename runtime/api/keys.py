"""Checks the API key and the admin key."""

import hmac
from collections.abc import Container

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler, Middleware

from runtime.api.observation import route_of
from runtime.errors import RequestError


def require_keys(
    api_key: str | None,
    admin_key: str | None,
    open_paths: Container[str],
    admin_paths: Container[str],
) -> Middleware:
    """Middleware that checks the keys. With no admin key, the API key opens every route."""

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        path = route_of(request)  # Respelling a URL cannot bypass a check of the matched route.
        if path in admin_paths and admin_key:
            if not _bears(request, admin_key):
                status = 403 if _bears(request, api_key) else 401
                raise RequestError(
                    "this route needs the admin key, as a bearer token", status=status
                )
        elif api_key and path not in open_paths and not _bears(request, api_key, admin_key):
            problem = "this route needs the API key, as a bearer token or in x-api-key"
            raise RequestError(problem, status=401)
        return await handler(request)

    return check


def _bears(request: web.Request, *keys: str | None) -> bool:
    scheme, _, token = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    # Anthropic's clients send `x-api-key`, and some send both headers.
    given = [token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
    return any(
        hmac.compare_digest(one.strip().encode(errors="surrogateescape"), key.encode())
        for one in given
        for key in keys
        if key
    )
