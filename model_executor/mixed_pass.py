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
from model_executor.step_inputs import Column, StepInputs, lay_out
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
        if self.runner and buckets:
            real, bucket = shape.real_rows, shape.padded_rows[0] if shape.replay else None
            self.runner.counters.count(real[self.model.slot], max(real), bucket)
        return shape

    def run(
        self,
        decode_rows: Sequence[int],
        chunks: Sequence[PrefillChunk],
        shape: StepShape,
        offsets: range,
        bidirectional: bool = False,
    ) -> Sampled:
        model, runner = self.model, self.runner if shape.replay else None
        on_host = lay_out(decode_rows, offsets, chunks, shape, model.slot)
        if runner:
            inputs, tokens = self._refresh(on_host)
        else:
            inputs = StepInputs(*upload(model.table.rows.device, *on_host))
            tokens = model.prepare(
                inputs.rows, inputs.ids, inputs.positions, Tokens.like(inputs.rows)
            )
        rows, positions = inputs.rows, tokens.positions
        attention = model.attention.plan(
            rows, positions, len(decode_rows), len(offsets), chunks, bidirectional
        )
        if runner:
            (hidden,) = runner.replay(len(rows), attention)
        else:
            hidden = self._forward(
                inputs, tokens, shape, model.eager_workspace, NoBreaks(attention)
            )
        # How many rows are sampled varies, so this stays outside the graph.
        chosen = (tensor.index_select(0, inputs.sampled) for tensor in (hidden, rows, positions))
        return model.sample(*chosen)._replace(hidden=hidden)

    def _refresh(self, on_host: StepInputs[Column]) -> tuple[StepInputs[Tensor], Tokens]:
        """Put a step in the static buffers, which is where the segments read it."""
        self.buffers.refresh(*on_host)
        columns = zip(self.buffers.inputs, on_host, strict=True)
        inputs = StepInputs(*(column[: len(values)] for column, values in columns))
        tokens = self._tokens.first(len(inputs.rows))
        return inputs, self.model.prepare(inputs.rows, inputs.ids, inputs.positions, tokens)

    def _forward(
        self,
        inputs: StepInputs[Tensor],
        tokens: Tokens,
        shape: StepShape,
        workspace: Tensor,
        breaks: Breaks[StepAttention],
    ) -> Tensor:
        return self.model.forward(
            tokens, inputs.rows, inputs.snapshots, inputs.is_real, shape, workspace, breaks
        )

    def _segments(self, bucket: int, breaks: Breaks[StepAttention]) -> _Hidden:
        shape, whole = (
            StepShape.full(bucket, self.model.group_count),
            StepInputs(*self.buffers.inputs),
        )
        inputs = StepInputs(*self.buffers.inputs[:, :bucket])._replace(
            is_real=whole.is_real[: sum(shape.padded_rows)]
        )
        return _Hidden(
            self._forward(inputs, self._tokens.first(bucket), shape, self.buffers.workspace, breaks)
        )

    def _dummy_context(self, bucket: int) -> StepAttention:
        model = self.model
        chunks, shape = (
            dummy_chunks(model.limits, bucket),
            StepShape.full(bucket, model.group_count),
        )
        inputs, tokens = self._refresh(lay_out((), range(1), chunks, shape, model.slot))
        return model.attention.plan(inputs.rows, tokens.positions, 0, 1, chunks)
