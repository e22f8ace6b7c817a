"""A rank's experts of one layer, in their weights' format."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from model_executor.kernels.interface import ExpertWeights, Kernels, Matrix
from model_executor.specs.experts import Routing
from model_executor.specs.mlp import Activation


class ExpertChoice(NamedTuple):
    """How a layer's tokens choose experts, and which of those a bank holds."""

    routing: Routing
    expert_count: int  # Of the whole model.
    first: int  # The number of the bank's first expert.
    bias: Tensor | None  # [expert_count]: added to the scores for choosing, but not for weighing.
    activation: Activation
    gains: Tensor | None  # [the bank's experts]: a factor on each one's output.
    # These are as in `ExpertWeights`.
    limit: float | None
    gate_up_bias: Tensor | None
    down_bias: Tensor | None

    def with_weights(self, gate_up: Matrix, down: Matrix) -> ExpertWeights:
        after_sums = self.activation, self.gains, self.limit, self.gate_up_bias, self.down_bias
        return ExpertWeights(self.first, gate_up, down, self.bias, *after_sums)


class ExpertBank(Protocol):
    """The methods are those of `mix_experts`, `pack_routed` and `mix_routed` in `kernels`."""

    def mix(
        self, x: Tensor, router_logits: Tensor, is_real: Tensor, shared: Tensor | None, out: Tensor
    ) -> None: ...

    def pack(self, x: Tensor, router_logits: Tensor, is_real: Tensor) -> Tensor: ...

    def mix_packed(self, packed: Tensor, shared: Tensor | None, out: Tensor) -> None: ...


@dataclass(frozen=True)
class KernelExpertBank:
    """For the formats that those kernels take."""

    kernels: Kernels
    choice: ExpertChoice
    weights: ExpertWeights

    def mix(
        self, x: Tensor, router_logits: Tensor, is_real: Tensor, shared: Tensor | None, out: Tensor
    ) -> None:
        routing = self.choice.routing
        self.kernels.mix_experts(x, router_logits, is_real, routing, self.weights, shared, out)

    def pack(self, x: Tensor, router_logits: Tensor, is_real: Tensor) -> Tensor:
        routing = self.choice.routing
        return self.kernels.pack_routed(x, router_logits, is_real, routing, self.weights)

    def mix_packed(self, packed: Tensor, shared: Tensor | None, out: Tensor) -> None:
        routing, expert_count, *_ = self.choice
        self.kernels.mix_routed(packed, expert_count, routing, self.weights, shared, out)
