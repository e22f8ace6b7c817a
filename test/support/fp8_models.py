"""Tiny checkpoints in the FP8 format of DeepSeek-V3's README_WEIGHTS.md."""

import json
import re
from itertools import product

import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import TinyModel, save_tiny_model

CONFIG = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "quant_method": "fp8",
    "weight_block_size": [128, 128],
}
QUANTISED = r"((?<!weights)_proj(_qkvz?|_z)?|_mqa|\.w(\d|k|q_b))\.weight"
# Most widths end within a block, and an MLA head's rows straddle two.
RAGGED = {
    "qwen3_moe": {
        "hidden_size": 200,
        "head_dim": 128,
        "intermediate_size": 600,
        "moe_intermediate_size": 456,
        "num_experts": 4,
        "scales": torch.bfloat16,  # As in Qwen's releases.
        "initializer_range": 0.06,
    },
    "qwen3_next": {
        "hidden_size": 200,
        "head_dim": 128,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 64,
        "intermediate_size": 456,
        "moe_intermediate_size": 256,
        "shared_expert_intermediate_size": 200,
        "initializer_range": 0.06,
    },
    "minimax_m2": {
        "hidden_size": 200,
        "head_dim": 128,
        "rotary_dim": 64,
        "partial_rotary_factor": 0.5,
        "intermediate_size": 256,
        "initializer_range": 0.06,
        "listed": {"fmt": "float8_e4m3fn", "modules_to_not_convert": ["gate", "lm_head"]},
    },
    "deepseek_v3": {
        "hidden_size": 256,
        "q_lora_rank": 160,
        "kv_lora_rank": 144,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "intermediate_size": 512,
        "moe_intermediate_size": 200,
        "initializer_range": 0.06,
    },
}
# Its indexer's matrices join those of the query, and its config misspells the one that is not FP8.
RAGGED["glm5"] = RAGGED["deepseek_v3"] | {
    "q_lora_rank": 128,
    "index_head_dim": 128,
    "listed": {"modules_to_not_convert": ["model.layers.0.self_attn.indexers_proj"]},
}


def quantize(matrix, scale_dtype):
    """Its values, its scales, and what those stand for."""
    scales = torch.empty([-(-size // 128) for size in matrix.shape])
    values, restored = torch.empty_like(matrix), torch.empty_like(matrix)
    for row, column in product(*map(range, scales.shape)):
        block = slice(row * 128, row * 128 + 128), slice(column * 128, column * 128 + 128)
        scale = scales[row, column] = (matrix[block].abs().max() / 448).to(scale_dtype).float()
        values[block] = (matrix[block] / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float()
        restored[block] = values[block] * scale
    return values.to(torch.float8_e4m3fn), scales.to(scale_dtype), restored


def save_fp8_model(family, folder, unquantised=None, listed=None, scales=torch.float32, **changes):
    """The FP8 checkpoint is `folder`/fp8, and the one that it was made from `folder`/plain.

    Modules that match `unquantised` are left alone. `listed` is added to the configuration.
    """
    plain = save_tiny_model(family, folder / "plain", **changes).path
    return quantize_checkpoint(plain, folder, unquantised, listed, scales)


def quantize_checkpoint(plain, folder, unquantised=None, listed=None, scales=torch.float32):
    """It writes `folder`/fp8, and what those values stand for in `folder`/restored."""
    stored, restored = load_file(plain / "model.safetensors"), {}
    for name, tensor in list(stored.items()):
        restored[name] = tensor
        if re.search(QUANTISED, name) and not re.search(unquantised or "^$", name):
            stored[name], stored[f"{name}_scale_inv"], restored[name] = quantize(tensor, scales)
    config = json.loads((plain / "config.json").read_text())
    save_checkpoint(
        folder / "fp8", stored, config | {"quantization_config": CONFIG | (listed or {})}
    )
    save_checkpoint(folder / "restored", restored, config)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "restored", dtype=torch.float32
    )
    return TinyModel(folder / "fp8", model.eval())


def save_checkpoint(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
