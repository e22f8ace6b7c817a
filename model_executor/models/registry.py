"""From a model folder's config.json to its `ModelSpec`."""

import json
from pathlib import Path
from typing import Any, Protocol

import msgspec

from distributed.errors import StartupError
from model_executor.models import (
    deepseek,
    granite_moe,
    inkling,
    llama,
    mixtral,
    nemotron_diffusion,
    qwen,
)
from model_executor.models.base import as_token_ids
from model_executor.models.spec import ModelSpec


class Family(Protocol):
    """A msgspec struct of the config.json keys that it reads."""

    def describe(self) -> ModelSpec: ...


ARCHITECTURES: dict[str, type[Family]] = {
    "DeepseekV2ForCausalLM": deepseek.DeepseekV2Config,
    "DeepseekV3ForCausalLM": deepseek.DeepseekV3Config,
    "GraniteMoeForCausalLM": granite_moe.GraniteMoeConfig,
    "InklingForCausalLM": inkling.InklingTextConfig,
    "InklingForConditionalGeneration": inkling.InklingConfig,
    "LlamaForCausalLM": llama.LlamaConfig,
    "MistralForCausalLM": llama.MistralConfig,
    "MixtralForCausalLM": mixtral.MixtralConfig,
    "NemotronLabsDiffusionModel": nemotron_diffusion.NemotronDiffusionConfig,
    "Qwen2ForCausalLM": qwen.Qwen2Config,
    "Qwen3ForCausalLM": qwen.Qwen3Config,
    "Qwen3MoeForCausalLM": qwen.Qwen3MoeConfig,
}


class _Quantized(msgspec.Struct, kw_only=True):
    quantization_config: dict[str, Any] | None = None


class _Header(_Quantized, kw_only=True):
    architectures: list[str]
    text_config: _Quantized | None = None


class _GenerationConfig(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


def read_model_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    try:
        spec = _describe(json.loads(path.read_bytes()))
        path = folder / "generation_config.json"
        if not path.exists():
            return spec
        generation = msgspec.convert(json.loads(path.read_bytes()), _GenerationConfig)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"{path}: {error}") from error
    eos = sorted({*spec.eos_token_ids, *as_token_ids(generation.eos_token_id)})
    return msgspec.structs.replace(spec, eos_token_ids=tuple(eos))


def _describe(config: Any) -> ModelSpec:
    header = msgspec.convert(config, _Header)
    quantization = (
        header.quantization_config or (header.text_config or header).quantization_config or {}
    )
    method = quantization.get("quant_method") or quantization.get("quant_algo") or "unnamed"
    for name in header.architectures:
        if name in ARCHITECTURES:
            spec = msgspec.convert(config, ARCHITECTURES[name]).describe()
            return msgspec.structs.replace(spec, quantization=str(method) if quantization else None)
    raise ValueError(
        f"unknown architecture {header.architectures}; supported: {', '.join(ARCHITECTURES)}"
    )
