"""Gemma 4's own blocks."""

from distributed.topology import Placement
from model_executor.specs.attention import AttentionSpec
from model_executor.specs.block import BlockSpec, DecodeCost, PagedState
from model_executor.specs.experts import ExpertsSpec
from model_executor.specs.mlp import MlpSpec
from model_executor.specs.parameters import Parameter, norm

# The release calls the first `post_attention_layernorm`, which here is the MLP's input norm.
ATTENTION_NORM, MLP_NORM = "attention_output_norm.weight", "post_feedforward_layernorm.weight"
LAYER_SCALE = "layer_scalar"
ROUTER_SCALE, EXPERT_GAINS = "router.scale", "router.per_expert_scale"
EXPERTS_INPUT_NORM = "pre_feedforward_layernorm_2.weight"
BRANCH_NORMS = "post_feedforward_layernorm_1.weight", "post_feedforward_layernorm_2.weight"
INPUT_GATE, INPUT_PROJECTION = "per_layer_input_gate.weight", "per_layer_projection.weight"
INPUT_NORM = "post_per_layer_input_norm.weight"
INPUTS_TABLE = "model.embed_tokens_per_layer.weight"
INPUTS_PROJECTION = "model.per_layer_model_projection.weight"
INPUTS_NORM = "model.per_layer_projection_norm.weight"


class GemmaAttentionSpec(AttentionSpec, frozen=True):
    """Its values are normed with no weight, and each kind of layer has its own rope."""

    values_from_keys: bool = False  # If set, values start as `k_proj`'s output, as keys do.
    borrowed_cache: int | None = None  # The earlier layer whose keys and values it reads, if any.

    @property
    def projected(self) -> str:
        if self.borrowed_cache is not None:
            return "q"
        return "qk" if self.values_from_keys else "qkv"

    def parameters(self, hidden: int, placement: Placement) -> list[Parameter]:
        absent = tuple(f"self_attn.{name}_" for name in "kv" if name not in self.projected)
        kept = [
            one for one in super().parameters(hidden, placement) if not one.name.startswith(absent)
        ]
        # With the keys' rows held twice, one GEMM lays out the values too. With the query's norm
        # held twice, the rope kernel has the pair of norms that it takes.
        doubled = {"qk": "self_attn.k_proj", "q": "self_attn.q_norm"}.get(self.projected)
        return [_held_twice(one) if one.module == doubled else one for one in kept]

    def paged_states(self, placement: Placement) -> list[PagedState]:
        return super().paged_states(placement) if self.borrowed_cache is None else []

    def rope_index(self) -> int:
        return int(self.window is None)


class GemmaExpertsSpec(ExpertsSpec, frozen=True, kw_only=True):
    """Experts beside a dense MLP. Each of the two outputs is normed before they are added."""

    dense_width: int

    @property
    def dense(self) -> MlpSpec:
        return MlpSpec(self.dense_width, activation=self.activation, formats=self.formats)

    def routes_before_gather(self, placement: Placement) -> bool:
        return False  # The router and the experts weigh the same rows differently.

    def parameters(self, hidden: int, placement: Placement) -> list[Parameter]:
        own = placement.experts.span(self.count)
        return [
            *super().parameters(hidden, placement),
            *self.dense.parameters(hidden, placement),
            *(norm(name, hidden) for name in (ROUTER_SCALE, EXPERTS_INPUT_NORM, *BRANCH_NORMS)),
            Parameter(EXPERT_GAINS, (self.count,), (own,), "norm", float32=True),
        ]

    def decode_cost(self, placement: Placement) -> DecodeCost:
        return super().decode_cost(placement)._replace(has_dense_mlp=True)

    def split_problem(self, placement: Placement) -> str | None:
        return super().split_problem(placement) or self.dense.split_problem(placement)


class OutputNormSpec(BlockSpec, frozen=True):
    """An RMS norm of attention's output."""

    def parameters(self, hidden: int, placement: Placement) -> list[Parameter]:
        return [norm(ATTENTION_NORM, hidden)]


class LayerEndSpec(BlockSpec, frozen=True):
    """It norms the MLP's output, adds any input of the layer's own, and scales the residual."""

    input_columns: tuple[int, int] | None = None  # The span of this layer's input among them all.

    def parameters(self, hidden: int, placement: Placement) -> list[Parameter]:
        parameters = [norm(MLP_NORM, hidden), norm(LAYER_SCALE, 1)]
        if self.input_columns is None:
            return parameters
        dim = len(range(*self.input_columns))
        gate, projection = (
            Parameter(INPUT_GATE, (dim, hidden)),
            Parameter(INPUT_PROJECTION, (hidden, dim)),
        )
        return [*parameters, gate, projection, norm(INPUT_NORM, hidden)]


class LayerInputsSpec(BlockSpec, frozen=True):
    """A small embedding of each token for every layer. Every rank holds it whole."""

    vocab_size: int
    layers: int
    dim: int

    def parameters(self, hidden: int, placement: Placement) -> list[Parameter]:
        width = self.layers * self.dim
        return [
            Parameter(INPUTS_TABLE, (self.vocab_size, width), kind="embedding"),
            Parameter(INPUTS_PROJECTION, (width, hidden)),
            norm(INPUTS_NORM, self.dim),
        ]


def _held_twice(parameter: Parameter) -> Parameter:
    (rows,) = parameter.own or (range(parameter.shape[0]),)
    return parameter._replace(own=(), row_spans=(rows, rows))
