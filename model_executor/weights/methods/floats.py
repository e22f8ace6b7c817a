"""The methods `fp8` and `mxfp4`."""

from typing import Literal

import msgspec

from model_executor.weights.formats.four_bit_spec import FlatMxfp4, Mxfp4
from model_executor.weights.formats.fp8_spec import FP8_BLOCK, BlockFp8, RowFp8
from model_executor.weights.formats.registry import Format
from model_executor.weights.methods.scheme import Scheme, listed_as_in_transformers

ROUTED_EXPERTS = ".experts."  # It is in the names of their modules, and of no shared expert's.


class Fp8Config(msgspec.Struct, kw_only=True):
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    expert_dtype: Literal["fp8", "fp4"] = "fp8"
    scale_fmt: Literal["float", "ue8m0"] | None = None  # ue8m0 scales are powers of two.
    weight_block_size: list[int] | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None  # Other tools' name for modules_to_not_convert.

    def scheme(self) -> Scheme:
        usual: Format = RowFp8(per_tensor=True)
        if self.weight_block_size is not None:
            if self.weight_block_size != [FP8_BLOCK] * 2:
                raise ValueError(f"its weight_block_size is {self.weight_block_size}")
            if self.activation_scheme == "static":
                raise ValueError("its activation_scheme is 'static', with weights in blocks")
            usual = BlockFp8(stored=True)
        experts = FlatMxfp4() if self.expert_dtype == "fp4" else usual
        listed = [*(self.modules_to_not_convert or ()), *(self.ignored_layers or ())]
        return Scheme(
            lambda name: experts if ROUTED_EXPERTS in name else usual,
            listed_as_in_transformers(listed),
        )


class Mxfp4Config(msgspec.Struct, kw_only=True):
    modules_to_not_convert: list[str] | None = None

    def scheme(self) -> Scheme:
        return Scheme(
            lambda name: Mxfp4() if ROUTED_EXPERTS in name else None,
            listed_as_in_transformers(self.modules_to_not_convert or []),
        )
