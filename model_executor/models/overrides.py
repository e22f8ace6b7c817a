"""`--json-model-override-args`: an override changes what it names, and keeps the rest."""

from collections.abc import Mapping, Sequence
from typing import Any

ROPE_KEYS = ("rope_scaling", "rope_parameters")  # The old name and the new one for one object.
# These describe the rotation itself, and so outlive a change of the type of scaling.
ROPE_BASE_KEYS = ("rope_theta", "partial_rotary_factor", "llama_4_scaling_beta")
# A stored key on the right would hide an override of the key on the left. Most are two names for
# one setting. The rest are lists by layer, which transformers derives from the key on the left.
_EVERY_FAMILY = {"torch_dtype": ("dtype",)}
_MTP = {"num_mtp_layers": ("num_nextn_predict_layers",)}
_LISTED_MLPS = _MTP | {"first_k_dense_replace": ("mlp_layer_types",)}
_SHARED_CHOICES = {
    "index_topk_pattern": ("indexer_types",),
    "index_topk_freq": ("indexer_types", "index_topk_pattern"),
    "index_skip_topk_offset": ("indexer_types", "index_topk_pattern"),
}
_QWEN = {"use_sliding_window": ("layer_types",), "max_window_layers": ("layer_types",)}
_QWEN_NEXT = {"full_attention_interval": ("layer_types",)}
_INKLING = {
    "n_routed_experts": ("num_local_experts",),
    "max_position_embeddings": ("model_max_length",),
    "sliding_window_size": ("sliding_window",),
    "conv_kernel_size": ("sconv_kernel_size",),
    "logits_mup_width_multiplier": ("embedding_multiplier",),
    "local_layer_ids": ("layer_types",),
    "dense_mlp_idx": ("mlp_layer_types",),
}
# By architecture, because a family that does not read the key on the left needs the stored one.
HIDDEN_BY: Mapping[str, Mapping[str, Sequence[str]]] = {
    "DeepseekV3ForCausalLM": _MTP,
    "DeepseekV32ForCausalLM": _LISTED_MLPS,
    "DeepseekV4ForCausalLM": {
        "compress_ratios": ("layer_types",),
        "num_hash_layers": ("mlp_layer_types",),
        "qk_rope_head_dim": ("partial_rotary_factor",),
    },
    "Glm4MoeForCausalLM": _MTP,
    "Glm4MoeLiteForCausalLM": _LISTED_MLPS,
    "GlmMoeDsaForCausalLM": _LISTED_MLPS | _SHARED_CHOICES,
    "InklingForCausalLM": _INKLING,
    "InklingForConditionalGeneration": _INKLING,
    "Qwen2ForCausalLM": _QWEN,
    "Qwen3ForCausalLM": _QWEN,
    "Qwen3MoeForCausalLM": {"num_experts": ("num_local_experts",)},
    "Qwen3NextForCausalLM": _QWEN_NEXT,
    "Qwen3_5ForCausalLM": _QWEN_NEXT,
    "Qwen3_5ForConditionalGeneration": _QWEN_NEXT,
    "Qwen3_5MoeForCausalLM": _QWEN_NEXT,
    "Qwen3_5MoeForConditionalGeneration": _QWEN_NEXT,
}


def apply_overrides(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    architectures = overrides.get("architectures", stored.get("architectures"))
    hidden_by: dict[str, Sequence[str]] = dict(_EVERY_FAMILY)
    for name, keys in HIDDEN_BY.items():
        if isinstance(architectures, list) and name in architectures:
            hidden_by |= keys
    return _merge(stored, overrides, hidden_by)


def unknown_keys(
    overrides: Mapping[str, Any], stored: Mapping[str, Any], family: object
) -> list[str]:
    """The overrides that neither the stored config has nor `family`, which was read from it."""
    unknown = [key for key in overrides if not (key in stored or hasattr(family, key))]
    if "text_config" in overrides and (text := getattr(family, "text_config", None)):
        inner = unknown_keys(overrides["text_config"], stored.get("text_config") or {}, text)
        unknown += [f"text_config.{key}" for key in inner]
    return unknown


def _merge(
    stored: Mapping[str, Any], overrides: Mapping[str, Any], hidden_by: Mapping[str, Sequence[str]]
) -> dict[str, Any]:
    hidden = {other for key in overrides for other in hidden_by.get(key, ())}
    config = {key: value for key, value in stored.items() if key not in hidden} | dict(overrides)
    inner = stored.get("text_config"), overrides.get("text_config")
    if all(isinstance(one, dict) for one in inner):
        config["text_config"] = _merge(stored["text_config"], overrides["text_config"], hidden_by)
    names_rope = any(key in overrides for key in (*ROPE_KEYS, *ROPE_BASE_KEYS))
    # An object of the wrong type is left as it is, for validation to name.
    if names_rope and all(isinstance(config.get(key), dict | None) for key in ROPE_KEYS):
        config |= {"rope_scaling": None, "rope_parameters": _merge_rope(stored, overrides)}
    return config


def _merge_rope(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    rope, changes = _rope_object(stored), _rope_object(overrides)
    removes_scaling = not changes and any(key in overrides for key in ROPE_KEYS)
    kind = rope.get("rope_type", "default")
    if removes_scaling or changes.get("rope_type", kind) != kind:
        rope = _base_of(rope)
    for layer_type, own in changes.items():  # Gemma has settings for each type of layer.
        if isinstance(own, dict):
            parts = ({"rope_parameters": one} for one in (rope.get(layer_type), own))
            changes[layer_type] = _merge_rope(*parts)
    return rope | _base_of(overrides) | changes


def _rope_object(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config's rope settings under today's names. As in transformers, the old key wins."""
    older, newer = (one if isinstance(one := config.get(key), dict) else {} for key in ROPE_KEYS)
    rope = _base_of(newer) | older if older else dict(newer)
    if kind := rope.pop("type", None):
        rope["rope_type"] = rope.get("rope_type") or kind
    return rope


def _base_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: settings[key] for key in ROPE_BASE_KEYS if settings.get(key) is not None}
