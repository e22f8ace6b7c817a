"""The decode server's side: start each prompt once it is offered, and fetch the pages it lacks."""

import asyncio
import errno
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import aiohttp
import msgspec
from aiohttp import web

from distributed.network import join_address
from runtime.disaggregation.half import Half
from runtime.disaggregation.protocol import (
    HEARTBEAT_SECONDS,
    LONGEST_MESSAGE,
    AnyMessage,
    Fetch,
    Greeting,
    Meeting,
    Offer,
    Release,
    Written,
    facts_of,
)
from runtime.errors import RequestError
from runtime.frontend.front_end import FrontEnd
from runtime.frontend.generation import Generation, Job
from runtime.frontend.request import GenerationRequest
from runtime.messages import EndPull, Submit

CONNECT_SECONDS = 20
LAST_BYTES_SECONDS = 1.0  # What a writer sent before it stopped may still be on its way.


class DecodeHalf(Half):
    own, peer = "decode", "prefill"

    def __init__(self, front_end: FrontEnd, is_native: bool) -> None:
        super().__init__(front_end)
        self.has_news = asyncio.Event()  # Set once it has started or failed.
        self._is_native = is_native
        self._facts: dict[str, str] = {}
        self._weight_updates = 0  # How many there had been when the facts were taken.
        self._unoffered: dict[int, tuple[int, Submit]] = {}  # Each prompt's group and message.
        # By prompt, until it is released: the choices that may yet fetch its pages.
        self._fetchers: dict[int, set[Generation]] = {}
        self._prompts: dict[Generation, int] = {}
        self.fetching: dict[int, Generation] = {}  # By prompt, until its pages have been written.

    def own_part(self, requests: Sequence[GenerationRequest]) -> list[GenerationRequest]:
        """It scores no prompt, because the router adds the prefill server's prompt logprobs."""
        own = []
        for one in requests:
            if one.logprobs and one.logprobs.prompt_start:
                if not self._is_native:
                    problem = "with disaggregation, only /generate gives a prompt's logprobs"
                    raise RequestError(problem, "echo")
                unscored = msgspec.structs.replace(one.logprobs, prompt_start=None)
                own.append(replace(one, logprobs=unscored))
            else:
                own.append(one)
        return own

    async def before_stream(self, job: Job) -> None:
        await job.begin()

    def start(self, job: Job, by_group: Mapping[int, Submit]) -> None:
        self.job, first = job, job.generations[0].id
        routed = [(own, group) for group, message in by_group.items() for own in message.requests]
        routed.sort(key=lambda entry: entry[0][0].id)
        for prompt, ((spec, choices), group) in enumerate(routed):
            key = spec.grammar
            grammars = {} if key is None else {key: by_group[group].grammars[key]}
            self._unoffered[prompt] = group, Submit([(spec, choices)], grammars)
            self._fetchers[prompt] = set(job.generations[spec.id - first :][:choices])
            self._prompts |= dict.fromkeys(self._fetchers[prompt], prompt)
        requests = [next(iter(own)).request for own in self._fetchers.values()]
        self._facts = facts_of(self.front_end, requests)
        dispatcher = self.front_end.require_ready()
        self._weight_updates = dispatcher.weight_updates
        dispatcher.gate.submit(job, {})  # A closed gate holds it from now on.
        self.has_news.set()
        self._watch_pulls()

    def pages_ready(self, generation: Generation, pages: list[int]) -> None:
        if not pages:
            self._forget_fetcher(generation)
        elif self._weight_updates != self.front_end.require_ready().weight_updates:
            # The offered pages may come from the old weights, and would stay in this cache.
            self.end_pull(generation, is_filled=False)
            self._forget_fetcher(generation)
        else:
            ranks = self.front_end.config.topology.members(generation.route.group)
            self.fetching[prompt := self._prompts[generation]] = generation
            self.send(Fetch(prompt, pages, [self.front_end.page_maps[rank] for rank in ranks]))

    def ended(self, generation: Generation) -> None:
        super().ended(generation)
        if generation.finish and generation.finish.kind != "abort":
            self._forget_fetcher(generation)

    def handle(self, message: AnyMessage) -> None:
        if isinstance(message, Greeting):
            for name, own in self._facts.items():
                if (other := message.facts.get(name)) != own:
                    values = f"{other!r:.100} for prefill, and {own!r} for decode"
                    self.fail(RequestError(f"the servers differ in their {name}: {values}"))
        elif isinstance(message, Offer):
            self._take_offer(message)
        elif isinstance(message, Written):
            generation = self.fetching.pop(message.prompt)
            self.end_pull(generation, is_filled=True)
            self._forget_fetcher(generation)

    def fail(self, error: RequestError) -> None:
        super().fail(error)
        self.has_news.set()

    def end_pull(self, generation: Generation, is_filled: bool) -> None:
        """The leader keeps a request's pages, even after an abort, until it gets this message."""
        if not self.front_end.ended.done():
            goes_on = generation.finish is None
            message = EndPull(generation.id, goes_on, is_filled and goes_on)
            self.front_end.require_ready().link.send(generation.route.group, message)

    def _take_offer(self, offer: Offer) -> None:
        fetchers, dispatcher = [*self._fetchers[offer.prompt]], self.front_end.require_ready()
        if any(one.finish for one in fetchers):
            self.give_up()
            return
        group, submit = self._unoffered.pop(offer.prompt)
        if self.job and dispatcher.gate.holds(self.job):
            # This server will compute the prompt itself. Were the pages held until the gate opens,
            # weight updates on the two servers could wait for each other's calls for ever.
            dispatcher.gate.submit(self.job, {group: submit})
            for generation in fetchers:
                self._forget_fetcher(generation)
        else:
            ((spec, choices),) = submit.requests
            submit.requests = [(msgspec.structs.replace(spec, source=offer.source), choices)]
            dispatcher.link.send(group, submit)

    def _forget_fetcher(self, generation: Generation) -> None:
        prompt = self._prompts[generation]
        if generation in (fetchers := self._fetchers.get(prompt, set())):
            fetchers.remove(generation)
            if not fetchers:
                del self._fetchers[prompt]
                self.send(Release(prompt))
            if not self._fetchers:
                self.settle()

    def _watch_pulls(self) -> None:
        """The servers' ranks may be unable to reach each other though their front ends can."""
        seconds, now = self.front_end.flags.disaggregation_timeout, time.monotonic()
        starts = [one.admitted_at or now for own in self._fetchers.values() for one in own]
        if (left := min(starts, default=now) + seconds - now) <= 0:
            problem = f"the prefill server's pages did not arrive within {seconds:g} s"
            self.fail(RequestError(problem, status=504))
        else:
            self._timer = asyncio.get_running_loop().call_later(left, self._watch_pulls)

    def stop_watching(self) -> None:
        if self.job:
            self._timer.cancel()


class DecodeSide:
    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end = front_end
        # A talk may outlive its call, to tell the prefill server why the call ended.
        self._talks: set[asyncio.Task[None]] = set()

    async def run(self, _: web.Application) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as self._session:
            yield

    @contextmanager
    def half(self, fields: dict[str, Any], is_native: bool) -> Iterator[Half]:
        host, port, room = Meeting.take_from(fields)
        if host is None:
            raise RequestError("a decode server needs its prefill server's host", "bootstrap_host")
        half = DecodeHalf(self._front_end, is_native)
        talk = asyncio.create_task(self._talk(half, join_address(host.strip("[]"), port), room))
        self._talks.add(talk)
        talk.add_done_callback(self._talks.discard)
        try:
            with half.serving():
                yield half
        finally:
            half.stop_watching()

    async def _talk(self, half: DecodeHalf, address: str, room: int) -> None:
        url = f"http://{address}/rooms/{room}"
        await half.has_news.wait()
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                socket = await self._session.ws_connect(
                    url,
                    heartbeat=HEARTBEAT_SECONDS,
                    max_msg_size=LONGEST_MESSAGE,
                )
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            cause = str(error) or f"no answer in {CONNECT_SECONDS} s"
            half.fail(RequestError(f"no prefill server is at {address}: {cause}", status=502))
            return
        async with socket:
            await half.talk(socket)
        if half.fetching:
            await self._outlast_writes(url)
            for generation in half.fetching.values():
                half.end_pull(generation, is_filled=False)

    async def _outlast_writes(self, url: str) -> None:
        """Wait until the prefill server says that it has stopped writing, or is surely gone."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._front_end.flags.disaggregation_timeout):
                has_stopped = False
                while not has_stopped:
                    try:
                        async with self._session.delete(url) as response:
                            has_stopped = response.ok
                    except (aiohttp.ClientError, TimeoutError) as error:
                        # Ranks do not outlive their server, whose port then refuses connections.
                        has_stopped = getattr(error, "errno", None) == errno.ECONNREFUSED
                    await asyncio.sleep(LAST_BYTES_SECONDS)
