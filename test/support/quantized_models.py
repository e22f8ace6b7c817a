"""Random matrices and tiny checkpoints in 4 bits, or in FP8 by row, as their tools store them.

Each `draw` returns a module's tensors, and the float32 matrix that they stand for.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import transformers
from fp8_models import quantize, save_checkpoint
from safetensors.torch import load_file
from tiny_models import TinyModel, save_tiny_model, with_configured_limit

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = torch.float8_e4m3fn
LINEARS = r"(_proj(_qkvz?|_z|_ba)?|_mqa)\.weight$"


def pack(codes, dtype=torch.int32):
    """Along the last dimension, with each word's first code lowest."""
    pairs = codes[..., 0::2] + 16 * codes[..., 1::2]
    return pairs.to(torch.uint8).flatten().view(dtype).view(*codes.shape[:-1], -1)


def spread(by_group, inputs):
    return by_group.float().repeat_interleave(inputs // by_group.shape[-1], -1)


def uneven(*shape):
    return torch.randint(500, 1500, shape) / 1000


def integers(shape, std, group, symmetric, dtype):
    outputs, inputs = shape
    by_group = outputs, inputs // (group or inputs)
    codes, scales = torch.randint(16, shape), (uneven(*by_group) * std / 5).to(dtype)
    zeros = torch.full(by_group, 8) if symmetric else torch.randint(5, 11, by_group)
    return codes, scales, zeros, (codes - spread(zeros, inputs)) * spread(scales, inputs)


def compressed_int4(shape, std, group=32, symmetric=True):
    codes, scales, zeros, matrix = integers(shape, std, group, symmetric, torch.bfloat16)
    tensors = {"weight_packed": pack(codes), "weight_scale": scales}
    tensors |= {} if symmetric else {"weight_zero_point": pack(zeros.T).T}
    return tensors | {"weight_shape": torch.tensor(shape)}, matrix


def gptq(shape, std, group=32, symmetric=False, offset=1):
    codes, scales, zeros, matrix = integers(shape, std, group, symmetric, torch.float16)
    order = torch.arange(shape[1], dtype=torch.int32) // (group or shape[1])
    tensors = {"qweight": pack(codes).T, "qzeros": pack(zeros.T - offset), "scales": scales.T}
    return tensors | {"g_idx": order}, matrix


def awq(shape, std):
    def shuffled(codes):
        return pack(codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1))

    codes, scales, zeros, matrix = integers(shape, std, 32, False, torch.float16)
    return {"qweight": shuffled(codes), "qzeros": shuffled(zeros), "scales": scales.T}, matrix


def nvfp4(shape, std, compressed=False):
    codes, scales = torch.randint(16, shape), (uneven(shape[0], shape[1] // 16) * 200).to(E4M3)
    packed, factor = pack(codes, torch.uint8), uneven() * std / 600
    matrix = E2M1[codes] * spread(scales.float() * factor, shape[1])
    if compressed:
        tensors = {"weight_packed": packed, "weight_global_scale": 1 / factor[None]}
        return tensors | {"weight_scale": scales, "input_global_scale": uneven(1)}, matrix
    tensors = {"weight": packed, "weight_scale": scales, "weight_scale_2": factor}
    return tensors | {"input_scale": uneven()}, matrix


def mxfp4(shape, std):
    """`shape` may start with a count of experts."""
    codes, usual = torch.randint(16, shape), round(torch.tensor(std / 4).log2().item())
    exponents = usual + torch.randint(-1, 2, (*shape[:-1], shape[-1] // 32))
    blocks = pack(codes, torch.uint8).unflatten(-1, (-1, 16))
    tensors = {"blocks": blocks, "scales": (exponents + 127).to(torch.uint8)}
    return tensors, E2M1[codes] * spread(2.0**exponents, shape[-1])


def flat_mxfp4(shape, std):
    tensors, matrix = mxfp4(shape, std)
    scales = tensors["scales"].view(torch.float8_e8m0fnu)
    codes = tensors["blocks"].flatten(1).view(torch.int8)
    return {"weight": codes, "weight_scale_inv": scales}, matrix


def row_fp8(shape, std, per_tensor=False):
    values = (torch.randn(shape) * 80).clamp(-448, 448).to(E4M3)
    scales = (uneven() if per_tensor else uneven(shape[0], 1)) * std / 80
    tensors = {"weight": values, "weight_scale": scales}
    return tensors | ({"input_scale": uneven()} if per_tensor else {}), values.float() * scales


def block_fp8(shape, std):
    values, scales, matrix = quantize(torch.randn(shape) * std, torch.float32)
    return {"weight": values, "weight_scale": scales}, matrix


def compressed(packing, **weights):
    group = {"targets": ["Linear"], "weights": {"symmetric": True} | weights}
    config = {"quant_method": "compressed-tensors", "format": packing, "ignore": ["lm_head"]}
    return config | {"config_groups": {"group_0": group}}


class Stored(NamedTuple):
    draw: Callable
    config: dict


int4_config = partial(compressed, "pack-quantized", type="int", num_bits=4)
fp8_config = partial(compressed, "float-quantized", type="float", num_bits=8)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False}
STORED = {
    "int4": Stored(compressed_int4, int4_config(strategy="group", group_size=32)),
    "int4_zeros": Stored(
        partial(compressed_int4, symmetric=False),
        int4_config(strategy="group", group_size=32, symmetric=False),
    ),
    "int4_channel": Stored(partial(compressed_int4, group=None), int4_config(strategy="channel")),
    "gptq": Stored(gptq, GPTQ),
    "gptq_v2": Stored(partial(gptq, offset=0), GPTQ | {"checkpoint_format": "gptq_v2"}),
    "gptq_rows": Stored(
        partial(gptq, group=None, symmetric=True),
        GPTQ | {"group_size": -1, "sym": True, "desc_act": True},
    ),
    "awq": Stored(awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}),
    "nvfp4": Stored(nvfp4, {"quant_algo": "NVFP4", "ignore": ["lm_head", "*.mlp.gate"]}),
    "compressed_nvfp4": Stored(
        partial(nvfp4, compressed=True),
        compressed(
            "nvfp4-pack-quantized", type="float", num_bits=4, strategy="tensor_group", group_size=16
        ),
    ),
    "flat_mxfp4": Stored(flat_mxfp4, {"quant_method": "fp8", "expert_dtype": "fp4"}),
    "fp8_channel": Stored(row_fp8, fp8_config(strategy="channel")),
    "fp8_tensor": Stored(
        partial(row_fp8, per_tensor=True), {"quant_method": "fp8", "activation_scheme": "static"}
    ),
    "fp8_block": Stored(block_fp8, fp8_config(strategy="block", block_structure=[128, 128])),
}
MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
}


def save_quantized_model(family, name, folder, modules=LINEARS, config=None, **changes):
    plain = save_tiny_model(family, folder / "plain", **changes).path
    return save_in_format(plain, name, folder, modules, config)


def save_in_format(plain, name, folder, modules=LINEARS, config=None):
    """The matrices that match `modules` are in the format `name`. `config` is added to its own."""

    def replace(key, tensor):
        if not re.search(modules, key):
            return {key: tensor}, tensor
        tensors, matrix = STORED[name].draw(tuple(tensor.shape), tensor.std().item())
        return {key.removesuffix("weight") + end: one for end, one in tensors.items()}, matrix

    return _rewrite(plain, folder, replace, STORED[name].config | (config or {}))


def save_mxfp4_model(plain, folder):
    """From an unquantised gpt-oss, whose stacks are [experts, inputs, outputs]."""

    def replace(key, tensor):
        if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return {key: tensor}, tensor
        tensors, matrix = mxfp4(tuple(tensor.mT.shape), tensor.float().std().item())
        return {f"{key}_{end}": one for end, one in tensors.items()}, matrix.mT

    return _rewrite(plain, folder, replace, MXFP4)


def _rewrite(plain, folder, replace, quantization):
    stored, restored = {}, {}
    for key, tensor in load_file(plain / "model.safetensors").items():
        tensors, matrix = replace(key, tensor)
        stored |= {name: one.contiguous() for name, one in tensors.items()}
        restored[key] = matrix.contiguous()
    config = json.loads((plain / "config.json").read_text())
    save_checkpoint(folder / "quantized", stored, config | {"quantization_config": quantization})
    save_checkpoint(folder / "restored", restored, config)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(folder / "restored", dtype=torch.float32).eval()
    return TinyModel(folder / "quantized", with_configured_limit(model))
