"""DeepSeek-V4. Both the release's keys and tensor names are read, and those of transformers."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from model_executor.models.base import Count, Index, as_token_ids
from model_executor.models.rope import Positive, RopeParameters, RopeSpec, rope_spec
from model_executor.specs.deepseek_v4 import (
    CompressedAttentionSpec,
    SoftplusExpertsSpec,
    expert_names,
)
from model_executor.specs.experts import Routing
from model_executor.specs.model import LayerSpec, ModelSpec, Naming
from model_executor.specs.sparse_attention import Indexer
from model_executor.specs.streams import Streams

LayerType = Literal[
    "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
]
INDEXED: LayerType = "compressed_sparse_attention"
RELEASED_TYPES: dict[int, LayerType] = {
    0: "sliding_attention",
    4: INDEXED,
    128: "heavily_compressed_attention",
}
NAMING = Naming(
    renames=(
        (r"^model\.", ""),
        (r"^(layers\.|norm\.)", r"model.\1"),
        (r"^embed(_tokens)?\.", "model.embed_tokens."),
        (r"^head\.", "lm_head."),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"\.attn_norm\.", ".input_layernorm."),
        (r"\.ffn_norm\.", ".post_attention_layernorm."),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
        (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
        (r"\.scale$", ".weight_scale_inv"),
    ),
    unused_prefixes=("mtp.",),
)


class _Ropes(RopeParameters, frozen=True):
    """transformers saves a rope for the layers that compress, and one for the others."""

    main: RopeParameters | None = None
    compress: RopeParameters | None = None


class DeepseekV4Config(msgspec.Struct, kw_only=True):
    vocab_size: Count
    hidden_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Count
    head_dim: Count = 512
    qk_rope_head_dim: Count | None = None
    partial_rotary_factor: Positive | None = None
    q_lora_rank: Count = 1024
    o_groups: Count = 8
    o_lora_rank: Count = 1024
    sliding_window: Count = 128
    compress_ratios: list[Literal[0, 4, 128]] | None = None  # Entries for a draft may follow.
    layer_types: list[LayerType] | None = None
    compress_rates: dict[LayerType, Count] | None = None
    index_n_heads: Count = 64
    index_head_dim: Count = 128
    index_topk: Count = 512
    moe_intermediate_size: Count = 2048
    n_routed_experts: Count = 256
    num_experts_per_tok: Count = 6
    routed_scaling_factor: float = 1.5
    swiglu_limit: Positive = 10.0
    num_hash_layers: Index = 3
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    hc_sinkhorn_iters: Count = 20
    hc_eps: Positive = 1e-6
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 10_000.0
    compress_rope_theta: Positive = 160_000.0
    rope_scaling: _Ropes | None = None
    rope_parameters: _Ropes | None = None
    tie_word_embeddings: bool = False
    eos_token_id: int | list[int] | None = 1
    dtype: str | None = None
    torch_dtype: str | None = None
    # The releases that bundle a DSpark draft also have three levels of reasoning effort.
    dspark_block_size: int | None = None
    # No other values of these are built.
    hc_mult: Literal[4] = 4
    compress_rate_csa: Literal[4] = 4
    compress_rate_hca: Literal[128] = 128
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    num_key_value_heads: Literal[1] = 1
    n_shared_experts: Literal[1] = 1
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    norm_topk_prob: Literal[True] = True
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    def describe(self) -> ModelSpec:
        if self.num_attention_heads % self.o_groups:
            raise ValueError("num_attention_heads must be a multiple of o_groups")
        streams = Streams(self.hc_mult, self.hc_eps, self.hc_sinkhorn_iters)
        plain, compressing = self._ropes()
        efforts = ("deepseek_v4_efforts",) if self.dspark_block_size else ()
        return ModelSpec(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            norm_eps=self.rms_norm_eps,
            max_context=self.max_position_embeddings,
            rope=plain,
            more_ropes=(compressing,),
            layers=tuple(
                LayerSpec(self._attention(index), self._experts(index), streams=streams)
                for index in range(self.num_hidden_layers)
            ),
            tied_head=self.tie_word_embeddings,
            dtype=self.dtype or self.torch_dtype,
            eos_token_ids=as_token_ids(self.eos_token_id),
            naming=NAMING,
            chat_template=("dsml", *efforts, "deepseek_v4"),
            template_tail=1,  # The next turn has </think> where this one opened with <think>.
        )

    @property
    def _rope_dim(self) -> int:
        if self.partial_rotary_factor is None:
            return self.qk_rope_head_dim or self.head_dim // 8
        return int(self.head_dim * self.partial_rotary_factor)

    def _ropes(self) -> list[RopeSpec]:
        """Scaling applies only to the layers that compress, and has no gain unless one is given."""
        stored, dim = self.rope_scaling or self.rope_parameters or _Ropes(), self._rope_dim
        if (
            dim > min(self.head_dim, self.index_head_dim)
            or self.head_dim % 2
            or self.index_head_dim % 2
        ):
            raise ValueError("head_dim and index_head_dim must be even, and hold qk_rope_head_dim")
        gain = stored.attention_factor or 1.0
        scaled = replace(stored, rope_theta=self.compress_rope_theta, attention_factor=gain)
        return [
            rope_spec(
                rope,
                rope.rope_theta or self.rope_theta,
                dim,
                rope.original_max_position_embeddings or self.max_position_embeddings,
            )
            for rope in (stored.main or RopeParameters(), stored.compress or scaled)
        ]

    def _attention(self, index: int) -> CompressedAttentionSpec:
        kinds = self.layer_types or [RELEASED_TYPES[ratio] for ratio in self.compress_ratios or ()]
        if len(kinds) < self.num_hidden_layers:
            raise ValueError("compress_ratios or layer_types must have an entry for each layer")
        ratios = {kind: ratio for ratio, kind in RELEASED_TYPES.items()} | (
            self.compress_rates or {}
        )
        indexer = Indexer(self.index_n_heads, self.index_head_dim, self.index_topk, True)
        attention = CompressedAttentionSpec(
            heads=self.num_attention_heads,
            dim=self.head_dim,
            query_rank=self.q_lora_rank,
            groups=self.o_groups,
            group_rank=self.o_lora_rank,
            window=self.sliding_window,
            ratio=ratios[kinds[index]],
            indexer=indexer if kinds[index] == INDEXED else None,
        )
        if any(dim % attention.ratio for dim in attention.compressors.values()):
            raise ValueError(
                f"a compression ratio of {attention.ratio} must divide its heads' sizes"
            )
        return attention

    def _experts(self, index: int) -> SoftplusExpertsSpec:
        is_hashed = index < self.num_hash_layers
        if (kinds := self.mlp_layer_types) is not None:
            if len(kinds) < self.num_hidden_layers:
                raise ValueError("mlp_layer_types must have an entry for each layer")
            is_hashed = kinds[index] == "hash_moe"
        top_k, scale = self.num_experts_per_tok, self.routed_scaling_factor
        return SoftplusExpertsSpec(
            count=self.n_routed_experts,
            width=self.moe_intermediate_size,
            routing=Routing(top_k, True, scale, biased_sigmoid=not is_hashed, prescored=True),
            shared_width=self.moe_intermediate_size,
            limit=self.swiglu_limit,
            router="ffn.gate",
            names=expert_names("ffn.experts.{}"),
            hashed_ids=self.vocab_size if is_hashed else 0,
        )
