"""A forward over any batch: a breakable graph if one fits, and otherwise eager."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from distributed.agreement import StepNeed, StepShape, mixed_shape
from graph_runner.breakable_runner import BreakableCudaGraphRunner
from graph_runner.breaks import Breaks, CaptureBackend, NoBreaks
from graph_runner.buffers import StaticBuffers
from graph_runner.plan import CapturePlan
from model_executor.batch import StepAttention, Tokens
from model_executor.dummy_steps import dummy_chunks
from model_executor.rank_model import RankModel, Sampled
from model_executor.step_inputs import StepInputs, lay_out
from model_executor.upload import upload
from scheduler.step_plan import PrefillChunk


class _Hidden(NamedTuple):
    states: Tensor


class MixedPass:
    def __init__(self, model: RankModel, plan: CapturePlan | None, backend: CaptureBackend) -> None:
        self.model = model
        self.runner = None
        if plan is not None:
            weights, hidden_size = model.context.weights, model.context.model.hidden_size
            self.runner = BreakableCudaGraphRunner[StepAttention, _Hidden](plan, backend)
            columns = len(StepInputs._fields)
            self.buffers = StaticBuffers(plan, columns, hidden_size, weights.dtype, weights.device)
            self._tokens = Tokens.like(self.buffers.inputs[0])

    def capture(self) -> Iterator[int]:
        if self.runner is not None:
            yield from self.runner.capture(self._segments, self._dummy_context)

    def choose_shape(self, needs: Sequence[StepNeed], width: int) -> StepShape:
        """The shape of a round in which each decoding request has `width` rows. It is counted."""
        buckets = self.runner.captured if self.runner else ()
        shape = mixed_shape(needs, width, buckets, self.model.align)
        if self.runner and buckets and (real := shape.real_rows[self.model.slot]):
            self.runner.counters.count(real, shape.padded_rows[0] if shape.replay else None)
        return shape

    def run(
        self,
        decode_rows: Sequence[int],
        chunks: Sequence[PrefillChunk],
        shape: StepShape,
        offsets: range,
    ) -> Sampled:
        model = self.model
        inputs = lay_out(decode_rows, offsets, chunks, shape, model.slot)
        if self.runner and shape.replay:
            rows, tokens = self._refresh(inputs)
            sampled = self.buffers.inputs[-1, : len(inputs.sampled)]
        else:
            rows, ids, positions, is_real, sampled = upload(model.table.rows.device, *inputs)
            tokens = model.prepare(rows, ids, positions, Tokens.like(rows))
        attention = model.attention.plan(
            rows, tokens.positions, len(decode_rows), len(offsets), chunks
        )
        if self.runner and shape.replay:
            (hidden,) = self.runner.replay(len(rows), attention)
        else:
            hidden = model.forward(
                tokens, is_real, shape, model.eager_workspace, NoBreaks(attention)
            )
        # How many rows are sampled varies, so this stays outside the graph.
        chosen = (tensor.index_select(0, sampled) for tensor in (hidden, rows, tokens.positions))
        return model.sample(*chosen)._replace(hidden=hidden)

    def _refresh(self, inputs: StepInputs) -> tuple[Tensor, Tokens]:
        self.buffers.refresh(*inputs)
        rows, ids, positions = self.buffers.inputs[:3, : len(inputs.rows)]
        return rows, self.model.prepare(rows, ids, positions, self._tokens.first(len(rows)))

    def _segments(self, bucket: int, breaks: Breaks[StepAttention]) -> _Hidden:
        shape = StepShape.full(bucket, self.model.group_count)
        is_real = self.buffers.inputs[3, : sum(shape.padded_rows)]
        tokens, workspace = self._tokens.first(bucket), self.buffers.workspace
        return _Hidden(self.model.forward(tokens, is_real, shape, workspace, breaks))

    def _dummy_context(self, bucket: int) -> StepAttention:
        model = self.model
        chunks, shape = (
            dummy_chunks(model.limits, bucket),
            StepShape.full(bucket, model.group_count),
        )
        rows, tokens = self._refresh(lay_out((), range(1), chunks, shape, model.slot))
        return model.attention.plan(rows, tokens.positions, 0, 1, chunks)
