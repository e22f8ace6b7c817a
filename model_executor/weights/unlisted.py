"""Finds the matrices that a checkpoint leaves unquantised, though its config does not list them."""

import logging
from collections.abc import Mapping

from msgspec.structs import replace

from model_executor.specs.block import BlockSpec
from model_executor.specs.model import HEAD, ModelSpec
from model_executor.specs.parameters import FLOAT_TYPES, Unquantized, WeightFormat
from model_executor.weights.formats.assignment import Formats, with_formats
from model_executor.weights.formats.registry import Widened
from model_executor.weights.stored_tensors import StoredTensor

logger = logging.getLogger(__name__)


def settle_formats(model: ModelSpec, stored: Mapping[str, StoredTensor]) -> ModelSpec:
    """A matrix that is stored as plain floats, with none of its format's scales, is held so."""
    unlisted = []

    def is_plain(name: str, weight_format: WeightFormat) -> bool:
        if name not in stored or stored[name].source.get_dtype() not in FLOAT_TYPES:
            return False
        others = set(weight_format.tensor_names(name)) - {name}
        plain = bool(others) and not any(other in stored for other in others)
        if plain and not isinstance(weight_format, Widened):
            unlisted.append(name)
        return plain

    def formats_of(block: BlockSpec, prefix: str) -> Formats:
        plain = {m for m, own in block.formats if is_plain(f"{prefix}{m.format(0)}.weight", own)}
        # A layer's experts share a format, so the checkpoint's check names a lone plain one.
        experts = {module for module, _ in block.formats if "{}" in module}
        plain -= set() if experts <= plain else experts
        return tuple(pair for pair in block.formats if pair[0] not in plain)

    settled = with_formats(model, formats_of)
    if is_plain(HEAD, model.head_format):
        settled = replace(settled, head_format=Unquantized())
    if unlisted:
        logger.warning(
            "quantization_config does not list %s and %d more as unquantised, but they are stored "
            "so, and take more memory than planned",
            unlisted[0],
            len(unlisted) - 1,
        )
    return settled
