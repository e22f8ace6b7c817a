"""The routes that describe the server or change it."""

import time
from collections import Counter
from datetime import date
from typing import Any

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from runtime.api import profiling, training
from runtime.api.body import parse_json, read_body, read_json
from runtime.api.fields import parse_fields
from runtime.api.json_errors import json_response
from runtime.errors import RequestError
from runtime.frontend.front_end import FrontEnd
from runtime.frontend.metrics import HttpCounts
from runtime.frontend.server_info import describe_groups


class _AbortBody(msgspec.Struct):
    rid: str | None = None
    abort_all: bool | None = None


class Operations:
    def __init__(self, front_end: FrontEnd, http_counts: HttpCounts) -> None:
        self._front_end = front_end
        self._http_counts = http_counts
        self._created = int(time.time())

    def descriptions(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._model),
            web.get("/v1/loads", self._loads),
            web.get("/get_load", self._router_loads),
            web.get("/metrics", self._metrics),
            web.get("/get_weight_version", self._weight_version),
            *(web.get(f"/{get}server_info", self._server_info) for get in ("", "get_")),
            *(web.get(f"/{get}model_info", self._model_info) for get in ("", "get_")),
        ]

    def changes(self) -> list[web.RouteDef]:
        either = {
            "/flush_cache": self._flush_cache,
            "/start_profile": self._start_profile,
            "/stop_profile": self._stop_profile,
        }
        return [
            web.post("/abort_request", self._abort_request),
            *training.routes(self._front_end),
            *(web.post(path, handler) for path, handler in either.items()),
            *(web.get(path, handler, allow_head=False) for path, handler in either.items()),
        ]

    def _describe_model(self) -> dict[str, Any]:
        self._front_end.require_ready()
        return {
            "id": self._front_end.model_name,
            "object": "model",
            "created": self._created,
            "owned_by": "lockstep",
            "max_model_len": self._front_end.config.limits.context_length,
        }

    async def _model(self, request: web.Request) -> web.Response:
        if request.match_info["name"] != self._front_end.model_name:
            raise RequestError("no such model is served", status=404)
        return json_response(self._describe_model())

    async def _models(self, _: web.Request) -> web.Response:
        model = self._describe_model()
        # System One's client reads `models`, and OpenAI's reads `data`.
        started = date.fromtimestamp(self._created).isoformat()
        listed = {"name": model["id"], "description": "Served by Lockstep", "release_date": started}
        return json_response({"object": "list", "data": [model], "models": [listed]})

    async def _loads(self, _: web.Request) -> web.Response:
        return json_response({"loads": await self._recent_states()})

    async def _router_loads(self, _: web.Request) -> web.Response:
        """The older form of `/v1/loads`, which the router's `power_of_two` policy polls."""
        loads = [
            {
                "dp_rank": state["dp_rank"],
                "num_reqs": state["num_running_reqs"] + state["num_waiting_reqs"],
                "num_waiting_reqs": state["num_waiting_reqs"],
                "num_tokens": state["num_total_tokens"],
            }
            for state in await self._recent_states()
        ]
        return json_response(loads)

    async def _metrics(self, _: web.Request) -> web.Response:
        dispatcher, states = self._front_end.require_ready(), await self._recent_states()
        live = dispatcher.live.values() if dispatcher.gate.is_paused else ()
        paused = Counter(generation.route.group for generation in live)
        states = [state | {"num_paused_reqs": paused[state["dp_rank"]]} for state in states]
        body = dispatcher.metrics.render(states, self._http_counts)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _server_info(self, _: web.Request) -> web.Response:
        return json_response(await self._front_end.server_info())

    async def _model_info(self, _: web.Request) -> web.Response:
        self._front_end.require_ready()
        flags = self._front_end.flags
        return json_response(
            {
                "model_path": flags.model_path,
                "tokenizer_path": flags.tokenizer_path or flags.model_path,
                "served_model_name": self._front_end.model_name,
                "is_generation": True,
                "weight_version": self._front_end.require_ready().weight_version,
                "sampling_defaults": self._front_end.config.target.spec.sampling_defaults,
            }
        )

    async def _weight_version(self, _: web.Request) -> web.Response:
        return json_response({"weight_version": self._front_end.require_ready().weight_version})

    async def _flush_cache(self, request: web.Request) -> web.Response:
        try:
            timeout = float(request.query.get("timeout", 0))
        except ValueError:
            timeout = -1
        if not 0 <= timeout <= 86_400:
            raise RequestError("expected a number of seconds, from 0 to 86400", "timeout")
        await self._front_end.require_ready().flush_cache(timeout)
        return web.Response(text="Cache flushed.\n")

    async def _abort_request(self, request: web.Request) -> web.Response:
        body = parse_fields(await read_json(request), _AbortBody)
        self._front_end.require_ready().abort(body.rid, bool(body.abort_all))
        return web.Response()

    async def _start_profile(self, request: web.Request) -> web.Response:
        fields = parse_json(await read_body(request) or b"{}")
        return json_response(await profiling.start_profile(self._front_end, fields))

    async def _stop_profile(self, _: web.Request) -> web.Response:
        return json_response(await profiling.stop_profile(self._front_end))

    async def _recent_states(self) -> list[dict[str, Any]]:
        statuses = await self._front_end.require_ready().link.recent_statuses()
        return describe_groups(statuses, self._front_end.ready.capture_plans)
