"""Qwen3-Next and Qwen3.5: gated delta nets, with gated attention in every few layers."""

from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec.structs import asdict, replace

from model_executor.models import mtp
from model_executor.models.base import Count, DecoderConfig, Index, with_stops
from model_executor.models.multimodal import UNWRAP, MultimodalConfig
from model_executor.specs.delta_net import DeltaNetSpec
from model_executor.specs.experts import Routing
from model_executor.specs.mlp import MlpSpec
from model_executor.specs.model import LayerSpec, ModelSpec, Naming
from model_executor.specs.qwen_next import GatedAttentionSpec, GatedSharedExpertsSpec

STOP_IDS = (248044, 248046)  # Qwen3.5's config.json lacks the second, which ends a turn.
EMPTY_THINKING_TOKENS = 4  # Those of "<think>\n\n</think>\n\n", which may end a prompt.
NAMING = Naming((UNWRAP,), unused_prefixes=("model.visual.", "mtp."))
MTP_NAMING = Naming(
    renames=(
        (r"^mtp\.pre_fc_norm_embedding\.weight", mtp.EMBEDDING_NORM),
        (r"^mtp\.pre_fc_norm_hidden\.weight", mtp.HIDDEN_NORM),
        (r"^mtp\.fc\.weight", mtp.PROJECTION),
        (r"^mtp\.norm\.", "model.norm."),
    ),
    only_prefix="mtp.",
)


class Qwen35TextConfig(DecoderConfig, kw_only=True):
    head_dim: Count | None = 256
    partial_rotary_factor: float | None = 0.25
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Count = 4
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_conv_kernel_dim: Annotated[int, msgspec.Meta(ge=2)] = 4
    mtp_num_hidden_layers: Index = 1
    # Other values of these select other maths.
    attention_bias: Literal[False] = False
    attn_output_gate: Literal[True] = True
    mtp_use_dedicated_embeddings: Literal[False] = False
    output_gate_type: Literal["silu", "swish"] | None = None
    use_sliding_window: Literal[False] = False

    partial_rotary: ClassVar[bool] = True
    ordered_by_head: ClassVar[bool] = False

    def mlp(self, index: int) -> MlpSpec | GatedSharedExpertsSpec:
        return MlpSpec(self.intermediate_size)

    def layer(self, index: int) -> LayerSpec:
        if self.layer_types is None:
            is_full = (index + 1) % self.full_attention_interval == 0
        elif len(self.layer_types) == self.num_hidden_layers:
            is_full = self.layer_types[index] == "full_attention"
        else:
            raise ValueError("layer_types does not have num_hidden_layers entries")
        mixer = self._gated_attention() if is_full else self._delta_net()
        return LayerSpec(mixer, self.mlp(index), centered_norms=True)

    def describe(self) -> ModelSpec:
        model = replace(super().describe(), naming=NAMING, template_tail=EMPTY_THINKING_TOKENS)
        model = with_stops(model, STOP_IDS)
        if not any(isinstance(layer.mixer, GatedAttentionSpec) for layer in model.layers):
            raise ValueError("a model with no full_attention layer is not supported")
        if not self.mtp_num_hidden_layers:
            return model
        layer = replace(model.layers[-1], mixer=self._gated_attention())
        draft = mtp.mtp_draft(model, layer, MTP_NAMING)
        return replace(model, mtp=replace(draft, layers_name="mtp.layers"))

    def _gated_attention(self) -> GatedAttentionSpec:
        return GatedAttentionSpec(**asdict(self.attention(qk_norm=True)))

    def _delta_net(self) -> DeltaNetSpec:
        return DeltaNetSpec(
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
            ordered_by_head=self.ordered_by_head,
        )


class Qwen35MoeTextConfig(Qwen35TextConfig, kw_only=True):
    num_experts: Count
    num_experts_per_tok: Count
    moe_intermediate_size: Count
    shared_expert_intermediate_size: Count
    intermediate_size: Count = 5632  # Only Qwen3-Next can have dense layers among its experts.

    def routing(self) -> Routing:
        return Routing(self.num_experts_per_tok, normalize=True)

    def mlp(self, index: int) -> MlpSpec | GatedSharedExpertsSpec:
        widths = self.moe_intermediate_size, self.shared_expert_intermediate_size
        return GatedSharedExpertsSpec(self.num_experts, widths[0], self.routing(), widths[1])


class Qwen3NextConfig(Qwen35MoeTextConfig, kw_only=True):
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    ordered_by_head: ClassVar[bool] = True

    def routing(self) -> Routing:
        return Routing(self.num_experts_per_tok, self.norm_topk_prob)

    def mlp(self, index: int) -> MlpSpec | GatedSharedExpertsSpec:
        if index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step:
            return MlpSpec(self.intermediate_size)
        return super().mlp(index)


class Qwen35Config(MultimodalConfig, kw_only=True):
    text_config: Qwen35TextConfig

    def describe(self) -> ModelSpec:
        return self.wrap(self.text_config.describe())


class Qwen35MoeConfig(Qwen35Config, kw_only=True):
    text_config: Qwen35MoeTextConfig
