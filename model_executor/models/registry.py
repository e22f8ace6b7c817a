"""From a model folder's config.json to its `ModelSpec`."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Protocol

import msgspec

from distributed.errors import StartupError
from model_executor.models import (
    deepseek,
    deepseek_v4,
    gemma,
    glm,
    gpt_oss,
    granite_moe,
    inkling,
    kimi,
    llama,
    minimax,
    mixtral,
    nemotron_diffusion,
    qwen,
    qwen_next,
)
from model_executor.models.base import as_token_ids
from model_executor.models.overrides import apply_overrides, unknown_keys
from model_executor.specs.model import ModelSpec
from model_executor.weights.formats.assignment import as_stored


class Family(Protocol):
    """A msgspec struct of the config.json keys that it reads."""

    def describe(self) -> ModelSpec: ...


ARCHITECTURES: dict[str, type[Family]] = {
    "DeepseekV2ForCausalLM": deepseek.DeepseekV2Config,
    "DeepseekV3ForCausalLM": deepseek.DeepseekV3Config,
    "DeepseekV32ForCausalLM": deepseek.DeepseekV32Config,
    "DeepseekV4ForCausalLM": deepseek_v4.DeepseekV4Config,
    "Gemma4ForCausalLM": gemma.Gemma4TextConfig,
    "Gemma4ForConditionalGeneration": gemma.Gemma4Config,
    "Glm4MoeForCausalLM": glm.Glm4MoeConfig,
    "Glm4MoeLiteForCausalLM": glm.Glm4MoeLiteConfig,
    "GlmMoeDsaForCausalLM": glm.Glm5Config,
    "GptOssForCausalLM": gpt_oss.GptOssConfig,
    "GraniteMoeForCausalLM": granite_moe.GraniteMoeConfig,
    "InklingForCausalLM": inkling.InklingTextConfig,
    "InklingForConditionalGeneration": inkling.InklingConfig,
    "KimiK25ForConditionalGeneration": kimi.KimiK25Config,
    "LlamaForCausalLM": llama.LlamaConfig,
    "MiniMaxM2ForCausalLM": minimax.MiniMaxM2Config,
    "MistralForCausalLM": llama.MistralConfig,
    "MixtralForCausalLM": mixtral.MixtralConfig,
    "NemotronLabsDiffusionModel": nemotron_diffusion.NemotronDiffusionConfig,
    "Qwen2ForCausalLM": qwen.Qwen2Config,
    "Qwen3ForCausalLM": qwen.Qwen3Config,
    "Qwen3MoeForCausalLM": qwen.Qwen3MoeConfig,
    "Qwen3NextForCausalLM": qwen_next.Qwen3NextConfig,
    "Qwen3_5ForCausalLM": qwen_next.Qwen35TextConfig,
    "Qwen3_5ForConditionalGeneration": qwen_next.Qwen35Config,
    "Qwen3_5MoeForCausalLM": qwen_next.Qwen35MoeTextConfig,
    "Qwen3_5MoeForConditionalGeneration": qwen_next.Qwen35MoeConfig,
}
# Models that a user may take for a later release of a supported family.
NOT_BUILT = {"DeepseekV41ForCausalLM": "DeepSeek-V4.1"}


class _Quantized(msgspec.Struct, kw_only=True):
    quantization_config: dict[str, Any] | None = None


class _Header(_Quantized, kw_only=True):
    architectures: list[str]
    text_config: _Quantized | None = None
    expert_dtype: str | None = None  # DeepSeek-V4 keeps it outside its quantization_config.

    @property
    def quantization(self) -> dict[str, Any]:
        own = self.quantization_config or (self.text_config or self).quantization_config or {}
        return {"expert_dtype": self.expert_dtype} | own if own and self.expert_dtype else own


class _GenerationConfig(msgspec.Struct, omit_defaults=True):
    eos_token_id: int | list[int] | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_k: int | None = None
    top_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] | None = None
    presence_penalty: Annotated[float, msgspec.Meta(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, msgspec.Meta(ge=-2, le=2)] | None = None


class _ModelOptConfig(msgspec.Struct):
    """`hf_quant_config.json`, where NVIDIA's older releases declare their quantisation."""

    quantization: dict[str, Any]


def read_model_spec(folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelSpec:
    with reading(folder / "config.json") as path:
        spec = _describe(json.loads(path.read_bytes()), overrides or {})
    with reading(folder / "hf_quant_config.json") as path:
        if path.exists() and not spec.quantized_checkpoint:
            declared = msgspec.convert(json.loads(path.read_bytes()), _ModelOptConfig).quantization
            # With no algorithm, the file describes only the KV cache's scales.
            spec = as_stored(spec, declared) if declared.get("quant_algo") else spec
    with reading(folder / "quantize_config.json") as path:  # AutoGPTQ's, which may name no method.
        if path.exists() and not spec.quantized_checkpoint:
            declared = msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
            spec = as_stored(spec, {"quant_method": "gptq"} | declared)
    with reading(folder / "generation_config.json") as path:
        if not path.exists():
            return spec
        generation = msgspec.convert(json.loads(path.read_bytes()), _GenerationConfig)
    eos = sorted({*spec.eos_token_ids, *as_token_ids(generation.eos_token_id)})
    defaults = msgspec.to_builtins(msgspec.structs.replace(generation, eos_token_id=None))
    return msgspec.structs.replace(spec, eos_token_ids=tuple(eos), sampling_defaults=defaults)


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Within it, an error becomes one line that names `path`."""
    try:
        yield path
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"{path}: {error}") from error


def _describe(stored: Any, overrides: Mapping[str, Any]) -> ModelSpec:
    config = apply_overrides(msgspec.convert(stored, dict[str, Any]), overrides)
    header = msgspec.convert(config, _Header)
    for name in header.architectures:
        if name in NOT_BUILT:
            raise ValueError(f"{NOT_BUILT[name]} is not supported: {name} is a design of its own")
        if name in ARCHITECTURES:
            family = msgspec.convert(config, ARCHITECTURES[name])
            if unknown := unknown_keys(overrides, stored, family):
                is_misplaced = any(
                    hasattr(getattr(family, "text_config", None), key) for key in unknown
                )
                advice = "; its text model's keys go in text_config" if is_misplaced else ""
                raise ValueError(
                    f"--json-model-override-args sets {unknown}, which {name} lacks{advice}"
                )
            spec = family.describe()
            return as_stored(spec, header.quantization) if header.quantization else spec
    raise ValueError(
        f"unknown architecture {header.architectures}; supported: {', '.join(ARCHITECTURES)}"
    )
