"""NVIDIA ModelOpt's releases, whose `quant_algo` is in config.json or in hf_quant_config.json."""

import fnmatch

import msgspec

from model_executor.weights.formats.four_bit_spec import Nvfp4
from model_executor.weights.formats.fp8_spec import RowFp8
from model_executor.weights.formats.registry import Format
from model_executor.weights.methods.scheme import Scheme, any_pattern, lists_head


class _Algorithm(msgspec.Struct, kw_only=True):
    quant_algo: str | None = None
    group_size: int | None = None

    def weight_format(self) -> Format | None:
        match self.quant_algo:
            case None:  # Only the KV cache is quantised.
                return None
            case "FP8" | "FP8_PER_CHANNEL_PER_TOKEN":
                return RowFp8(per_tensor=self.quant_algo == "FP8")
            case "NVFP4" | "W4A16_NVFP4":
                return Nvfp4(group=self.group_size or 16)
        raise ValueError(f"its quant_algo is {self.quant_algo!r}")


class ModelOptConfig(_Algorithm, kw_only=True):
    ignore: list[str] | None = None
    exclude_modules: list[str] | None = None  # The older name for `ignore`.
    quantized_layers: dict[str, _Algorithm] | None = None
    quantization: "ModelOptConfig | None" = None  # Where hf_quant_config.json has the other keys.

    def scheme(self) -> Scheme:
        if self.quantization:
            return self.quantization.scheme()
        listed = [*(self.ignore or ()), *(self.exclude_modules or ())]
        left_out = any_pattern(map(fnmatch.translate, listed))
        if self.quant_algo != "MIXED_PRECISION":
            own = self.weight_format()
            return Scheme(lambda _: own, left_out, bool(listed) and not lists_head(listed))
        formats = {name: one.weight_format() for name, one in (self.quantized_layers or {}).items()}

        def format_of(name: str) -> Format | None:
            """A layer's experts may be listed as one module."""
            while name and name not in formats:
                name = name.rpartition(".")[0]
            return formats.get(name)

        return Scheme(format_of, left_out, quantizes_head=True)
