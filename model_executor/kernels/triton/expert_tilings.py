"""Tile sizes for the experts' products: measured ones if there are any, and otherwise a rule."""

from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import torch

from distributed.errors import StartupError

SHIPPED = Path(__file__).with_suffix(".json")
# Up to this many tokens, one tile holds all of an expert's, so routing need not file them.
FEW_TOKENS = 16


class Tiling(NamedTuple):
    pairs: int
    outputs: int
    inputs: int
    warps: int
    stages: int


class Tilings(NamedTuple):
    gated: Tiling
    down: Tiling


class ExpertShape(NamedTuple):
    """As one rank sees it."""

    experts: int
    own_experts: int
    top_k: int
    hidden: int
    width: int
    fp8: bool = False

    @property
    def key(self) -> str:
        sizes = (f"{name}={value}" for name, value in self._asdict().items() if name != "fp8")
        return " ".join(sizes) + " fp8" * self.fp8


class Measured(msgspec.Struct, kw_only=True):
    format: Literal[1]
    # By card, then by shape, then by the most tokens, which is a power of two.
    cards: dict[str, dict[str, dict[int, Tilings]]]


def own_file() -> Path:
    return Path.home() / ".cache/lockstep/expert_tilings.json"


def read_measured(path: Path) -> Measured:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Measured)
    except FileNotFoundError:
        return Measured(format=1, cards={})
    except (OSError, msgspec.DecodeError) as error:
        raise StartupError(f"{path}: {error}") from error


@cache
def choose_tilings(shape: ExpertShape, most_tokens: int, item_size: int) -> Tilings:
    if item_size <= 2 and most_tokens > FEW_TOKENS and torch.cuda.is_initialized():
        for path in (own_file(), SHIPPED):
            by_shape = read_measured(path).cards.get(torch.cuda.get_device_name(), {})
            if measured := by_shape.get(shape.key, {}).get(most_tokens):
                return measured
    load = most_tokens * shape.top_k / shape.experts
    return tilings_by_rule(0 if most_tokens <= FEW_TOKENS else load, item_size)


def tilings_by_rule(pairs_per_expert: float, item_size: int) -> Tilings:
    """As measured on an H100."""
    if item_size == 1:
        return _fp8_tilings_by_rule(pairs_per_expert)
    if item_size == 4:
        tiling = Tiling(16, 32, 32, 4, 2)
    elif pairs_per_expert <= 12:
        tiling = Tiling(16, 64, 128, 4, 4)
    elif pairs_per_expert <= 32:
        tiling = Tiling(32, 64, 128, 4, 3)
    elif pairs_per_expert <= 64:
        tiling = Tiling(64, 64, 128, 4, 3)
    else:
        return Tilings(Tiling(128, 128, 64, 8, 4), Tiling(128, 128, 64, 8, 3))
    return Tilings(tiling, tiling)


def _fp8_tilings_by_rule(pairs_per_expert: float) -> Tilings:
    """A tile is one block of scales."""
    if pairs_per_expert <= 12:
        return Tilings(Tiling(16, 128, 128, 8, 5), Tiling(16, 128, 128, 4, 3))
    if pairs_per_expert <= 24:
        return Tilings(Tiling(32, 128, 128, 4, 3), Tiling(32, 128, 128, 4, 3))
    return Tilings(Tiling(64, 128, 128, 8, 4), Tiling(64, 128, 128, 4, 3))
