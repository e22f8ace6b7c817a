"""Gemma 4's text model: dense, with experts, or with per-layer inputs and shared caches."""

from typing import Literal

import msgspec

from model_executor.models.base import Count, Index, as_token_ids
from model_executor.models.multimodal import UNWRAP, MultimodalConfig
from model_executor.models.rope import Positive, RopeParameters, RopeSpec, rope_spec
from model_executor.specs import gemma
from model_executor.specs.experts import Routing
from model_executor.specs.mlp import MlpNames, MlpSpec
from model_executor.specs.model import LayerSpec, ModelSpec, Naming

LayerType = Literal["sliding_attention", "full_attention"]
RENAMES = (
    UNWRAP,
    (r"\.post_attention_layernorm\.weight$", f".{gemma.ATTENTION_NORM}"),
    (r"\.pre_feedforward_layernorm\.", ".post_attention_layernorm."),
)
NOT_TEXT = (
    "model.vision_tower.",
    "model.embed_vision.",
    "model.audio_tower.",
    "model.embed_audio.",
)
DEFAULT_ROPES: dict[LayerType, RopeParameters] = {
    "sliding_attention": RopeParameters("default", rope_theta=1e4),
    "full_attention": RopeParameters("proportional", rope_theta=1e6, partial_rotary_factor=0.25),
}


class _Heads(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An entry of `per_layer_config`, which is how transformers saves the full layers' sizes."""

    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4TextConfig(msgspec.Struct, kw_only=True):
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count = 4
    head_dim: Count = 256
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[str, _Heads] | None = None
    attention_k_eq_v: bool = False
    layer_types: list[LayerType] | None = None
    sliding_window: Count = 512
    rope_parameters: dict[LayerType, RopeParameters] | None = None
    num_kv_shared_layers: Index = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Index | None = 256
    vocab_size_per_layer_input: Count = 262_144
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None
    final_logit_softcapping: Positive | None = None
    max_position_embeddings: Count = 131_072
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = True
    eos_token_id: int | list[int] | None = 1
    dtype: str | None = None
    # Other values of these select other maths. With "vision", text is causal.
    attention_bias: Literal[False] = False
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rope_scaling: None = None
    use_bidirectional_attention: Literal["vision"] | None = None

    def describe(self) -> ModelSpec:
        kinds = self._layer_types()
        attentions = [self._attention(kinds, index) for index in range(len(kinds))]
        layers = [
            LayerSpec(one, self._mlp(one), gemma.OutputNormSpec(), self._layer_end(index))
            for index, one in enumerate(attentions)
        ]
        sliding, full = (
            self._rope(
                kind,
                {one.head_dim for one, own in zip(attentions, kinds, strict=True) if own == kind},
            )
            for kind in DEFAULT_ROPES
        )
        # A release may hold key and value weights for layers that borrow a cache.
        borrowing = [
            index for index, one in enumerate(attentions) if one.borrowed_cache is not None
        ]
        unused = [f"model.layers.{index}.self_attn.{name}_" for index in borrowing for name in "kv"]
        return ModelSpec(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            norm_eps=self.rms_norm_eps,
            max_context=self.max_position_embeddings,
            rope=sliding,
            more_ropes=(full,),
            layers=tuple(layers),
            before_layers=self._layer_inputs(),
            tied_head=self.tie_word_embeddings,
            dtype=self.dtype,
            eos_token_ids=as_token_ids(self.eos_token_id),
            embedding_scale=self.hidden_size**0.5,
            logits_cap=self.final_logit_softcapping,
            naming=Naming(RENAMES, unused_prefixes=(*NOT_TEXT, *unused)),
        )

    def _layer_types(self) -> list[LayerType]:
        """As in transformers, the last layer has full attention whatever the list says."""
        count = self.num_hidden_layers
        kinds = self.layer_types or [
            "sliding_attention" if (index + 1) % 6 else "full_attention" for index in range(count)
        ]
        if len(kinds) != count:
            raise ValueError("layer_types does not have num_hidden_layers entries")
        return [*kinds[:-1], "full_attention"]

    def _attention(self, kinds: list[LayerType], index: int) -> gemma.GemmaAttentionSpec:
        is_full, heads = kinds[index] == "full_attention", _Heads()
        if self.per_layer_config is not None:
            heads = {int(key): one for key, one in self.per_layer_config.items()}.get(index, heads)
        elif is_full:
            count = self.num_global_key_value_heads if self.attention_k_eq_v else None
            heads = _Heads(self.global_head_dim, count)
        lender, owners = None, max(len(kinds) - self.num_kv_shared_layers, 0)
        if index >= owners:
            lender = next((i for i in reversed(range(owners)) if kinds[i] == kinds[index]), None)
            if lender is None:
                raise ValueError(
                    f"num_kv_shared_layers leaves no {kinds[index]} layer with a cache"
                )
        return gemma.GemmaAttentionSpec(
            query_heads=self.num_attention_heads,
            kv_heads=heads.num_key_value_heads or self.num_key_value_heads,
            head_dim=heads.head_dim or self.head_dim,
            scale=1.0,
            window=None if is_full else self.sliding_window,
            qk_norm=True,
            values_from_keys=is_full and self.attention_k_eq_v,
            borrowed_cache=lender,
        )

    def _rope(self, kind: LayerType, head_dims: set[int]) -> RopeSpec:
        if not head_dims:
            return RopeSpec(())
        if len(head_dims) > 1:
            raise ValueError(f"per_layer_config gives the {kind} layers different head sizes")
        (dim,), rope = head_dims, (self.rope_parameters or DEFAULT_ROPES).get(kind)
        if rope is None or rope.rope_theta is None:
            raise ValueError(f"rope_parameters has no rope_theta for {kind}")
        share = rope.partial_rotary_factor or 1
        if rope.kind == "proportional":  # Only the first pairs turn, at a whole head's frequencies.
            turning = (
                rope.rope_theta ** (-2 * pair / dim) for pair in range(int(share * dim // 2))
            )
            frequencies = [frequency / rope.factor for frequency in turning] + [0.0] * dim
            return RopeSpec(tuple(frequencies[: dim // 2]))
        if share != 1:
            raise ValueError("partial_rotary_factor is supported only with proportional rope")
        trained = rope.original_max_position_embeddings or self.max_position_embeddings
        return rope_spec(rope, rope.rope_theta, dim, trained)

    def _mlp(self, attention: gemma.GemmaAttentionSpec) -> MlpSpec | gemma.GemmaExpertsSpec:
        is_wide = self.use_double_wide_mlp and attention.borrowed_cache is not None
        width = self.intermediate_size * (2 if is_wide else 1)
        if not self.enable_moe_block:
            return MlpSpec(width, activation="gelu")
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise ValueError(
                "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
            )
        return gemma.GemmaExpertsSpec(
            self.num_experts,
            self.moe_intermediate_size,
            Routing(self.top_k_experts, normalize=True),
            router="router.proj",
            names=MlpNames.under("experts.{}"),
            activation="gelu",
            dense_width=width,
        )

    def _layer_end(self, index: int) -> gemma.LayerEndSpec:
        dim = self.hidden_size_per_layer_input
        return gemma.LayerEndSpec((index * dim, (index + 1) * dim) if dim else None)

    def _layer_inputs(self) -> gemma.LayerInputsSpec | None:
        if not (dim := self.hidden_size_per_layer_input):
            return None
        if self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input is less than vocab_size")
        return gemma.LayerInputsSpec(self.vocab_size_per_layer_input, self.num_hidden_layers, dim)


class Gemma4Config(MultimodalConfig, kw_only=True):
    text_config: Gemma4TextConfig

    def describe(self) -> ModelSpec:
        return self.wrap(self.text_config.describe())
