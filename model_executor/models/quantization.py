"""Which of a model's matrices are FP8, by its `quantization_config` or by conversion."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from distributed.topology import Topology
from model_executor.models.matrices import layer_matrices, layer_mlps
from model_executor.models.spec import FP8_BLOCK, ExpertsSpec, LayerSpec, ModelSpec

WHOLE = Topology().placement(0)


class _Fp8Config(msgspec.Struct, kw_only=True):
    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic"] = "dynamic"
    expert_dtype: Literal["fp8"] = "fp8"
    weight_block_size: list[int] | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None  # Other tools' name for that list.


def as_stored(model: ModelSpec, config: Mapping[str, Any]) -> ModelSpec:
    """`model` as its checkpoint's `quantization_config` says. Other formats raise ValueError."""
    method = config.get("quant_method") or config.get("quant_algo") or "unnamed"
    try:
        if method != "fp8":
            raise ValueError(f"its method is {method!r}")
        fp8 = msgspec.convert(config, _Fp8Config)
        if fp8.weight_block_size != [FP8_BLOCK] * 2:
            raise ValueError(f"its weight_block_size is {fp8.weight_block_size}")
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(
            f"quantization_config is not supported: {error}. Only 'fp8' is, in e4m3 with "
            f"{FP8_BLOCK} x {FP8_BLOCK} blocks and dynamic activation scales"
        ) from error
    listed = _lister([*(fp8.modules_to_not_convert or ()), *(fp8.ignored_layers or ())])
    return replace(_mark(model, listed), fp8_checkpoint=True)


def converted(model: ModelSpec) -> ModelSpec:
    """`model` with every matrix of its layers in FP8, unless its checkpoint already says which."""
    return model if model.fp8_checkpoint else _mark(model, lambda _: False)


def _lister(entries: Sequence[str]) -> Callable[[str], bool]:
    """As transformers reads the list: a name's end, or a pattern for its start up to a dot."""
    try:
        start = re.compile(rf"(?:{'|'.join(entries) or '$'})(?:(?<=\.)|(?=\.|$))")
    except re.error as error:
        raise ValueError(f"the list of unquantised modules has a bad pattern: {error}") from error
    ends = tuple(entries)
    return lambda name: name.endswith(ends) or start.match(name) is not None


def _mark(model: ModelSpec, is_listed: Callable[[str], bool]) -> ModelSpec:
    layers = [
        replace(layer, fp8=_fp8_modules(layer, f"model.layers.{index}.", is_listed))
        for index, layer in enumerate(model.layers)
    ]
    return replace(model, layers=tuple(layers))


def _fp8_modules(
    layer: LayerSpec, prefix: str, is_listed: Callable[[str], bool]
) -> tuple[str, ...]:
    kept = {
        matrix.module
        for matrix in layer_matrices(layer, 0, WHOLE)
        if is_listed(prefix + matrix.module.format(0))
    }
    if isinstance(mlp := layer.mlp, ExpertsSpec):
        # One kernel serves a layer's experts, so they must all be alike.
        for names, _, _, copies in list(layer_mlps(layer, WHOLE))[: 1 + bool(mlp.weighted_shared)]:
            modules = [prefix + name.format(i) for i in range(copies) for name in names.matrices]
            if len(set(listed := list(map(is_listed, modules)))) > 1:
                raise ValueError(
                    f"{modules[listed.index(True)]} is listed as unquantised and "
                    f"{modules[listed.index(False)]} is not, but a layer's experts must be alike"
                )
    return tuple(m.module for m in layer_matrices(layer, 0, WHOLE) if m.module not in kept)
