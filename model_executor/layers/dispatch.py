"""Takes tokens to the ranks that hold their experts, and brings the results back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from distributed.row_exchange import LayerOutput, ReduceOver
from model_executor.batch import ForwardBatch
from model_executor.weights.formats.expert_bank import ExpertBank

# From hidden rows to float32 logits, [rows, experts].
Router = Callable[[Tensor], Tensor]


class Routed(NamedTuple):
    """The rows that this rank's experts are offered."""

    rows: Tensor  # [rows, hidden], or packed with their routing if there are no logits.
    out: Tensor  # [rows, hidden]: where the experts write their weighted sum. It may be `rows`.
    router_logits: Tensor | None = None  # [rows, experts]
    is_real: Tensor | None = None  # [rows]

    def part(self, rows: slice) -> "Routed":
        logits, is_real = (None if one is None else one[rows] for one in self[2:])
        return Routed(self.rows[rows], self.out[rows], logits, is_real)


class Dispatcher(Protocol):
    def dispatch(self, x: Tensor, router: Router, batch: ForwardBatch) -> Routed:
        """Bring rows to this rank's experts, calling `router` before or after they are sent."""

    def combine(self, result: Tensor, routed: Routed) -> LayerOutput:
        """`result` is this rank's experts' part of the output for `routed`."""

    def group_rows(self, routed: Tensor, batch: ForwardBatch) -> Tensor:
        """A row for each of the group's tokens, from one for each row that `router` was given."""


class GatherThenRoute:
    """Every rank gets all rows and routes them all, which is best when they are its own anyway."""

    def dispatch(self, x: Tensor, router: Router, batch: ForwardBatch) -> Routed:
        x = batch.exchange.gather_mlp(x)
        return Routed(x, batch.exchange.partial_sum_buffer(len(x)), router(x), batch.is_real)

    def combine(self, result: Tensor, routed: Routed) -> LayerOutput:
        return LayerOutput(result, ReduceOver.WORLD)

    def group_rows(self, routed: Tensor, batch: ForwardBatch) -> Tensor:
        exchange = batch.exchange
        start = sum(exchange.shape.padded_rows[: exchange.group_index])
        return routed[start : start + exchange.group_rows]


@dataclass(frozen=True)
class RouteThenGather:
    """Each rank routes its own rows, and sends them as the experts' format wants them.

    With quantised experts that halves the gather. A rank then reads only its own experts' rows.
    """

    experts: ExpertBank

    def dispatch(self, x: Tensor, router: Router, batch: ForwardBatch) -> Routed:
        exchange, rows = batch.exchange, batch.exchange.world_rows
        is_real = batch.is_real[exchange.held_slice()]
        packed = self.experts.pack(x, router(x), is_real)
        gathered = exchange.gather_world(packed, packed.new_empty(rows, packed.shape[1]))
        return Routed(gathered, exchange.partial_sum_buffer(rows))

    def combine(self, result: Tensor, routed: Routed) -> LayerOutput:
        return LayerOutput(result, ReduceOver.WORLD)

    def group_rows(self, routed: Tensor, batch: ForwardBatch) -> Tensor:
        exchange = batch.exchange
        return exchange.groups.attention.all_gather(routed) if exchange.scattered else routed
