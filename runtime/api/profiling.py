"""Starts and stops torch's profiler on every rank, for the routes and for `Engine`."""

import tempfile
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from runtime.api.fields import parse_fields
from runtime.errors import RequestError
from runtime.frontend.front_end import FrontEnd
from runtime.messages import Profile

# A profile is held in memory until it ends, and the ranks pause to write it.
MAX_PROFILED_STEPS = 1000


class _ProfileBody(msgspec.Struct):
    output_dir: str | None = None
    num_steps: Annotated[int, msgspec.Meta(ge=1, le=MAX_PROFILED_STEPS)] | None = None
    activities: list[Literal["CPU", "GPU"]] | None = None  # Ignored: both are recorded.
    start_step: Literal[0] | None = None


async def start_profile(front_end: FrontEnd, fields: Mapping[str, Any]) -> dict[str, Any]:
    body = parse_fields(fields, _ProfileBody)
    folder = body.output_dir or tempfile.gettempdir()
    return await _ask_ranks(front_end, Profile(folder, body.num_steps or MAX_PROFILED_STEPS))


async def stop_profile(front_end: FrontEnd) -> dict[str, Any]:
    return await _ask_ranks(front_end, Profile(None))


async def _ask_ranks(front_end: FrontEnd, message: Profile) -> dict[str, Any]:
    link = front_end.require_ready().link
    outcomes = await link.profile(message)
    if failed := next((one for one in outcomes if one.error), None):
        await link.profile(Profile(None))
        raise RequestError(f"rank {failed.rank}: {failed.error}")
    return {"traces": [one.path for one in outcomes]}
