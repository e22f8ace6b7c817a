"""Tiny MTP and EAGLE3 drafts, computed by transformers' layers for all anchors at once."""

import json
from copy import deepcopy

import torch
from reference_draft import ReferenceDraft
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import DynamicCache, LlamaConfig
from transformers.models.llama import modeling_llama as llama


class ChainDraft(ReferenceDraft):
    """A subclass defines `project`, `rows` and `head`."""

    steps = 3

    def against_truth(self, read, anchors, end=None):
        """The logits if each earlier proposal was right, and the right ids, or -1 past the end.

        Row i of step r follows row i of step r - 1. It sees step 0's rows up to i, and row i of
        every step up to its own.
        """
        length, cache, logits = read.ids.shape[1], DynamicCache(), []
        padded = nn.functional.pad(read.ids, (0, self.steps + 1), value=-1)
        states, visible = self.project(read.states), torch.ones(length, length).tril().bool()
        for step in range(self.steps):
            ids = padded[:, step + 1 :][:, :length].clamp(min=0)
            mask = torch.where(visible, 0.0, -1e30)[None, None]
            states = self.rows(states, ids, torch.arange(length)[None] + step, mask, cache)
            logits.append(self.head(states[:, anchors - 1]))
            visible = torch.cat([visible, torch.eye(length).bool()], 1)
        return torch.stack(logits, 2), padded[:, anchors[:, None] + 1 + torch.arange(self.steps)]

    def causal_rows(self, states, ids):
        length = ids.shape[1]
        mask = torch.full((length, length), -1e30).triu(1)[None, None]
        return self.rows(states, ids, torch.arange(length)[None], mask, DynamicCache())

    def embed(self, ids):
        return self.target[0].get_input_embeddings().weight.detach()[ids]


class MtpDraft(ChainDraft):
    def __init__(self, target):
        super().__init__(target)
        config, last = target.config, target.model.layers[-1]
        hidden, norm = config.hidden_size, type(last.input_layernorm)
        self.aux_layers = [config.num_hidden_layers - 1]
        self.layer = deepcopy(last)
        self.layer.self_attn.layer_idx = 0
        for weight in self.layer.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=config.initializer_range)
        self.enorm, self.hnorm = (norm(hidden, config.rms_norm_eps) for _ in range(2))
        self.eh_proj = nn.Linear(2 * hidden, hidden, bias=False)
        self.shared_head = nn.ModuleDict({"norm": norm(hidden, config.rms_norm_eps)})
        self.disturb_vectors()

    def project(self, states):
        return states

    def rows(self, states, ids, positions, mask, cache):
        x = self.eh_proj(torch.cat([self.enorm(self.embed(ids)), self.hnorm(states)], -1))
        rotations = self.target[0].model.rotary_emb(x, positions)
        x = self.layer(x, attention_mask=mask, position_embeddings=rotations, past_key_values=cache)
        return self.shared_head.norm(x)

    def head(self, states):
        return states @ self.target[0].lm_head.weight.detach().T

    def save(self, folder):
        """The target with this layer, in DeepSeek-V3's layout. Returns the flags that serve it."""
        whole = deepcopy(self.target[0])
        prefix = f"model.layers.{len(whole.model.layers)}."
        whole.model.layers.append(self.layer)
        whole._keys_to_ignore_on_save = whole._keys_to_ignore_on_load_unexpected = None
        whole.save_pretrained(folder)
        tensors = load_file(folder / "model.safetensors")
        own = {name: one for name, one in self.state_dict().items() if not name.startswith("layer")}
        own["embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        own["shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        tensors |= {prefix + name: one for name, one in own.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
        return {"model_path": folder, "speculative_algorithm": "NEXTN"}


class SparseMtpDraft(MtpDraft):
    """The target's last layer must have an indexer, whose masks only a whole model can make."""

    def causal_rows(self, states, ids):
        body = deepcopy(self.target[0].model)
        body.layers, body.norm = nn.ModuleList([self.layer]), self.shared_head.norm
        x = self.eh_proj(torch.cat([self.enorm(self.embed(ids)), self.hnorm(states)], -1))
        return body(inputs_embeds=x, use_cache=False).last_hidden_state


class QwenMtpDraft(MtpDraft):
    """The target's last layer must have full attention."""

    def save(self, folder):
        flags, prefix = super().save(folder), f"model.layers.{len(self.target[0].model.layers)}."
        own_names = {
            "enorm.weight": "pre_fc_norm_embedding.weight",
            "hnorm.weight": "pre_fc_norm_hidden.weight",
            "eh_proj.weight": "fc.weight",
            "shared_head.norm.weight": "norm.weight",
        }
        tensors = load_file(folder / "model.safetensors")
        del tensors[f"{prefix}embed_tokens.weight"], tensors[f"{prefix}shared_head.head.weight"]
        for name in [name.removeprefix(prefix) for name in tensors if name.startswith(prefix)]:
            tensors[f"mtp.{own_names.get(name, f'layers.0.{name}')}"] = tensors.pop(prefix + name)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return flags


class Eagle3Draft(ChainDraft):
    def __init__(self, target, speculators=False, aux_layers=None, hidden=None, layer=None, **keys):
        """`layer` changes the Llama config, and `keys` are EAGLE3's own."""
        super().__init__(target)
        width, count = target.config.hidden_size, target.config.num_hidden_layers
        hidden, vocab_size = hidden or width, target.config.vocab_size
        self.speculators = speculators
        self.keys = keys = {"draft_vocab_size": vocab_size - 22, "target_hidden_size": width} | keys
        self.aux_layers = aux_layers or [1, count // 2 - 1, count - 4]
        if aux_layers and speculators:
            keys["eagle_aux_hidden_state_layer_ids"] = [index + 1 for index in aux_layers]
        elif aux_layers:
            keys["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": aux_layers}
        shape = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32} | (layer or {})
        self.config = config = LlamaConfig(
            vocab_size=vocab_size,
            hidden_size=hidden,
            intermediate_size=128,
            num_hidden_layers=1,
            max_position_embeddings=16,  # Shorter than the server's context, as released ones are.
            attn_implementation="eager",
            **shape,
        )
        self.rotary = [llama.LlamaRotaryEmbedding(config)]
        self.midlayer = layer = llama.LlamaDecoderLayer(config, 0)
        for name in ("q_proj", "k_proj", "v_proj"):
            wide = nn.Linear(2 * hidden, getattr(layer.self_attn, name).out_features, bias=False)
            # Large, so that attention depends sharply on each cached key.
            nn.init.normal_(wide.weight, std=hidden**-0.5)
            setattr(layer.self_attn, name, wide)
        layer.hidden_norm, self.norm = llama.LlamaRMSNorm(hidden), llama.LlamaRMSNorm(hidden)
        self.fc = nn.Linear(len(self.aux_layers) * width, hidden, bias=False)
        if keys.get("fc_norm"):
            self.fc_norm = nn.ModuleList(llama.LlamaRMSNorm(width) for _ in self.aux_layers)
        # The served model must use the target's embedding in place of this, if it can.
        self.embed_tokens = nn.Embedding(vocab_size, hidden)
        size = keys["draft_vocab_size"]
        self.lm_head = nn.Linear(hidden, size, bias=False)
        self.head_ids = torch.randperm(vocab_size)[:size].sort().values
        self.register_buffer("d2t", self.head_ids - torch.arange(size))
        self.register_buffer("t2d", torch.isin(torch.arange(vocab_size), self.head_ids))
        self.disturb_vectors()

    def embed(self, ids):
        is_wider = self.config.hidden_size != self.keys["target_hidden_size"]
        return self.embed_tokens(ids) if is_wider else super().embed(ids)

    def project(self, states):
        if self.keys.get("fc_norm"):
            parts = zip(self.fc_norm, states.chunk(len(self.fc_norm), -1), strict=True)
            states = torch.cat([norm(part) for norm, part in parts], -1)
        return self.fc(states)

    def rows(self, states, ids, positions, mask, cache):
        layer = self.midlayer
        normed = layer.hidden_norm(states)
        x = torch.cat([layer.input_layernorm(self.embed(ids)), normed], -1)
        attended, _ = layer.self_attn(x, self.rotary[0](x, positions), mask, cache)
        x = (normed if self.keys.get("norm_before_residual") else states) + attended
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.norm(x) if self.keys.get("norm_output") else x

    def head(self, states):
        return self.by_token_id(
            self.lm_head(states if self.keys.get("norm_output") else self.norm(states))
        )

    def by_token_id(self, logits):
        whole = logits.new_full((*logits.shape[:-1], self.config.vocab_size), -torch.inf)
        return whole.index_copy(-1, self.head_ids, logits)

    def save(self, folder):
        """Returns the flags that serve it."""
        tensors, config = self.state_dict(), self.config.to_dict()
        if self.speculators:
            tensors = {name.replace("midlayer", "layers.0"): one for name, one in tensors.items()}
            config = {"architectures": ["Eagle3Speculator"], "transformer_layer_config": config}
        else:
            config["architectures"] = ["LlamaForCausalLMEagle3"]
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config | self.keys))
        return {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": folder}
