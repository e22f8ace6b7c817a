"""The method `compressed-tensors`, in which groups of modules each have their own format."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import msgspec

from model_executor.weights.formats.four_bit_spec import CompressedInt4, CompressedNvfp4
from model_executor.weights.formats.fp8_spec import FP8_BLOCK, BlockFp8, RowFp8
from model_executor.weights.formats.registry import Format
from model_executor.weights.methods.scheme import Scheme, any_pattern, lists_head

EVERY_LINEAR = "Linear"
FP8_PACKINGS = ("float-quantized", "naive-quantized")


class _Numbers(msgspec.Struct, kw_only=True):
    type: Literal["int", "float"] = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: list[int] | None = None
    actorder: Literal["weight", "static", "group", "dynamic"] | bool | None = None


class _Group(msgspec.Struct, kw_only=True):
    targets: list[str]
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    format: str | None = None

    def weight_format(self, usual_packing: str) -> Format | None:
        if self.input_activations and self.input_activations.type == "int":
            raise ValueError("its input_activations are integers")
        if (weights := self.weights) is None:
            return None
        if weights.actorder in ("group", "dynamic", True):
            raise ValueError(f"its actorder is {weights.actorder!r}")
        packing, strategy = self.format or usual_packing, weights.strategy
        match weights.type, weights.num_bits, strategy:
            case "int", 4, "group" | "channel" if packing == "pack-quantized":
                group = weights.group_size if strategy == "group" else None
                return CompressedInt4(group=group, has_zeros=not weights.symmetric)
            case "float", 4, "tensor_group" if packing == "nvfp4-pack-quantized":
                return CompressedNvfp4(group=weights.group_size or 16)
            case "float", 8, "channel" | "tensor" if packing in FP8_PACKINGS:
                return RowFp8(per_tensor=strategy == "tensor")
            case "float", 8, "block" if packing in FP8_PACKINGS:
                if weights.block_structure != [FP8_BLOCK] * 2:
                    raise ValueError(f"its block_structure is {weights.block_structure}")
                return BlockFp8(stored=True, scales_suffix="_scale")
        raise ValueError(
            f"its weights are {weights.num_bits}-bit {weights.type} by {strategy}, as {packing!r}"
        )


class CompressedTensorsConfig(msgspec.Struct, kw_only=True):
    format: str = "dense"
    config_groups: dict[str, _Group] | None = None
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    def scheme(self) -> Scheme:
        if self.transform_config:
            raise ValueError("it has a transform_config")
        if (self.sparsity_config or {}).get("format", "dense") != "dense":
            raise ValueError("it has a sparsity_config")
        targets = [
            (target, group.weight_format(self.format))
            for group in (self.config_groups or {}).values()
            for target in group.targets
        ]
        # A whole name comes before a pattern, and a pattern before a class.
        targets.sort(key=lambda pair: (pair[0] == EVERY_LINEAR, pair[0].startswith("re:")))
        rules = [(_matcher([target]), own) for target, own in targets]
        ignored = self.ignore or []
        return Scheme(
            lambda name: next((own for matches, own in rules if matches(name)), None),
            _matcher(ignored),
            quantizes_head=not lists_head(ignored),
        )


def _matcher(entries: Sequence[str]) -> Callable[[str], bool]:
    names = set(entries)
    starts = any_pattern(entry[3:] for entry in entries if entry.startswith("re:"))
    return lambda name: EVERY_LINEAR in names or name in names or starts(name)
