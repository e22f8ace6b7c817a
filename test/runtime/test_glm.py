"""GLM-4.x in its FP8 releases' layout: compressed-tensors by channel, with an MTP layer."""

import json
import re

import torch
import transformers
from chain_drafts import MtpDraft
from fp8_models import save_checkpoint
from oracle import TIGHT, assert_matches, generate, random_prompts
from quantized_models import STORED
from safetensors.torch import load_file

from runtime import Engine

PROMPTS = random_prompts(23, 2, 15)
FP8 = STORED["fp8_channel"]


def test_an_fp8_release_speculates_with_its_own_mtp_layer(tiny, tmp_path):
    MtpDraft(tiny("glm4_moe").model).save(tmp_path)
    restored, stored, ignored = load_file(tmp_path / "model.safetensors"), {}, []
    for name, tensor in restored.items():
        if re.search(r"(?<!eh)_proj\.weight", name):
            parts, restored[name] = FP8.draw(tuple(tensor.shape), tensor.std().item())
            stored |= {name.removesuffix("weight") + end: one for end, one in parts.items()}
        else:  # A release lists every other tensor, even the biases of its quantised matrices.
            stored[name] = tensor
            ignored.append(name.removesuffix(".weight"))
    assert {"model.layers.2.eh_proj", "model.layers.0.self_attn.q_proj.bias"} < {*ignored}
    config = json.loads((tmp_path / "config.json").read_text())
    save_checkpoint(tmp_path, restored, config)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).eval()
    config["quantization_config"] = FP8.config | {"ignore": ignored}
    save_checkpoint(tmp_path / "fp8", stored, config)

    flags = TIGHT | {"device": "cpu", "tp_size": 2, "speculative_algorithm": "NEXTN"}
    with Engine(tmp_path / "fp8", **flags) as engine:
        assert_matches(model, PROMPTS, generate(engine, PROMPTS, 8))
