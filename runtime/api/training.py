"""The calls that a trainer makes. HTTP and `Engine` share them. docs/rl.md describes each."""

from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal, get_args

import msgspec
from aiohttp import web
from msgspec import Meta

from model_executor.updates import commands
from model_executor.updates.commands import DTYPES, Announced, Tag
from runtime.api.body import parse_json, read_body
from runtime.api.fields import parse_fields
from runtime.api.json_errors import error_body, json_response
from runtime.errors import RequestError
from runtime.frontend.call_record import note_refusal
from runtime.frontend.control import PauseMode
from runtime.frontend.front_end import FrontEnd

Fields = Mapping[str, Any]
Reply = dict[str, Any]
Name = Annotated[str, Meta(min_length=1, max_length=256)]
Version = Annotated[str, Meta(max_length=256)] | int
RankNumber = Annotated[int, Meta(ge=1, le=2**20)]
DEFAULT_GROUP = "weight_update_group"
MAX_TENSOR_BYTES = 2**30  # Every rank gets a copy of them.
MAX_TENSOR_BODY_BYTES = MAX_TENSOR_BYTES * 3 // 2  # Base64 adds a third.
MAX_MESSAGE_BYTES = 2**32 - 1  # The longest string of bytes that MessagePack has.
NO_PICKLE = (
    "Lockstep unpickles nothing, so it does not take SGLang's pickled tensors. Send one "
    "safetensors file in base64, or broadcast the tensors through /init_weights_update_group and "
    "/update_weights_from_distributed"
)


class _Pause(msgspec.Struct):
    mode: PauseMode = "abort"


class _Begin(msgspec.Struct):
    selector: Literal["all", "target"] = "all"


class _NewVersion(msgspec.Struct):
    new_version: Version
    abort_all_requests: bool = True


class _Tags(msgspec.Struct):
    tags: list[Tag] = []


class _Group(msgspec.Struct, kw_only=True):
    group_name: Name = DEFAULT_GROUP


class _Join(_Group, kw_only=True):
    master_address: Name
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: RankNumber
    world_size: RankNumber
    backend: Literal["nccl", "gloo"] = "nccl"


class _Update(msgspec.Struct, kw_only=True):
    weight_version: Version | None = None
    flush_cache: bool = True
    abort_all_requests: bool = False


class _FromDisk(_Update, kw_only=True):
    model_path: Annotated[str, Meta(min_length=1)]
    load_format: Literal["auto", "safetensors"] = "auto"


class _FromTensors(_Update, kw_only=True):
    serialized_named_tensors: bytes | list[bytes]
    load_format: str = "safetensors"


class _FromGroup(_Update, kw_only=True):
    names: list[str]
    dtypes: list[str]
    shapes: list[list[Annotated[int, Meta(ge=0, le=2**40)]]]
    group_name: Name = DEFAULT_GROUP
    load_format: Literal["flattened_bucket"] | None = None


def _done(message: str, **fields: Any) -> Reply:
    return {"success": True, "message": message, **fields}


async def pause_generation(front_end: FrontEnd, fields: Fields) -> Reply:
    await front_end.require_control().pause(parse_fields(fields, _Pause).mode)
    return _done("Generation is paused.", status="ok")


async def continue_generation(front_end: FrontEnd, _: Fields) -> Reply:
    await front_end.require_control().go_on()
    return _done(front_end.require_ready().gate.refusal or "Generation continues.", status="ok")


async def begin_weight_update(front_end: FrontEnd, fields: Fields) -> Reply:
    await front_end.require_control().begin_series(parse_fields(fields, _Begin).selector == "all")
    return _done("The update has begun.")


async def end_weight_update(front_end: FrontEnd, _: Fields) -> Reply:
    await front_end.require_control().end_series()
    return _done("The update has ended.")


async def update_weight_version(front_end: FrontEnd, fields: Fields) -> Reply:
    body = parse_fields(fields, _NewVersion)
    await front_end.require_control().set_version(str(body.new_version), body.abort_all_requests)
    return _done("The version is set.", new_version=str(body.new_version))


async def release_memory_occupation(front_end: FrontEnd, fields: Fields) -> Reply:
    await front_end.require_control().release(commands.Release(_tags(front_end, fields)))
    return _done("The memory is released.")


async def resume_memory_occupation(front_end: FrontEnd, fields: Fields) -> Reply:
    await front_end.require_control().change(commands.Resume(_tags(front_end, fields)))
    return _done("The memory is resumed.")


def _tags(front_end: FrontEnd, fields: Fields) -> list[Tag]:
    if not front_end.flags.enable_memory_saver:
        raise RequestError("the server was started without --enable-memory-saver")
    return parse_fields(fields, _Tags).tags or [*get_args(Tag)]


async def init_weights_update_group(front_end: FrontEnd, fields: Fields) -> Reply:
    control, body = front_end.require_control(), parse_fields(fields, _Join)
    if body.rank_offset + (ranks := front_end.config.topology.rank_count) > body.world_size:
        problem = f"has no room for the server's {ranks} ranks after rank_offset {body.rank_offset}"
        raise RequestError(problem, "world_size")
    command = commands.JoinGroup(
        name=body.group_name,
        address=(body.master_address, body.master_port),
        rank_offset=body.rank_offset,
        size=body.world_size,
        backend=body.backend,
        seconds=front_end.flags.weight_update_timeout,
    )
    await control.change(command)
    return _done("The server has joined the group.")


async def destroy_weights_update_group(front_end: FrontEnd, fields: Fields) -> Reply:
    name = parse_fields(fields, _Group).group_name
    await front_end.require_control().change(commands.LeaveGroup(name))
    return _done("The server has left the group.")


async def update_weights_from_disk(front_end: FrontEnd, fields: Fields) -> Reply:
    body = parse_fields(fields, _FromDisk)
    reply = await _update(front_end, commands.FromDisk(body.model_path), body)
    dispatcher = front_end.require_ready()
    return reply | {"num_paused_requests": len(dispatcher.live) if dispatcher.gate.is_paused else 0}


async def update_weights_from_tensor(front_end: FrontEnd, fields: Fields) -> Reply:
    body, field = parse_fields(fields, _FromTensors), "serialized_named_tensors"
    given = body.serialized_named_tensors
    files = given if isinstance(given, list) else [given]
    # A safetensors file starts with its header's length, in 8 bytes, and then a JSON object.
    if body.load_format != "safetensors" or any(file[8:9] != b"{" for file in files):
        raise RequestError(NO_PICKLE, field)
    if not files or any(file != files[0] for file in files[1:]):
        raise RequestError("expected one file for all ranks", field)
    if len(files[0]) > (most := MAX_TENSOR_BYTES if front_end.caps_calls else MAX_MESSAGE_BYTES):
        raise RequestError(f"a call may hold {most} bytes; send several", field)
    return await _update(front_end, commands.FromTensors(files[0]), body)


async def update_weights_from_distributed(front_end: FrontEnd, fields: Fields) -> Reply:
    try:
        body = parse_fields(fields, _FromGroup)
        tensors = _announced(body)
    except RequestError as error:
        # Broadcasts of unknown sizes cannot be received. Only leaving ends the trainer's wait.
        problem = error.problem
        with suppress(RequestError):
            await destroy_weights_update_group(front_end, fields)
            problem += "; the server cannot receive this update, so it has left the group"
        raise RequestError(problem, error.param) from None
    command = commands.FromGroup(body.group_name, tensors, is_flattened=bool(body.load_format))
    return await _update(front_end, command, body)


def _announced(body: _FromGroup) -> list[Announced]:
    if not len(body.names) == len(body.dtypes) == len(body.shapes) > 0:
        raise RequestError("names, dtypes and shapes must be equally long, and not empty", "names")
    dtypes = [dtype.removeprefix("torch.") for dtype in body.dtypes]
    if unknown := set(dtypes) - DTYPES.keys():
        raise RequestError(f"{min(unknown)!r:.80} is not one of {', '.join(DTYPES)}", "dtypes")
    return [Announced(*one) for one in zip(body.names, dtypes, body.shapes, strict=True)]


async def _update(front_end: FrontEnd, command: commands.Update, body: _Update) -> Reply:
    version = None if body.weight_version is None else str(body.weight_version)
    control = front_end.require_control()
    await control.update(command, version, body.flush_cache, body.abort_all_requests)
    return _done("The weights are updated.")


Call = Callable[[FrontEnd, Fields], Coroutine[Any, Any, Reply]]
CALLS: list[Call] = [
    pause_generation,
    continue_generation,
    begin_weight_update,
    end_weight_update,
    update_weight_version,
    release_memory_occupation,
    resume_memory_occupation,
    init_weights_update_group,
    destroy_weights_update_group,
    update_weights_from_disk,
    update_weights_from_tensor,
    update_weights_from_distributed,
]


def routes(front_end: FrontEnd) -> list[web.RouteDef]:
    return [web.post(f"/{call.__name__}", partial(_answer, front_end, call)) for call in CALLS]


async def _answer(front_end: FrontEnd, call: Call, request: web.Request) -> web.Response:
    """Trainers read `success` and `message`, so a refusal has those beside the usual `error`."""
    if call is update_weights_from_tensor:
        request = request.clone(client_max_size=MAX_TENSOR_BODY_BYTES)
    try:
        return json_response(await call(front_end, parse_json(await read_body(request) or b"{}")))
    except RequestError as error:
        note_refusal(error)
        refusal = {"success": False, "message": str(error)}
        return json_response(refusal | error_body(error), error.status)
