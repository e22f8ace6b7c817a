"""A tiny random Nemotron-Labs-Diffusion. transformers' Ministral 3 has the same layers."""

import json

import torch
import transformers
from safetensors.torch import save_file
from tiny_models import TinyModel

ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def save_tiny_nemotron(folder, vocab_size, mask_id, canvas_length, context=256):
    torch.manual_seed(0)
    config = transformers.Ministral3Config(
        vocab_size=vocab_size,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=context,
        tie_word_embeddings=False,
        initializer_range=0.2,
        rope_parameters=ROPE | {"factor": context / 16},
        pad_token_id=None,
        eos_token_id=2,
    )
    model = transformers.Ministral3ForCausalLM(config).eval()
    model.lm_head.weight.data *= 3  # So that some candidates are very unlikely.
    tensors = {
        name.replace("model.", "encoder.").replace("lm_head.", "diffusion_head."): tensor
        for name, tensor in model.state_dict().items()
    }
    save_file(tensors, folder / "model.safetensors")
    settings = config.to_dict() | {
        "architectures": ["NemotronLabsDiffusionModel"],
        "model_type": "nemotron_labs_diffusion",
        "mask_token_id": mask_id,
        "block_size": canvas_length,
    }
    (folder / "config.json").write_text(json.dumps(settings))
    return TinyModel(folder, model)


@torch.no_grad()
def canvas_logprobs(model, prompt, canvas, mask_id):
    """[canvas, vocabulary]: the prompt attends causally, and the canvas to everything."""
    size = len(prompt) + len(canvas)
    visible = torch.ones(size, size, dtype=torch.bool).tril()
    visible[len(prompt) :] = True
    additive = torch.zeros(size, size).masked_fill(~visible, torch.finfo(torch.float32).min)
    logits = model(torch.tensor([prompt + canvas]), attention_mask=additive[None, None]).logits
    logits[..., mask_id] = -torch.inf
    return logits[0, len(prompt) :].log_softmax(-1)
