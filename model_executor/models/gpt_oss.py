"""gpt-oss: attention sinks, windows on alternate layers, and clamped experts with biases."""

from typing import Literal

from msgspec.structs import replace

from model_executor.models.base import Count, DecoderConfig, with_stops
from model_executor.models.rope import Positive
from model_executor.specs.experts import ExpertsSpec, Routing
from model_executor.specs.mlp import MlpNames
from model_executor.specs.model import FusedRows, LayerSpec, ModelSpec, Naming

STOP_IDS = (199999, 200002, 200012)  # config.json lacks two, one of which ends a tool call.
NAMING = Naming(
    renames=(
        (r"\.experts\.down_proj$", ".experts.down_proj.weight"),
        (r"\.experts\.down_proj_(bias|blocks|scales)$", r".experts.down_proj.\1"),
    ),
    unstacks_experts=False,
    transposed=(".experts.gate_up_proj", ".experts.down_proj.weight"),
    fused=(
        FusedRows("gate_up_proj", interleaved=True),
        FusedRows("gate_up_proj_bias", interleaved=True, tensor="bias", axis=-1),
        FusedRows("gate_up_proj_blocks", interleaved=True, tensor="blocks", axis=-3),
        FusedRows("gate_up_proj_scales", interleaved=True, tensor="scales"),
    ),
)


class GptOssConfig(DecoderConfig, kw_only=True):
    num_local_experts: Count
    num_experts_per_tok: Count = 4
    head_dim: Count | None = 64
    attention_bias: bool = True
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 150_000.0
    sliding_window: Count = 128
    layer_types: list[Literal["sliding_attention", "full_attention"]] | None = None
    swiglu_limit: Positive = 7.0
    swiglu_alpha: float = 1.702

    def layer(self, index: int) -> LayerSpec:
        kinds = self.layer_types
        slides = kinds[index] == "sliding_attention" if kinds else index % 2 == 0
        attention = self.attention(window=self.sliding_window if slides else None)
        # A softmax of the best logits equals the best of a softmax, normalised.
        experts = ExpertsSpec(
            self.num_local_experts,
            self.intermediate_size,
            Routing(self.num_experts_per_tok, normalize=True),
            bias=True,
            limit=self.swiglu_limit,
            router="mlp.router",
            names=MlpNames.under("mlp.experts"),
            activation="swiglu_oai",
        )
        return LayerSpec(replace(attention, sinks=True), experts)

    def describe(self) -> ModelSpec:
        if self.swiglu_alpha != 1.702:
            raise ValueError("swiglu_alpha is not supported, except as 1.702")
        if self.layer_types and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError("layer_types has fewer entries than num_hidden_layers")
        return with_stops(replace(super().describe(), naming=NAMING), STOP_IDS)
