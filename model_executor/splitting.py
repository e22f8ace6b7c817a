"""Whether a model can be split over a topology, checked before any weight loads."""

from collections.abc import Sequence

from msgspec.structs import replace

from distributed.errors import StartupError
from distributed.topology import Topology, can_split_heads, divisors, nearest
from model_executor.config import ModelConfig
from model_executor.models.spec import ExpertsSpec


def check_split(models: Sequence[ModelConfig], topology: Topology) -> None:
    """Raise, with the nearest values that would work, unless every layer can be split."""
    obstacle = _obstacle(models, topology)
    if obstacle is None:
        return
    size = topology.tp_size
    options = {
        "tp_size": [
            other
            for other in range(1, 2 * size + 1)
            if other % topology.dp_size == 0 and other % topology.ep_size == 0
        ],
        "dp_size": divisors(size),
        "ep_size": divisors(size),
    }
    advice = []
    for name, values in options.items():
        workable = [v for v in values if not _obstacle(models, replace(topology, **{name: v}))]
        if workable:
            flag = "--attn-dp-size" if name == "dp_size" else f"--{name.replace('_', '-')}"
            advice.append(f"{flag} {nearest(getattr(topology, name), workable)}")
    raise StartupError(f"{obstacle}; use {', or '.join(advice) or '--tp-size 1'}")


def _obstacle(models: Sequence[ModelConfig], topology: Topology) -> str | None:
    if topology.ep_size > 1 and not any(model.spec.has_experts for model in models):
        return f"--ep-size {topology.ep_size} needs a model with experts"
    for model in models:
        if obstacle := _layer_obstacle(model, topology):
            return f"the draft's {obstacle}" if model.is_draft else obstacle
    return None


def _layer_obstacle(model: ModelConfig, topology: Topology) -> str | None:
    placement = model.placement(topology, 0)
    for layer in dict.fromkeys(model.spec.layers):
        attention, mlp = layer.attention, layer.mlp
        if not can_split_heads(attention.query_heads, attention.kv_heads, topology.attn_tp_size):
            return (
                f"{attention.query_heads} query heads and {attention.kv_heads} KV heads cannot be "
                f"split over an attention group of {topology.attn_tp_size} ranks"
            )
        parts = placement.dense_mlp.parts
        if isinstance(mlp, ExpertsSpec):
            parts = placement.expert_width.parts
            if mlp.count % topology.ep_size:
                return f"{mlp.count} experts cannot be split {topology.ep_size} ways"
        if mlp.width < parts:
            return f"MLPs of width {mlp.width} cannot be split {parts} ways"
    return None
