"""DeepSeek-V2, V3 and V3.2: latent attention, shared experts and grouped routing."""

from typing import Literal

from msgspec.structs import asdict, replace

from model_executor.models.base import Count, DecoderConfig, with_stops
from model_executor.models.mtp import with_mtp_layers
from model_executor.specs.attention import LatentAttentionSpec
from model_executor.specs.experts import ExpertsSpec, Routing
from model_executor.specs.mlp import MlpSpec
from model_executor.specs.model import LayerSpec, ModelSpec
from model_executor.specs.sparse_attention import Indexer, SparseAttentionSpec

KIMI_STOP_IDS = (163585, 163586)  # Kimi's config.json lacks the second, which ends a turn.


class SharedExpertsConfig(DecoderConfig, kw_only=True):
    """DeepSeek's MLPs, which other families use too: a few dense layers, and then experts."""

    moe_intermediate_size: Count
    n_routed_experts: Count
    n_shared_experts: int | None
    num_experts_per_tok: Count
    first_k_dense_replace: int
    routed_scaling_factor: float
    n_group: Count | None = None
    topk_group: Count | None = None
    norm_topk_prob: bool | None = True
    moe_layer_freq: Literal[1] = 1

    def routing(self) -> Routing:
        """V3's."""
        return Routing(
            self.num_experts_per_tok,
            bool(self.norm_topk_prob),
            self.routed_scaling_factor,
            biased_sigmoid=True,
            groups=self.n_group or 1,
            top_groups=self.topk_group or 1,
        )

    def is_dense(self, index: int) -> bool:
        return index < self.first_k_dense_replace

    def mlp(self, index: int) -> MlpSpec | ExpertsSpec:
        if self.is_dense(index):
            return MlpSpec(self.intermediate_size)
        width = self.moe_intermediate_size
        shared_width = width * (self.n_shared_experts or 0)
        return ExpertsSpec(self.n_routed_experts, width, self.routing(), shared_width)


class DeepseekConfig(SharedExpertsConfig, kw_only=True):
    kv_lora_rank: Count
    q_lora_rank: Count | None
    qk_nope_head_dim: Count
    qk_rope_head_dim: Count
    v_head_dim: Count
    rope_interleave: bool = True
    mlp_bias: bool = False

    @property
    def rotary_dim(self) -> int:
        return self.qk_rope_head_dim

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(self.latent_attention(index), self.mlp(index))

    def latent_attention(self, index: int) -> LatentAttentionSpec:
        if self.attention_bias or self.mlp_bias:
            raise ValueError("attention_bias and mlp_bias are not supported with latent attention")
        scale = (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5
        if self.rope.kind != "default" and self.rope.mscale_all_dim:
            scale *= self.rope.yarn_gain(self.rope.mscale_all_dim) ** 2
        return LatentAttentionSpec(
            query_heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            latent_dim=self.kv_lora_rank,
            nope_dim=self.qk_nope_head_dim,
            rope_dim=self.qk_rope_head_dim,
            value_dim=self.v_head_dim,
            scale=scale,
            interleaved_rope=self.rope_interleave,
        )


class DeepseekV2Config(DeepseekConfig, kw_only=True):
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"
    scoring_func: Literal["softmax"] = "softmax"
    norm_topk_prob: bool | None = False

    def routing(self) -> Routing:
        if self.norm_topk_prob:
            # No released V2 sets it, and implementations disagree about what it would mean.
            raise ValueError("norm_topk_prob is not supported for DeepSeek-V2")
        routing = Routing(self.num_experts_per_tok, False, self.routed_scaling_factor)
        if self.topk_method == "greedy":
            return routing
        return replace(routing, groups=self.n_group or 1, top_groups=self.topk_group or 1)


class DeepseekV3Config(DeepseekConfig, kw_only=True):
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    num_nextn_predict_layers: int | None = None
    num_mtp_layers: int = 1
    model_type: str | None = None

    def describe(self) -> ModelSpec:
        layer, released = self.layer(self.num_hidden_layers), self.num_nextn_predict_layers
        model = with_mtp_layers(super().describe(), layer, released, self.num_mtp_layers)
        return with_stops(model, KIMI_STOP_IDS) if self.model_type == "kimi_k2" else model


class ListedMlpsConfig(DeepseekV3Config, kw_only=True):
    """V3, for the later families that may list which layers are dense."""

    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    def is_dense(self, index: int) -> bool:
        if (kinds := self.mlp_layer_types) is None:
            return super().is_dense(index)
        if len(kinds) != self.num_hidden_layers:
            raise ValueError("mlp_layer_types does not have num_hidden_layers entries")
        return index < len(kinds) and kinds[index] == "dense"  # The MTP layer has experts.


class IndexedConfig(ListedMlpsConfig, kw_only=True):
    """V3 with sparse attention."""

    q_lora_rank: Count
    index_n_heads: Count = 64
    index_head_dim: Count = 128
    index_topk: Count = 2048
    first_k_dense_replace: int = 3
    indexer_rope_interleave: bool = False

    def latent_attention(self, index: int) -> LatentAttentionSpec:
        indexer = Indexer(
            self.index_n_heads, self.index_head_dim, self.index_topk, self.indexer_rope_interleave
        )
        return SparseAttentionSpec(**asdict(super().latent_attention(index)), indexer=indexer)


class DeepseekV32Config(IndexedConfig, kw_only=True):
    def describe(self) -> ModelSpec:
        return replace(super().describe(), chat_template=("dsml", "deepseek_v32"))
