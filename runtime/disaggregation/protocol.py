"""What the two servers' front ends say to each other, over one WebSocket for each call.

The decode server connects to the prefill server's bootstrap port. A closed or silent connection
fails the call on both sides, and so the connection is also the lease on the prefill server's pages.
"""

from array import array
from collections.abc import Sequence
from hashlib import blake2b
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from distributed.topology import Topology
from runtime.errors import RequestError
from runtime.frontend.front_end import FrontEnd
from runtime.frontend.request import GenerationRequest
from scheduler.requests import Source

VERSION = 1
HEARTBEAT_SECONDS = 10.0  # A peer is lost if it then takes half as long again to answer a ping.
LONGEST_MESSAGE = 2**26
DEFAULT_PORT = 8998


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Greeting(Message):
    """The prefill server's first message: whatever must be equal on both servers."""

    facts: dict[str, str]


class Offer(Message):
    """A prompt has been computed, and its pages are held until they are released."""

    prompt: int  # Its index in the call.
    source: Source


class Fetch(Message):
    """The decode server has reserved `pages`, for that many of the last pages that were offered."""

    prompt: int
    pages: Annotated[list[Annotated[int, Meta(ge=1, lt=2**31)]], Meta(min_length=1)]
    page_maps: Annotated[list[bytes], Meta(min_length=1)]


class Written(Message):
    """The answer to a `Fetch`. A prompt has only one at a time."""

    prompt: int


class Release(Message):
    prompt: int


class Refusal(Message):
    """One half has failed, and so must the other."""

    problem: str
    status: Annotated[int, Meta(ge=400, le=599)]


AnyMessage = Greeting | Offer | Fetch | Written | Release | Refusal


class Meeting(NamedTuple):
    """Where a call's halves meet. The router writes it into the body of both."""

    host: str | None
    port: int
    room: int

    @classmethod
    def take_from(cls, fields: dict[str, Any]) -> "Meeting":
        """Remove it from a call's fields. Of a batch's lists, the first entries serve the call."""

        def take(name: str, kind: Any) -> Any:
            value = fields.pop(name, None)
            try:
                return msgspec.convert(value[0] if value and type(value) is list else value, kind)
            except msgspec.ValidationError as error:
                raise RequestError(str(error), name) from error

        host = take("bootstrap_host", Annotated[str, Meta(pattern=r"^[\w.:\[\]-]{1,253}\Z")] | None)
        port = take("bootstrap_port", Annotated[int, Meta(ge=1, lt=2**16)] | None)
        if (room := take("bootstrap_room", Annotated[int, Meta(ge=0)] | None)) is None:
            problem = "a disaggregated server needs one, so send this call through the router"
            raise RequestError(problem, "bootstrap_room")
        return cls(host, port or DEFAULT_PORT, room)


def facts_of(front_end: FrontEnd, requests: Sequence[GenerationRequest]) -> dict[str, str]:
    """Each name completes "the servers differ in their ...". Weights are not compared."""
    config, whole = front_end.config, Topology().placement(0)
    shapes = [model.spec.paged_states(whole) for model in config.models]
    prompts = blake2b(digest_size=8)
    for request in requests:
        prompts.update(array("i", [len(request.prompt_ids), *request.prompt_ids]))
    facts = {
        "protocol version": VERSION,
        "draft": type(config.draft).__name__ if config.draft else None,
        "layer shapes": blake2b(repr(shapes).encode(), digest_size=8).hexdigest(),
        "--dtype": front_end.ready.resolved_flags["dtype"],
        "--kv-cache-dtype": "fp8_e4m3" if config.fp8_cache else "auto",
        "--page-size": config.limits.page_size,
        "weight version": front_end.require_ready().weight_version,
        "prompt tokens": prompts.hexdigest(),
    }
    return {name: str(value) for name, value in facts.items()}
