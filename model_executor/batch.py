"""Everything that one forward needs. It is passed to each layer as an argument."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from distributed.row_exchange import RowExchange
from graph_runner.breaks import Breaks
from model_executor.kernels.interface import LayerCache, Tokens
from model_executor.specs.block import BlockSpec

# What each kind of mixer's backend planned for this step, by its spec without formats. It depends
# on how the tokens form requests, so a layer sees it only inside an eager break.
StepAttention = Mapping[BlockSpec, Any]


@dataclass(frozen=True)
class ForwardBatch:
    table_tokens: Sequence[Tokens]  # The tokens, with their KV slots under each page table.
    request_indices: Tensor  # [tokens]. A request's tokens are adjacent.
    # [tokens]: the state slot in which to save the state after each token, or NO_SNAPSHOT.
    snapshots: Tensor | None
    is_real: Tensor  # For each row that an MLP sees: 0 if it is padding, and otherwise 1.
    caches: Sequence[LayerCache]  # One for each of the model's paged states.
    exchange: RowExchange
    breaks: Breaks[StepAttention]
    # [tokens, hidden], for a draft that reads a hidden state beside each token.
    input_states: Tensor | None = None
    # The decoder sets these two. The residual is [rows that this rank holds, hidden], and lacks the
    # output of the branch that is running, which may change it in place.
    residual: Tensor | None = None
    layer_inputs: Tensor | None = None  # What the model's `before_layers` block returned.

    @property
    def tokens(self) -> Tokens:
        return self.table_tokens[0]
