"""Gives each of a model's matrices its format, when the configuration is read."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import asdict, replace

from distributed.errors import StartupError
from model_executor.specs.block import BlockSpec
from model_executor.specs.model import UNSPLIT, ModelSpec
from model_executor.specs.parameters import Unquantized
from model_executor.weights.formats.four_bit_spec import FourBit, Mxfp4
from model_executor.weights.formats.fp8_spec import BlockFp8, RowFp8
from model_executor.weights.formats.registry import Format, Widened
from model_executor.weights.methods.registry import METHODS, read_scheme
from model_executor.weights.methods.scheme import HEAD_MODULE, Scheme

# What `--quantization` takes. Only "fp8" converts a checkpoint, and the others name one's format.
QUANTIZATIONS = sorted(
    {*METHODS, "awq_marlin", "gptq_marlin", "modelopt_fp4", "modelopt_fp8", "moe_wna16", "w8a8_fp8"}
)
# Attention multiplies by these head by head, which only unquantised and block-FP8 weights can do.
BY_HEAD_MODULES = ("kv_b_proj", "wo_a")
# A delta net's gates have a row or two for each head. Block FP8 leaves them alone.
NARROW_MODULES = ("in_proj_ba", "in_proj_b", "in_proj_a")
Formats = tuple[tuple[str, Format], ...]


def as_stored(model: ModelSpec, config: Mapping[str, Any]) -> ModelSpec:
    """`model` as its checkpoint's `quantization_config` says. Other formats raise ValueError."""
    stored = _assign(model, scheme := read_scheme(config))
    # Of the families that store gate and up as one tensor, only gpt-oss has a format for it.
    if any(isinstance(one, Mxfp4) != bool(model.naming.fused) for one in stored.quantized_formats):
        if not model.naming.fused:
            raise ValueError("the method 'mxfp4' is supported only for gpt-oss")
        raise ValueError(
            f"this family fuses its matrices, so its {stored.quantization} checkpoints are not "
            "supported; give the unquantised one --quantization fp8"
        )
    if scheme.quantizes_head and not model.tied_head and not scheme.is_left_out(HEAD_MODULE):
        head = scheme.format_of(HEAD_MODULE)
        head = Widened(head) if isinstance(head, RowFp8) else head
        if isinstance(head, FourBit | Widened):
            stored = replace(stored, head_format=head)
    return replace(stored, quantized_checkpoint=bool(stored.quantized_formats))


def converted(model: ModelSpec, method: str) -> ModelSpec:
    """`model` with every linear layer in that format, unless its checkpoint is quantised."""
    if model.quantized_checkpoint:
        return model
    if method != BlockFp8.name:
        raise StartupError(
            f"--quantization {method} needs a checkpoint in that format, and this one is "
            "unquantised; only fp8 is converted as it loads"
        )
    return _assign(model, Scheme(lambda _: BlockFp8()))


def with_formats(model: ModelSpec, formats_of: Callable[[BlockSpec, str], Formats]) -> ModelSpec:
    """`formats_of` is given each block, and what comes before its modules' names."""
    layers = []
    for index, layer in enumerate(model.layers):
        assigned: dict[str, Any] = {
            role: replace(block, formats=formats_of(block, model.layer_prefix(index)))
            for role, block in asdict(layer).items()
            if isinstance(block, BlockSpec)
        }
        layers.append(replace(layer, **assigned))
    return replace(model, layers=tuple(layers))


def _assign(model: ModelSpec, scheme: Scheme) -> ModelSpec:
    assigned = with_formats(model, lambda block, prefix: _formats(block, prefix, scheme))
    return replace(assigned, mtp=model.mtp and _assign(model.mtp, scheme))


def _formats(block: BlockSpec, prefix: str, scheme: Scheme) -> Formats:
    def format_of(module: str) -> Format:
        name = prefix + module.format(0)
        own = None if scheme.is_left_out(name) else scheme.format_of(name)
        if isinstance(own, FourBit | RowFp8) and module.endswith(BY_HEAD_MODULES + NARROW_MODULES):
            return Widened(own)
        return Unquantized() if own is None or module.endswith(NARROW_MODULES) else own

    linears = [
        one
        for one in block.parameters(0, UNSPLIT)
        if one.kind == "linear" or one.module.endswith(NARROW_MODULES)
    ]
    # A layer's experts are one tensor here, so they share a format. To transformers they are also
    # one module, "mlp.experts", and a checkpoint may list them under that name.
    of_experts = {format_of(one.module) for one in linears if one.experts} - {Unquantized()}
    if scheme.is_left_out(prefix + "mlp.experts") or not of_experts:
        of_experts = {Unquantized()}
    if len(of_experts) > 1:
        raise ValueError(f"quantization_config gives the experts under {prefix} several formats")
    (experts,) = of_experts
    formats = ((one.module, experts if one.experts else format_of(one.module)) for one in linears)
    return tuple((module, own) for module, own in formats if own != Unquantized())
