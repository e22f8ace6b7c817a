"""Inkling's text model: attention biased by distance, short convolutions, and experts."""

from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from model_executor.models.base import Count, as_token_ids
from model_executor.models.rope import Positive, RopeSpec
from model_executor.specs.experts import ExpertsSpec, Routing
from model_executor.specs.inkling import InklingAttentionSpec, OutputConvolutionSpec, RelativeBias
from model_executor.specs.mlp import MlpNames, MlpSpec
from model_executor.specs.model import FusedRows, LayerSpec, ModelSpec, Naming

# From the release's tensor names, and from each of transformers' layouts, to our parameters'.
RENAMES = (
    (r"^model\.llm\.unembed\.", "lm_head."),
    (r"^model\.(llm|language_model)\.", "model."),
    (r"^model\.embed\.", "model.embed_tokens."),
    (r"^model\.embed_tokens\.embed_norm\.", "model.embed_norm."),
    (r"\.attn_norm\.", ".input_layernorm."),
    (r"\.mlp_norm\.", ".post_attention_layernorm."),
    (r"\.attn\.w([qkvro])_(du|dv|ud)\.", r".self_attn.\1_proj."),
    (r"\.attn\.", ".self_attn."),
    (r"_sconv\.weight$", "_sconv.conv1d.weight"),
    (r"\.mlp\.gate\.bias$", ".mlp.gate.e_score_correction_bias"),
    (r"\.w2_md\.", ".down_proj."),
    (r"experts\.(shared_)?w2_weight$", "experts.down_proj"),
    (r"(experts\.(gate|up|down)_proj)$", r"\1.weight"),
)
FUSED = (
    FusedRows("w13_dn.weight", interleaved=True),
    FusedRows("shared_w13_weight", interleaved=True),
    FusedRows("w13_weight", interleaved=True),
    FusedRows("gate_up_proj", interleaved=False),
)
NAMES = MlpNames.under("mlp.experts")
NOT_TEXT = (
    "model.mtp.",
    "model.audio.",
    "model.audio_tower.",
    "model.visual.",
    "model.vision_tower.",
)


class InklingTextConfig(msgspec.Struct, kw_only=True):
    vocab_size: Count
    hidden_size: Count
    num_hidden_layers: Count
    intermediate_size: Count
    unpadded_vocab_size: Count | None = None
    num_attention_heads: Count = 64
    num_key_value_heads: Count = 8
    head_dim: Count = 128
    swa_num_attention_heads: Count = 64
    swa_num_key_value_heads: Count = 16
    swa_head_dim: Count = 128
    sliding_window_size: Count = 512
    d_rel: Count = 16
    rel_extent: Count = 1024
    log_scaling_n_floor: Count | None = None
    log_scaling_alpha: float = 0.1
    layer_types: list[Literal["hybrid", "hybrid_sliding"]] | None = None
    local_layer_ids: list[int] | None = None
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    dense_mlp_idx: int = 0
    dense_intermediate_size: Count | None = None  # If set, `intermediate_size` is the experts'.
    moe_intermediate_size: Count = 3072
    n_routed_experts: Count = 256
    num_experts_per_tok: Count = 6
    n_shared_experts: Count = 2
    shared_expert_sink: Literal[True] = True
    route_scale: float = 8.0
    logits_mup_width_multiplier: Positive = 24.0
    conv_kernel_size: Annotated[int, msgspec.Meta(ge=2)] = 4
    sconv_kernel_size: Annotated[int, msgspec.Meta(ge=2)] | None = None
    max_position_embeddings: Count = 131072
    model_max_length: Count | None = None
    # transformers' other names for three of the keys above.
    embedding_multiplier: Positive | None = None
    sliding_window: Count | None = None
    num_local_experts: Count | None = None
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: Positive = 1e-6
    eos_token_id: int | list[int] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None

    def describe(self) -> ModelSpec:
        for kinds in (self.layer_types, self.mlp_layer_types):
            if kinds is not None and len(kinds) != self.num_hidden_layers:
                raise ValueError("a list of layer types does not have num_hidden_layers entries")
        layers = (
            LayerSpec(
                self._attention(index),
                self._mlp(index),
                after_mixer=OutputConvolutionSpec("attn_sconv", self._taps),
                after_mlp=OutputConvolutionSpec("mlp_sconv", self._taps),
            )
            for index in range(self.num_hidden_layers)
        )
        vocab_size = min(self.unpadded_vocab_size or self.vocab_size, self.vocab_size)
        return ModelSpec(
            vocab_size=vocab_size,
            vocab_padding=self.vocab_size - vocab_size,
            hidden_size=self.hidden_size,
            norm_eps=self.rms_norm_eps,
            max_context=self.model_max_length or self.max_position_embeddings,
            rope=RopeSpec(()),
            layers=tuple(layers),
            tied_head=False,
            dtype=self.dtype or self.torch_dtype,
            eos_token_ids=as_token_ids(self.eos_token_id),
            embedding_norm=True,
            logits_scale=1 / (self.embedding_multiplier or self.logits_mup_width_multiplier),
            naming=Naming(RENAMES, FUSED, NOT_TEXT, unstacks_experts=False),
        )

    @property
    def _taps(self) -> int:
        return self.sconv_kernel_size or self.conv_kernel_size

    def _attention(self, index: int) -> InklingAttentionSpec:
        if self.layer_types is not None:
            slides = self.layer_types[index] == "hybrid_sliding"
        elif self.local_layer_ids is not None:
            slides = index in self.local_layer_ids
        else:
            slides = (index + 1) % 6 > 0
        if slides:
            heads = (self.swa_num_attention_heads, self.swa_num_key_value_heads, self.swa_head_dim)
            window = self.sliding_window or self.sliding_window_size
            bias = RelativeBias(self.d_rel, window)
        else:
            heads = (self.num_attention_heads, self.num_key_value_heads, self.head_dim)
            scaling = (self.log_scaling_n_floor, self.log_scaling_alpha)
            window, bias = None, RelativeBias(self.d_rel, self.rel_extent, *scaling)
        scale = 1 / heads[2]  # Inkling divides scores by the head size, and not by its root.
        return InklingAttentionSpec(
            *heads, scale, window, qk_norm=True, relative=bias, taps=self._taps
        )

    def _mlp(self, index: int) -> MlpSpec | ExpertsSpec:
        dense_width = self.dense_intermediate_size
        kinds = self.mlp_layer_types
        is_dense = index < self.dense_mlp_idx if kinds is None else kinds[index] == "dense"
        if is_dense:
            return MlpSpec(dense_width or self.intermediate_size, learned_scale=True)
        shared = self.n_shared_experts
        return ExpertsSpec(
            count=self.num_local_experts or self.n_routed_experts,
            width=self.intermediate_size if dense_width else self.moe_intermediate_size,
            routing=Routing(
                self.num_experts_per_tok + shared, True, self.route_scale, biased_sigmoid=True
            ),
            weighted_shared=shared,
            learned_scale=True,
            names=NAMES,
        )


class InklingConfig(msgspec.Struct):
    """The multimodal model, of which only the text side is served."""

    text_config: InklingTextConfig
    # The release has these here, and not in `text_config`.
    eos_token_id: int | list[int] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None

    def describe(self) -> ModelSpec:
        spec = self.text_config.describe()
        return replace(
            spec,
            eos_token_ids=tuple(sorted({*spec.eos_token_ids, *as_token_ids(self.eos_token_id)})),
            dtype=spec.dtype or self.dtype or self.torch_dtype,
        )
