"""Tiny random checkpoints of every family, written and evaluated by transformers."""

from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

VOCAB = 203  # Odd, so that it splits unevenly.
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "eos_token_id": None,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "moe_intermediate_size": 24,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
    "rope_parameters": YARN | {"mscale": 0.9, "mscale_all_dim": 0.7},
}
# With few index heads, many scores would tie at 0.
INDEXED = DEEPSEEK | {"q_lora_rank": 48, "index_n_heads": 24, "index_head_dim": 16, "index_topk": 8}
DEEPSEEK_V4 = {
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 32,
    "o_groups": 4,
    "o_lora_rank": 16,
    "index_n_heads": 24,
    "index_head_dim": 16,
    "index_topk": 4,
    "sliding_window": 6,
    "compress_ratios": [0, 4, 128],
    # Smaller groups than the release's, so that short prompts have many, and pages may be small.
    "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "num_hash_layers": 1,
    "swiglu_limit": 0.7,
    "hc_eps": 0.01,
    "hc_sinkhorn_iters": 3,
    "rope_parameters": YARN,
}
QWEN3_MOE = {
    "moe_intermediate_size": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
}
GLM = {
    "head_dim": 24,
    "attention_bias": True,
    "use_qk_norm": True,
    "moe_intermediate_size": 24,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 2.5,
    "rope_parameters": YARN | {"partial_rotary_factor": 0.5},
}
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
QWEN3_5_MOE = QWEN3_5 | {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 40,
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 8,
    "final_logit_softcapping": 5.0,
    "hidden_size_per_layer_input": 0,
    "pad_token_id": None,
}
GEMMA4_MOE = GEMMA4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
GEMMA4_EDGE = GEMMA4 | {
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCAB,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
INKLING = {
    "vocab_size": VOCAB + 5,
    "unpadded_vocab_size": VOCAB,
    "num_hidden_layers": 3,
    "head_dim": 16,
    "swa_num_attention_heads": 8,
    "swa_num_key_value_heads": 4,
    "swa_head_dim": 8,
    "sliding_window_size": 8,
    "d_rel": 4,
    "rel_extent": 12,
    "local_layer_ids": [0, 2],
    "dense_mlp_idx": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_shared_experts": 2,
    "log_scaling_n_floor": 6,
    "logits_mup_width_multiplier": 2.0,
    "initializer_range": 0.2,
}
FAMILIES = {
    "inkling": ("Inkling", INKLING),
    "llama": ("Llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "long": ("Llama", {"max_position_embeddings": 4096, "rope_theta": 1e8}),
    "mistral": ("Mistral", {"sliding_window": 12}),
    "qwen2": (
        "Qwen2",
        {
            "use_sliding_window": True,
            "sliding_window": 9,
            "max_window_layers": 1,
            "tie_word_embeddings": True,
        },
    ),
    "qwen3": ("Qwen3", {"head_dim": 24, "rope_parameters": YARN}),
    "qwen3_moe": ("Qwen3Moe", QWEN3_MOE | {"num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "mixtral": ("Mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "granite_moe": (
        "GraniteMoe",
        {
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "attention_multiplier": 0.2,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.6,
            "logits_scaling": 0.7,
        },
    ),
    "deepseek_v2": (
        "DeepseekV2",
        DEEPSEEK
        | {"q_lora_rank": None, "n_shared_experts": 2, "topk_method": "group_limited_greedy"},
    ),
    "deepseek_v3": ("DeepseekV3", DEEPSEEK | {"q_lora_rank": 48, "n_shared_experts": 1}),
    "deepseek_v32": ("DeepseekV32", INDEXED),
    "deepseek_v4": ("DeepseekV4", DEEPSEEK_V4),
    "glm5": (
        "GlmMoeDsa",
        INDEXED | {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]},
    ),
    "qwen3_5": ("Qwen3_5", QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("Qwen3_5Moe", QWEN3_5_MOE),
    "qwen3_next": ("Qwen3Next", QWEN3_5_MOE | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "gemma4_moe": ("Gemma4", GEMMA4_MOE),
    "gemma4_edge": ("Gemma4", GEMMA4_EDGE),
    "glm4_moe": ("Glm4Moe", GLM),
    "glm4_moe_lite": (
        "Glm4MoeLite",
        {key: value for key, value in DEEPSEEK.items() if key != "first_k_dense_replace"}
        | {"q_lora_rank": 48, "num_hidden_layers": 3}
        | {"mlp_layer_types": ["sparse", "dense", "sparse"]},
    ),
    "gpt_oss": (
        "GptOss",
        {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8}
        | {"swiglu_limit": 1.5, "rope_parameters": YARN | {"truncate": False}},
    ),
    "minimax_m2": (
        "MiniMaxM2",
        {"head_dim": 24, "rotary_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2}
        | {"partial_rotary_factor": 1 / 3},  # transformers 5.17 ignores `rotary_dim`.
    ),
    # Two layers with real head sizes, which take the same kernels as real models on a GPU.
    "wide_dense": (
        "Qwen3",
        {"head_dim": 128, "hidden_size": 256, "intermediate_size": 3072, "initializer_range": 0.06},
    ),
    "wide_moe": (
        "Qwen3Moe",
        QWEN3_MOE
        | {
            "head_dim": 128,
            "hidden_size": 256,
            "moe_intermediate_size": 128,
            "initializer_range": 0.06,
        },
    ),
    "wide_mla": (
        "DeepseekV3",
        DEEPSEEK
        | {
            "hidden_size": 256,
            "q_lora_rank": 64,
            "n_shared_experts": 1,
            "moe_intermediate_size": 128,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "initializer_range": 0.05,
        },
    ),
}


@dataclass
class TinyModel:
    path: Path
    model: transformers.PreTrainedModel


def vary_constants(model):
    """Norms start at one and biases at zero, which would hide a mistake in either."""
    for key, tensor in model.state_dict().items():
        if tensor.ndim == 1 or "sconv" in key or key.endswith(("proj_bias", "position_bias")):
            tensor.add_(torch.randn_like(tensor) * 0.2)
        if key.endswith("tid2eid"):
            order = torch.rand(len(tensor), model.config.n_routed_experts).argsort()
            tensor.copy_(order[:, : tensor.shape[1]])
        if key.endswith("A_log"):  # Its default forgets the state within a token or two.
            tensor.uniform_(-6, -1)


def with_configured_limit(model):
    """transformers 5.17 clamps gpt-oss's experts at 7, whatever `swiglu_limit` says."""
    if model.config.model_type == "gpt_oss":
        for layer in model.model.layers:
            layer.mlp.experts.limit = model.config.swiglu_limit
    return model


def save_tiny_model(name, folder, **changes):
    family, settings = FAMILIES[name]
    # With seed 0, two of qwen3_5's tokens tie within rounding, which CPUs break differently.
    torch.manual_seed(1 if name == "qwen3_5" else 0)
    model_class = getattr(transformers, f"{family}ForCausalLM")
    model = model_class(model_class.config_class(**(COMMON | settings | changes))).eval()
    vary_constants(model)
    # One family is saved in several files, with an index.
    model.save_pretrained(folder, max_shard_size="100KB" if name == "qwen3" else "1GB")
    return TinyModel(folder, with_configured_limit(model))
