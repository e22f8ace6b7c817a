"""How much memory a model takes on one rank, counted from its shape alone."""

from distributed.topology import Placement, Shard
from model_executor.models.spec import (
    AttentionSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    MlpSpec,
    ModelSpec,
)
from scheduler.config import SchedulerConfig


def weight_bytes(model: ModelSpec, placement: Placement, item_size: int) -> int:
    hidden = model.hidden_size
    vocabulary = placement.attention.equal_share(model.vocab_size) * hidden
    values = vocabulary * (1 if model.tied_head else 2) + hidden + model.embedding_norm * hidden
    float32_values = model.conv_taps * model.conv_channels(placement.attention)
    for layer in model.layers:
        values += layer.mlp.learned_scale
        values += 2 * hidden + _attention_values(layer.attention, hidden, placement.attention)
        if isinstance(mlp := layer.mlp, MlpSpec):
            values += _mlp_values(mlp, hidden, placement.dense_mlp)
            continue
        one_expert = _mlp_values(MlpSpec(mlp.width), hidden, placement.expert_width)
        values += mlp.scored * hidden + len(placement.experts.span(mlp.count)) * one_expert
        values += _mlp_values(MlpSpec(mlp.shared_width), hidden, placement.world)
        values += mlp.weighted_shared * _mlp_values(MlpSpec(mlp.width), hidden, placement.world)
        float32_values += mlp.scored * mlp.routing.biased_sigmoid
    return values * item_size + float32_values * 4


def conv_state_shape(
    model: ModelSpec, placement: Placement, limits: SchedulerConfig
) -> tuple[int, int, int]:
    """Slots, positions and channels. The positions outlast a round whose proposals all fail."""
    positions = max(model.conv_taps - 1, 0) + limits.draft_steps
    return limits.snapshot_slots.stop, positions, model.conv_channels(placement.attention)


def activation_values(model: ModelSpec, placement: Placement, tokens: int, mlp_rows: int) -> int:
    """An estimate of what a step of `tokens` holds at once, when its MLPs see `mlp_rows`."""
    hidden, widest = model.hidden_size, 0
    for layer in set(model.layers):
        if isinstance(attention := layer.attention, AttentionSpec) and attention.relative:
            heads = len(attention.heads(placement.attention)[0])
            widest = max(widest, tokens * heads * attention.relative.extent)
        if isinstance(mlp := layer.mlp, ExpertsSpec):
            width = len(placement.expert_width.width_span(mlp.width))
            widest = max(
                widest, min(mlp_rows, mlp.most_rows) * mlp.routing.top_k * (width + hidden)
            )
        else:
            width = len(placement.dense_mlp.width_span(mlp.width))
            rows = mlp_rows if placement.dense_mlp.parts > 1 else min(tokens, mlp.most_rows)
            widest = max(widest, 3 * width * rows)
    return widest + 4 * tokens * hidden


def _attention_values(spec: AttentionSpec | LatentAttentionSpec, hidden: int, shard: Shard) -> int:
    if isinstance(spec, AttentionSpec):
        query, key = (len(heads) * spec.head_dim for heads in spec.heads(shard))
        biases = spec.qkv_bias * (query + 2 * key) + spec.out_bias * (shard.part == 0) * hidden
        if relative := spec.relative:
            biases += relative.dim * (query // spec.head_dim * hidden + relative.extent)
        return 2 * (query + key) * hidden + biases + spec.qk_norm * 2 * spec.head_dim
    heads = len(shard.span(spec.query_heads))
    query = heads * (spec.nope_dim + spec.rope_dim)
    query_values = (hidden + 1 + query) * spec.query_rank if spec.query_rank else hidden * query
    latent = hidden * (spec.latent_dim + spec.rope_dim) + spec.latent_dim
    up = heads * (spec.nope_dim + spec.value_dim) * spec.latent_dim
    return query_values + latent + up + heads * spec.value_dim * hidden


def _mlp_values(spec: MlpSpec, hidden: int, shard: Shard) -> int:
    width = len(shard.width_span(spec.width))
    return 3 * width * hidden + spec.bias * (2 * width + (shard.part == 0) * hidden)
