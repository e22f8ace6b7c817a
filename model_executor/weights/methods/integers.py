"""The methods `gptq` and `awq`."""

from typing import Any, Literal

import msgspec

from model_executor.weights.formats.four_bit_spec import Awq, Gptq
from model_executor.weights.methods.scheme import Scheme, any_pattern

WHOLE_ROW = -1  # As a group_size.


class GptqConfig(msgspec.Struct, kw_only=True):
    bits: Literal[4]
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False  # With it, desc_act leaves each group's inputs together.
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] | None = None  # GPTQModel's name for checkpoint_format.
    is_marlin_format: bool = False
    lm_head: bool = False
    # A key "-:pattern" leaves modules out. Any other gives its modules settings of their own.
    dynamic: dict[str, dict[str, Any]] | None = None
    modules_in_block_to_quantize: list[list[str]] | None = None

    def scheme(self) -> Scheme:
        dynamic = self.dynamic or {}
        left_out = any_pattern(key[2:] for key in dynamic if key.startswith("-:"))
        usual, settings = self._format(), msgspec.structs.asdict(self)
        special = [
            (
                any_pattern([key.removeprefix("+:")]),
                msgspec.convert(settings | own, GptqConfig)._format(),
            )
            for key, own in dynamic.items()
            if not key.startswith("-:")
        ]
        only = tuple(end for ends in self.modules_in_block_to_quantize or () for end in ends)

        def format_of(name: str) -> Gptq | None:
            if only and not name.endswith(only):
                return None
            return next((own for matches, own in special if matches(name)), usual)

        return Scheme(format_of, left_out, self.lm_head)

    def _format(self) -> Gptq:
        if self.is_marlin_format:
            raise ValueError("its weights are in the marlin format")
        if self.desc_act and self.group_size != WHOLE_ROW and not self.static_groups:
            raise ValueError("its desc_act is true, which scatters each group's inputs")
        return Gptq(
            group=None if self.group_size == WHOLE_ROW else self.group_size,
            has_zeros=not self.sym,
            zero_offset=0 if "gptq_v2" in (self.checkpoint_format, self.format) else 1,
        )


class AwqConfig(msgspec.Struct, kw_only=True):
    bits: Literal[4] = 4
    group_size: int = 128
    version: Literal["gemm", "GEMM"] = "gemm"
    format: Literal["gemm"] = "gemm"  # The name that transformers saves `version` under.
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None

    def scheme(self) -> Scheme:
        if self.backend == "llm-awq":
            raise ValueError("its backend is 'llm-awq', which packs the weights in another order")
        own = Awq(group=None if self.group_size == WHOLE_ROW else self.group_size, has_zeros=True)
        # AutoAWQ's lists give a router as "mlp.gate", and do not mean "mlp.gate_proj" by it.
        parts = [part + "." * part.endswith("gate") for part in self.modules_to_not_convert or ()]
        return Scheme(lambda _: own, lambda name: any(part in f"{name}." for part in parts))
