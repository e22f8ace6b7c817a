"""What every rank may be told to do between two steps. No torch."""

from typing import Literal, NamedTuple

import msgspec

Tag = Literal["weights", "kv_cache", "cuda_graph"]
# Torch's names for the types that a trainer may send, and safetensors' names for them.
DTYPES = {
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
}


class _Command(msgspec.Struct, frozen=True, tag=True):
    pass


class JoinGroup(_Command, frozen=True):
    name: str
    address: tuple[str, int]
    rank_offset: int
    size: int
    backend: Literal["nccl", "gloo"]
    seconds: float  # The longest wait for the trainer.


class LeaveGroup(_Command, frozen=True):
    name: str


class _Update(_Command, frozen=True, kw_only=True):
    with_draft: bool = True  # An MTP draft takes its own tensors, if any come.


class FromDisk(_Update, frozen=True):
    model_path: str


class FromTensors(_Update, frozen=True):
    file: bytes  # In the safetensors format.


class Announced(NamedTuple):
    name: str
    dtype: str  # One of `DTYPES`.
    shape: list[int]


class FromGroup(_Update, frozen=True):
    name: str
    tensors: list[Announced]
    is_flattened: bool  # One broadcast holds all of their bytes, end to end.


class Settle(_Command, frozen=True):
    """Ends a series of updates. If its trainer has vanished, partly new weights may not serve."""

    trainer: Literal["finished", "vanished", "unknown"]  # If unknown, the ranks ask its store.


class Release(_Command, frozen=True):
    tags: list[Tag]


class Resume(_Command, frozen=True):
    tags: list[Tag]


Update = FromDisk | FromTensors | FromGroup
Command = JoinGroup | LeaveGroup | Update | Settle | Release | Resume
