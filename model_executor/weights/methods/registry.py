"""From a `quantization_config` to its `Scheme`."""

from collections.abc import Mapping
from typing import Any, Protocol

import msgspec

from model_executor.weights.methods import compressed_tensors, floats, integers, modelopt
from model_executor.weights.methods.scheme import Scheme


class Method(Protocol):
    """A msgspec struct of the keys that it reads."""

    def scheme(self) -> Scheme: ...


# By `quant_method`.
METHODS: dict[str, type[Method]] = {
    "awq": integers.AwqConfig,
    "compressed-tensors": compressed_tensors.CompressedTensorsConfig,
    "fp8": floats.Fp8Config,
    "gptq": integers.GptqConfig,
    "modelopt": modelopt.ModelOptConfig,
    "mxfp4": floats.Mxfp4Config,
}
SUPPORTED = (
    "FP8 in e4m3, by 128 x 128 block, by channel or by tensor; INT4 from AWQ, GPTQ or "
    "compressed-tensors; NVFP4; and MXFP4 experts"
)


def read_scheme(config: Mapping[str, Any]) -> Scheme:
    """A format that is not built raises ValueError."""
    # ModelOpt often leaves its method out.
    method = config.get("quant_method") or ("modelopt" if "quant_algo" in config else "unnamed")
    try:
        if not isinstance(method, str) or method not in METHODS:
            raise ValueError(f"its method is {method!r}")
        return msgspec.convert(config, METHODS[method]).scheme()
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(
            f"quantization_config is not supported: {error}. Supported: {SUPPORTED}"
        ) from error
