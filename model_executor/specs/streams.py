"""Residual streams: several hidden rows for each token, in place of one residual."""

import msgspec

from model_executor.specs.parameters import Parameter

# The gate that comes before each norm of the residual.
GATES = {
    "input_layernorm": "hc_attn",
    "post_attention_layernorm": "hc_ffn",
    "model.norm": "hc_head",
}


class Streams(msgspec.Struct, frozen=True):
    count: int
    eps: float
    iterations: int  # Of Sinkhorn's balancing.

    def layer_parameters(self, hidden: int) -> list[Parameter]:
        rows = (2 + self.count) * self.count
        return [*self._gate("hc_attn", rows, 3, hidden), *self._gate("hc_ffn", rows, 3, hidden)]

    def outer_parameters(self, hidden: int) -> list[Parameter]:
        return self._gate("hc_head", self.count, 1, hidden)

    def _gate(self, name: str, rows: int, scales: int, hidden: int) -> list[Parameter]:
        return [
            Parameter(f"{name}_fn", (rows, self.count * hidden), float32=True),
            Parameter(f"{name}_base", (rows,), kind="bias", float32=True),
            Parameter(f"{name}_scale", (scales,), kind="norm", float32=True),
        ]
