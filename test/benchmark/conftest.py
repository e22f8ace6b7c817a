import asyncio
import json
import threading

import pytest
from aiohttp import web


class MockServer:
    """An OpenAI-compatible server. A test sets `answer(request, body)`, usually to a `stream`."""

    def __init__(self):
        self.answer = self.stream(self.chunk(1, "length"))
        self.bodies, self.keys = [], set()
        self.in_flight = self.most_in_flight = 0
        self.app = web.Application()
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_post("/v1/completions", self._complete)
        self.app.router.add_post("/v1/chat/completions", self._complete)

    @staticmethod
    def chunk(tokens_so_far, finish_reason=None, **fields):
        """With None for `tokens_so_far`, it has no usage."""
        usage = {"prompt_tokens": 5, "completion_tokens": tokens_so_far}
        choice = {**(fields or {"text": ""}), "finish_reason": finish_reason}
        return {"choices": [choice], "usage": None if tokens_so_far is None else usage}

    @staticmethod
    def stream(*steps):
        """A float is seconds to wait, a dict is an event, and bytes go as they are."""

        async def answer(request, _):
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            for step in steps:
                if isinstance(step, float):
                    await asyncio.sleep(step)
                elif isinstance(step, dict):
                    await response.write(f"data: {json.dumps(step)}\n\n".encode())
                else:
                    await response.write(step)
            return response

        return answer

    async def _models(self, _):
        return web.json_response({"data": [{"id": "mock"}]})

    async def _complete(self, request):
        self.keys.add(request.headers.get("Authorization"))
        self.bodies.append(body := await request.json())
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            return await self.answer(request, body)
        finally:
            self.in_flight -= 1


@pytest.fixture
def mock():
    server, loop = MockServer(), asyncio.new_event_loop()
    runner = web.AppRunner(server.app, handler_cancellation=True, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield server
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(runner.cleanup())
    loop.close()
