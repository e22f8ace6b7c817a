"""Builds one model on a rank, checks its checkpoint, and then fills its weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from model_executor.layers.decoder import Decoder
from model_executor.layers.stream_decoder import decoder_class
from model_executor.planning.runners import ModelConfig
from model_executor.speculative.registry import DRAFTERS
from model_executor.startup.devices import RankContext
from model_executor.startup.phases import Phase, gib
from model_executor.state.cache_scales import read_cache_scales
from model_executor.weights.loader import Weights
from model_executor.weights.stored_tensors import open_checkpoint
from model_executor.weights.tied_head import settle_tied_head
from model_executor.weights.unlisted import settle_formats


class UnfilledModel(NamedTuple):
    decoder: Decoder
    cache_scales: Tensor | None  # For an FP8 cache.
    filling: Iterator[int]  # It fills the weights, and yields the bytes done.

    def fill(self, phase: Phase) -> None:
        for done in self.filling:
            phase.status = f"{gib(done)} of {gib(self.decoder.weights.nbytes)}"
        self.decoder.finish_loading()


@contextmanager
def open_model(
    context: RankContext, model: ModelConfig, folder: str | None, target: Decoder | None
) -> Iterator[UnfilledModel]:
    """With no `folder`, the weights will be random. A draft is given its `target`."""
    config = context.config
    with ExitStack() as files:
        stored = {}
        if folder is not None:
            stored = files.enter_context(open_checkpoint(Path(folder), model.spec.naming))
        scales = (
            read_cache_scales(model.spec, stored).to(context.device) if config.fp8_cache else None
        )
        weights = Weights(getattr(torch, config.dtype), context.device, context.kernels)
        weights.region = context.regions.draft if model.is_draft else context.regions.weights
        weights.state_region = context.regions.cache
        placement = model.placement(config.topology, context.rank)
        spec = settle_tied_head(settle_formats(model.spec, stored), placement, stored)
        if context.device.type == "cuda" and not weights.region.is_releasable:
            # The allocator keeps this freed block and cuts the weights from it, without gaps.
            size = spec.weight_bytes(placement, weights.dtype.itemsize)
            torch.empty(size, dtype=torch.uint8, device=context.device)
        if target and config.draft and (make_decoder := DRAFTERS[type(config.draft)].decoder):
            draft = replace(config.draft, model=replace(model, spec=spec))
            decoder = make_decoder(draft, config.limits, placement, weights, target)
        else:
            decoder = decoder_class(spec)(spec, config.limits, placement, weights)
        filling = (
            weights.randomize() if folder is None else weights.load_checkpoint(Path(folder), stored)
        )
        yield UnfilledModel(decoder, scales, filling)
