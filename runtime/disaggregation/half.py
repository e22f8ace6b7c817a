"""What both halves of a call do alike: talk to the other, and fail when it fails."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import msgspec
from aiohttp import ClientWebSocketResponse, WSMsgType, web

from runtime.disaggregation.protocol import AnyMessage, Refusal
from runtime.errors import RequestError
from runtime.frontend.front_end import FrontEnd
from runtime.frontend.generation import Finish, Generation, Job
from runtime.frontend.request import GenerationRequest
from runtime.messages import Submit
from scheduler.requests import Progress

LAST_WRITE_SECONDS = 5
Socket = ClientWebSocketResponse | web.WebSocketResponse
_DECODER: msgspec.msgpack.Decoder[AnyMessage] = msgspec.msgpack.Decoder(AnyMessage)


class Half:
    """One server's part of a call, and its job's `Pairing`.

    It is settled once every prompt's pages have been released, and then no longer needs its peer.
    """

    own: str
    peer: str

    def __init__(self, front_end: FrontEnd) -> None:
        self.front_end = front_end
        self.job: Job | None = None
        self.is_settled = False
        self._error: RequestError | None = None
        # Messages wait here until the peer has connected. None closes the connection.
        self._outgoing: asyncio.Queue[AnyMessage | None] = asyncio.Queue()

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Wraps this half's call, so that the peer learns why the call ends if it ends early."""
        try:
            yield
        except RequestError as error:
            self.fail(error)
            raise
        finally:
            self.give_up()

    @contextmanager
    def submit(self, requests: Sequence[GenerationRequest]) -> Iterator[Job]:
        if self._error:
            raise self._error
        with self.front_end.require_ready().submit(self.own_part(requests), self) as job:
            try:
                yield job
            finally:
                self.give_up()  # Before the job's own abort, which would hide that a client left.

    def own_part(self, requests: Sequence[GenerationRequest]) -> list[GenerationRequest]:
        """What this server makes of the requests that both servers were sent."""
        raise NotImplementedError

    async def before_stream(self, job: Job) -> None:
        """Hold a stream's headers back for as long as a failure should be an HTTP status."""
        raise NotImplementedError

    def start(self, job: Job, by_group: Mapping[int, Submit]) -> None:
        raise NotImplementedError

    def lend(self, generation: Generation, progress: Progress) -> None:
        raise NotImplementedError

    def pages_ready(self, generation: Generation, pages: list[int]) -> None:
        raise NotImplementedError

    def ended(self, generation: Generation) -> None:
        if generation.finish and generation.finish.kind == "abort":
            # Later, because the call's other generations may be ending for the same reason.
            asyncio.get_running_loop().call_soon(self.give_up)

    def handle(self, message: AnyMessage) -> None:
        raise NotImplementedError

    def send(self, message: AnyMessage) -> None:
        self._outgoing.put_nowait(message)

    def settle(self) -> None:
        self.is_settled = True
        self._outgoing.put_nowait(None)

    def fail(self, error: RequestError) -> None:
        """End this half and the other with `error`, unless it has settled or failed already."""
        if self._error or self.is_settled:
            return
        self._error = error
        self.send(Refusal(str(error), error.status))
        self._outgoing.put_nowait(None)
        if self.job and self.job.ended < len(self.job.generations):
            finish = Finish("abort", error=error)
            self.front_end.require_ready().end_early(self.job.generations, finish)

    def give_up(self) -> None:
        """Fail because this half's call is ending."""
        if self.job and any(one.finish for one in self.job.generations):
            self.fail(self.job.error or RequestError("the request was aborted"))
        self.fail(RequestError(f"the {self.own} server's client has left", status=502))

    async def talk(self, socket: Socket) -> None:
        """Exchange messages until the connection ends."""
        writing = asyncio.ensure_future(self._write(socket))
        try:
            async for frame in socket:
                if frame.type is not WSMsgType.BINARY:
                    break
                if isinstance(message := _DECODER.decode(frame.data), Refusal):
                    problem = f"on the {self.peer} server: {message.problem:.1000}"
                    self.fail(RequestError(problem, status=message.status))
                elif not (self._error or self.is_settled):
                    self.handle(message)
        except (msgspec.DecodeError, LookupError):
            self.fail(RequestError(f"the {self.peer} server broke the protocol", status=502))
        finally:
            self.fail(RequestError(f"the {self.peer} server was lost", status=502))
            await asyncio.wait([writing], timeout=LAST_WRITE_SECONDS)
            writing.cancel()

    async def _write(self, socket: Socket) -> None:
        with suppress(ConnectionError):
            while message := await self._outgoing.get():
                await socket.send_bytes(msgspec.msgpack.encode(message))
            await socket.close()
