"""`--allowed-origins`: lets the web pages of some origins call the server."""

from collections.abc import Collection

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from runtime.api.observation import ID_HEADER
from runtime.errors import RequestError

PREFLIGHT_SECONDS = 600  # How long a browser may remember the answer to a preflight.


def allow_origins(app: web.Application, origins: Collection[str]) -> None:
    """Call this before the keys' middleware is added, because a preflight carries no key."""

    def is_allowed(request: web.Request) -> bool:
        origin = request.headers.get(hdrs.ORIGIN)
        return origin is not None and origin.isascii() and ("*" in origins or origin in origins)

    @web.middleware
    async def answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        headers = request.headers
        if request.method != hdrs.METH_OPTIONS or hdrs.ACCESS_CONTROL_REQUEST_METHOD not in headers:
            return await handler(request)
        if not is_allowed(request):
            raise RequestError("this origin is not among --allowed-origins", status=403)
        allowed = {
            hdrs.ACCESS_CONTROL_ALLOW_METHODS: "GET, POST",
            # The wildcard covers every header but the one that is named.
            hdrs.ACCESS_CONTROL_ALLOW_HEADERS: "Authorization, *",
            hdrs.ACCESS_CONTROL_MAX_AGE: str(PREFLIGHT_SECONDS),
        }
        return web.Response(status=204, headers=allowed)

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add(hdrs.VARY, hdrs.ORIGIN)
        if is_allowed(request):
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = request.headers[hdrs.ORIGIN]
            response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = ID_HEADER

    app.middlewares.append(answer_preflight)
    app.on_response_prepare.append(add_headers)
