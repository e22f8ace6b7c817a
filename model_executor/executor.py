"""Runs step plans on one rank's device. Nothing here waits for the device."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distributed.agreement import StepNeed, StepShape, decide_step
from distributed.collectives import ProcessGroups
from distributed.row_exchange import RowExchange
from distributed.topology import round_up
from graph_runner import DecodeCudaGraphRunner
from graph_runner.buffers import StaticBuffers
from graph_runner.decode_runner import CaptureBackend
from graph_runner.plan import row_alignment
from model_executor.attention.planner import AttentionPlanner
from model_executor.batch import Batch, Tokens
from model_executor.config import ExecutorConfig
from model_executor.eager_inputs import upload_inputs
from model_executor.kv_cache import LayerCache, allocate_cache
from model_executor.layers.decoder import Decoder
from model_executor.readback import PendingResult
from model_executor.request_table import RequestTable
from scheduler.step_plan import PrefillChunk, StepPlan


class Sampled(NamedTuple):
    """On the device, and valid until the next step is enqueued."""

    token_ids: Tensor
    logits: Tensor


class Executor:
    def __init__(
        self,
        config: ExecutorConfig,
        model: Decoder,
        groups: ProcessGroups,
        backend: CaptureBackend | None,
    ) -> None:
        self.config = config
        self._model = model
        self._groups = groups
        self._kernels = model.context.kernels
        self._device, self._dtype = model.context.weights.device, model.context.weights.dtype
        self._gathers = gathers = config.gathers
        self._align = row_alignment(config.topology.attn_tp_size, any(gathers))
        # The groups that take part in each step, and this one's place among them.
        self.step_groups = config.topology.dp_size if gathers.mlp_tp_gather else 1
        self._slot = model.context.placement.group if gathers.mlp_tp_gather else 0
        self.table = RequestTable(config.limits, self._device)
        self.attention = AttentionPlanner(config, model.context, self.table)
        self.caches: list[LayerCache] = []

        hidden = config.model.hidden_size
        eager_rows = round_up(config.limits.max_step_tokens, self._align) * self.step_groups
        self._eager_workspace = torch.zeros(
            eager_rows, hidden, dtype=self._dtype, device=self._device
        )
        self.runner = None
        if backend is not None:
            plan = config.decode_plan()
            self.runner = DecodeCudaGraphRunner(plan, backend)
            self.buffers = StaticBuffers(plan, hidden, self._dtype, self._device)
            self.logits = self._new_logits(plan.logits_rows)

    def allocate_cache(self, page_count: int) -> None:
        """Replace the KV pool. Graphs hold its address, so this comes before `capture`."""
        shard, page_size = self._model.context.placement.attention, self.config.limits.page_size
        self.caches = allocate_cache(
            self.config.model, shard, page_count, page_size, self._dtype, self._device
        )

    def capture(self) -> Iterator[int]:
        """Capture each decode bucket over padding alone, yielding it when done."""
        if self.runner is not None:
            yield from self.runner.capture(self._decode_step)

    def decide(self, needs: Sequence[StepNeed]) -> StepShape:
        return decide_step(needs, self.runner.plan.capture_bs if self.runner else (), self._align)

    def submit(self, plan: StepPlan, shape: StepShape) -> PendingResult:
        """Enqueue a step and the copy of its results."""
        if self.runner is not None and not plan.chunks:
            bucket = shape.padded_rows[self._slot] if shape.replay else None
            self.runner.counters.count(len(plan.decode_rows), bucket)
        return PendingResult(*self.run(plan, shape), plan.logprobs)

    def run(self, plan: StepPlan, shape: StepShape) -> Sampled:
        """Enqueue a step. An empty plan is an idle batch, which only serves other groups."""
        self.table.apply(plan)
        if self.runner is None or not shape.replay:
            return self._eager_step(plan, shape)
        self.buffers.refresh(plan.decode_rows, shape)
        self.runner.replay(shape.padded_rows[self._slot])
        return Sampled(self.buffers.sampled[: len(plan.decode_rows)], self.logits)

    def _decode_step(self, bucket: int) -> None:
        """What a decode graph holds: it prepares its inputs, runs the model and samples."""
        buffers, sizes = self.buffers, (bucket,) * self.step_groups
        rows = buffers.request_rows[:bucket]
        exchange = self._exchange(StepShape(True, sizes, sizes), buffers.workspace)
        tokens = self._prepare(rows, None, None)
        hidden = self._forward(rows, tokens, bucket, (), exchange, buffers.is_real[: sum(sizes)])
        out = Sampled(buffers.sampled[:bucket], self.logits[:bucket])
        self._sample(hidden, rows, tokens.positions, exchange, out)

    def _eager_step(self, plan: StepPlan, shape: StepShape) -> Sampled:
        inputs = upload_inputs(plan, shape, self._slot, self._device)
        exchange = self._exchange(shape, self._eager_workspace)
        tokens = self._prepare(inputs.rows, inputs.ids, inputs.positions)
        hidden = self._forward(
            inputs.rows, tokens, len(plan.decode_rows), plan.chunks, exchange, inputs.is_real
        )
        chosen = inputs.sampled_tokens
        out = Sampled(torch.empty_like(chosen), self._new_logits(len(chosen)))
        if len(chosen):
            hidden, rows, positions = (
                tensor.index_select(0, chosen) for tensor in (hidden, inputs.rows, tokens.positions)
            )
            self._sample(hidden, rows, positions, exchange, out)
        return out

    def _prepare(self, rows: Tensor, ids: Tensor | None, positions: Tensor | None) -> Tokens:
        page_size = self.config.limits.page_size
        return self._kernels.prepare_tokens(self.table.rows, rows, ids, positions, page_size)

    def _forward(
        self,
        rows: Tensor,
        tokens: Tokens,
        decode_count: int,
        chunks: Sequence[PrefillChunk],
        exchange: RowExchange,
        is_real: Tensor,
    ) -> Tensor:
        batch = Batch(
            tokens=tokens,
            decode_count=decode_count,
            attention=self.attention.plan(rows, tokens.positions, decode_count, chunks),
            latent_rounds=self.attention.plan_latent_rounds(decode_count, chunks),
            caches=self.caches,
            exchange=exchange,
            is_real=is_real,
        )
        return self._model.forward(batch)

    def _sample(
        self, hidden: Tensor, rows: Tensor, positions: Tensor, exchange: RowExchange, out: Sampled
    ) -> None:
        self._model.vocabulary.logits(hidden, exchange, out.logits)
        self._kernels.sample(out.logits, self.table.rows, rows, positions, out.token_ids)
        self._kernels.advance(self.table.rows, rows, positions, out.token_ids)

    def _exchange(self, shape: StepShape, workspace: Tensor) -> RowExchange:
        return RowExchange(self._groups, shape, self._slot, self._gathers.attn_tp_gather, workspace)

    def _new_logits(self, rows: int) -> Tensor:
        vocab_size = self.config.model.vocab_size
        return torch.empty(rows, vocab_size, dtype=torch.float32, device=self._device)
