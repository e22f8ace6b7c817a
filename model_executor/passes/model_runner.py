"""One model on one rank: its layers, its cache, and its own place among the groups."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distributed.agreement import BatchCounts, StepShape
from distributed.collectives import ProcessGroups
from distributed.row_exchange import RowExchange
from graph_runner.breaks import Breaks
from graph_runner.plan import row_alignment
from model_executor.attention.backend import BackendContext
from model_executor.attention.planner import AttentionPlanner
from model_executor.batch import ForwardBatch, StepAttention
from model_executor.kernels.interface import LayerCache, Tokens
from model_executor.layers.decoder import Decoder
from model_executor.planning.config import ExecutorConfig
from model_executor.planning.layer_tables import PlacedState
from model_executor.planning.runners import ModelConfig
from model_executor.state.aux_states import AuxStates
from model_executor.state.request_table import RequestTable


class Sampled(NamedTuple):
    """A forward's results on the device, which are valid until the next forward is enqueued."""

    hidden: Tensor  # A row for every token. The other fields have a row for each sampled token.
    request_indices: Tensor
    positions: Tensor
    token_ids: Tensor
    logits: Tensor


class ModelRunner:
    def __init__(
        self,
        config: ExecutorConfig,
        model: ModelConfig,
        decoder: Decoder,
        groups: ProcessGroups,
        table: RequestTable,
        logits: Tensor,
        states: Sequence[PlacedState],
    ) -> None:
        """`logits` is the buffer that all runners share. `states` are the model's paged ones."""
        self.decoder = decoder
        self.kernels = decoder.kernels
        self.dtype, self.device = decoder.weights.dtype, decoder.weights.device
        self.table = table
        self.limits = config.limits
        context = BackendContext(config, decoder.placement, self.kernels, table, self.dtype, states)
        self.attention = AttentionPlanner(model.spec, context)
        self.caches: list[LayerCache] = []
        self._is_draft = model.is_draft
        self._groups = groups
        self._logits = logits
        self._gathers = gathers = model.gathers(config.topology)
        self.align = row_alignment(config.topology.attn_tp_size, any(gathers))
        # The groups that take part in each forward, and this one's place among them.
        self.group_count = config.topology.dp_size if gathers.mlp_tp_gather else 1
        self.group_index = decoder.placement.group if gathers.mlp_tp_gather else 0
        self.eager_workspace = torch.zeros(
            config.eager_workspace_rows(model),
            model.spec.hidden_size,
            dtype=self.dtype,
            device=self.device,
        )
        self.aux_states = None
        if config.aux_layers and not model.is_draft:
            self.aux_states = AuxStates.allocate(
                config.aux_layers,
                config.aux_rows(),
                model.spec.hidden_size,
                self.dtype,
                self.device,
            )

    def taking_part(
        self, own: BatchCounts, everyone: Sequence[BatchCounts]
    ) -> Sequence[BatchCounts]:
        """The counts of the groups that run this model's forward together."""
        return everyone if self._gathers.mlp_tp_gather else [own]

    def prepare(
        self, request_indices: Tensor, ids: Tensor | None, positions: Tensor, out: Tokens
    ) -> Tokens:
        """Fill `out` with each token's id, position and KV slot."""
        page_size = self.limits.page_size
        # Penalties read the history of token ids, which only the target writes.
        history = None if self._is_draft else self.table.history
        self.kernels.prepare_tokens(
            self.table.entries, request_indices, ids, positions, page_size, out, history
        )
        return out

    def forward(
        self,
        tokens: Tokens,
        request_indices: Tensor,
        snapshots: Tensor | None,
        is_real: Tensor,
        shape: StepShape,
        workspace: Tensor,
        breaks: Breaks[StepAttention],
        input_states: Tensor | None,
    ) -> Tensor:
        scattered = self._gathers.attn_tp_gather
        exchange = RowExchange(self._groups, shape, self.group_index, scattered, workspace)
        located = self.table.locate(tokens, request_indices)
        if self.aux_states and self.limits.table_windows:
            self.aux_states.request_indices[: len(request_indices)].copy_(request_indices)
        batch = ForwardBatch(
            located,
            request_indices,
            snapshots,
            is_real,
            self.caches,
            exchange,
            breaks,
            input_states,
        )
        return self.decoder.forward(batch, self.aux_states)

    def sample(self, hidden: Tensor, request_indices: Tensor, positions: Tensor) -> Sampled:
        """Draw the token after each row of `hidden`."""
        token_ids, logits = torch.empty_like(request_indices), self.logits(hidden)
        if len(request_indices):
            self.kernels.sample(logits, self.table.entries, request_indices, positions, token_ids)
        return Sampled(hidden, request_indices, positions, token_ids, logits)

    def logits(self, hidden: Tensor) -> Tensor:
        """The result lies in the shared buffer, where it overwrites the previous call's."""
        if len(hidden) <= len(self._logits):
            logits = self._logits[: len(hidden)]
        else:  # The buffer is sized for graphs, and this eager step samples more rows.
            logits = self._logits.new_empty(len(hidden), self._logits.shape[1])
        if len(hidden):
            self.decoder.logits(hidden, self._groups.attention, logits)
        return logits
