"""`python -m benchmark.serving`: a load test of any OpenAI-compatible server."""

import argparse
import asyncio
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec
import uvloop

from benchmark.clients import Job, run_clients
from benchmark.display import print_summary, write_json
from benchmark.prompts import Prompt, poisson_arrivals, prompts_for, warm_up_prompts
from benchmark.settings import (
    BenchmarkError,
    Load,
    Settings,
    add_settings,
    amount,
    clean_exit,
    count,
)
from benchmark.streaming import open_session, printable, send
from benchmark.summary import Summary, summarize

T = TypeVar("T")
QUERY_SECONDS = 30


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: Annotated[list[_Model], msgspec.Meta(min_length=1)]


class _Vocabulary(msgspec.Struct):
    vocab_size: Annotated[int, msgspec.Meta(gt=0)]


def _is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


class Target:
    """A running server, and the requests to send it."""

    def __init__(self, url: str, settings: Settings, model: str | None = None) -> None:
        if not _is_http_url(url):
            raise BenchmarkError(f"expected a URL such as http://HOST:PORT, got {url!r}")
        self.url = url.rstrip("/").removesuffix("/v1")
        self.settings = settings
        self.model = model or self.get_json("/v1/models", _Models).data[0].id
        with suppress(BenchmarkError):  # Other servers need not have this route.
            size = min(settings.vocab_size, self.get_json("/server_info", _Vocabulary).vocab_size)
            self.settings = msgspec.structs.replace(settings, vocab_size=size)
        self._route = self.url + ("/v1/chat/completions" if settings.chat else "/v1/completions")

    def warm_up(self) -> None:
        """Failures are passed over: the measured requests will show them."""
        bodies = [self._body(prompt) for prompt in warm_up_prompts(self.settings)]

        async def send_all() -> None:
            async with open_session() as session, asyncio.TaskGroup() as tasks:
                for body in bodies:
                    now, timeout = time.monotonic(), self.settings.timeout
                    tasks.create_task(send(session, self._route, body, now, timeout))

        uvloop.run(send_all())

    def measure(self, load: Load) -> Summary:
        settings = self.settings
        bodies = [msgspec.Raw(self._body(prompt)) for prompt in prompts_for(settings, load)]
        arrivals = poisson_arrivals(load.rate, len(bodies), settings.seed) if load.rate else []
        concurrency = min(load.concurrency or 0, len(bodies))
        job = Job(self._route, bodies, settings.timeout, concurrency, arrivals)
        return summarize(run_clients(job, settings.processes), settings)

    def get(self, path: str) -> bytes:
        url, seconds = self.url + path, min(QUERY_SECONDS, self.settings.timeout)

        async def fetch() -> tuple[int, bytes]:
            async with (
                asyncio.timeout(seconds),
                open_session() as session,
                session.get(url, allow_redirects=False) as response,
            ):
                return response.status, await response.read()

        try:
            status, body = uvloop.run(fetch())
        except (aiohttp.ClientError, UnicodeError) as error:
            raise BenchmarkError(f"cannot get {url}: {printable(str(error))}") from error
        except TimeoutError as error:
            raise BenchmarkError(f"{url} did not answer in {seconds:g} s") from error
        if status != 200:
            hint = " (the key is read from OPENAI_API_KEY)" if status in (401, 403) else ""
            raise BenchmarkError(f"{url} answered HTTP {status}{hint}: {printable(body)}")
        return body

    def get_json(self, path: str, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(self.get(path), type=kind)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise BenchmarkError(f"{self.url}{path} gave an unexpected answer: {error}") from error

    def _body(self, prompt: Prompt) -> bytes:
        settings = self.settings
        messages = prompt.messages or [{"role": "user", "content": prompt.prompt}]
        fields: dict[str, Any] = {
            "model": self.model,
            **({"messages": messages} if settings.chat else {"prompt": prompt.prompt}),
            "max_tokens": prompt.max_tokens or settings.output_tokens,
            "temperature": settings.temperature,
            "ignore_eos": settings.is_synthetic or None,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            **settings.extra_body,
        }
        return msgspec.json.encode({k: v for k, v in fields.items() if v is not None})


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmark.serving",
        description="Measure any OpenAI-compatible server. Its key is read from OPENAI_API_KEY.",
        allow_abbrev=False,
    )
    parser.add_argument("--url", default="http://127.0.0.1:30000", help="(default: %(default)s)")
    parser.add_argument("--model", help="unset is the first in /v1/models")
    loads = parser.add_mutually_exclusive_group(required=True)
    loads.add_argument("--concurrency", type=count, metavar="N", help="requests kept in flight")
    loads.add_argument("--rate", type=amount, metavar="R", help="Poisson arrivals a second")
    parser.add_argument("--output", type=Path, default=Path("serving.json"), help="the JSON report")
    add_settings(parser)
    options = parser.parse_args()
    settings, load = (
        msgspec.convert(vars(options), Settings),
        Load(options.concurrency, options.rate),
    )
    with clean_exit():
        target = Target(options.url, settings, options.model)
        options.output.touch()  # Fail now, not after the measurement.
        target.warm_up()
        summary = target.measure(load)
        report = {"url": target.url, "model": target.model, "settings": target.settings}
        write_json(options.output, {**report, "load": load, "summary": summary})
        print(f"{printable(target.model)} at {target.url}, {load}")
        print_summary(summary)
        print(f"Wrote {options.output}", flush=True)
        if not summary.completed:
            raise BenchmarkError("every request failed")


if __name__ == "__main__":
    main()
