"""A forward over any batch: a breakable graph if one fits, and otherwise eager."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from distributed.agreement import StepNeed, StepShape, mixed_shape
from graph_runner.breakable_runner import BreakableCudaGraphRunner
from graph_runner.breaks import Breaks, CaptureBackend, NoBreaks
from graph_runner.buffers import StaticBuffers
from graph_runner.plan import CapturePlan
from model_executor.attention import short_steps
from model_executor.attention.short_steps import TileStarts, lay_out_tiles, tile_counts
from model_executor.batch import StepAttention, Tokens
from model_executor.dummy_steps import dummy_chunks
from model_executor.rank_model import RankModel, Sampled
from model_executor.step_inputs import StepInputs, lay_out
from model_executor.upload import upload
from scheduler.step_plan import PrefillChunk

INPUT_COLUMNS = len(StepInputs._fields)  # In the static buffers, the tile starts follow these.


class _Hidden(NamedTuple):
    states: Tensor


class MixedPass:
    def __init__(self, model: RankModel, plan: CapturePlan | None, backend: CaptureBackend) -> None:
        self.model = model
        self.runner = None
        if plan is not None:
            weights, hidden_size = model.context.weights, model.context.model.hidden_size
            self.runner = BreakableCudaGraphRunner[StepAttention | None, _Hidden](plan, backend)
            columns = INPUT_COLUMNS + len(TileStarts._fields)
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
        model = self.model
        if self.runner and shape.replay:
            inputs, tokens, attention = self._refresh(
                decode_rows, offsets, chunks, shape, bidirectional
            )
            (hidden,) = self.runner.replay(len(inputs.rows), attention)
        else:
            on_host = lay_out(decode_rows, offsets, chunks, shape, model.slot)
            inputs = StepInputs(*upload(model.table.rows.device, *on_host))
            tokens = model.prepare(
                inputs.rows, inputs.ids, inputs.positions, Tokens.like(inputs.rows)
            )
            attention = model.attention.plan(
                inputs.rows, tokens.positions, len(decode_rows), len(offsets), chunks, bidirectional
            )
            hidden = self._forward(
                inputs, tokens, shape, model.eager_workspace, NoBreaks(attention)
            )
        # How many rows are sampled varies, so this stays outside the graph.
        wanted = hidden, inputs.rows, tokens.positions
        chosen = (tensor.index_select(0, inputs.sampled) for tensor in wanted)
        return model.sample(*chosen)._replace(hidden=hidden)

    def _is_unbroken(self, bucket: int) -> bool:
        """A canvas may come this way too, and its attention is of another kind."""
        return bucket <= short_steps.MOST_TOKENS and not self.model.limits.canvas_length

    def _refresh(
        self,
        decode_rows: Sequence[int],
        offsets: range,
        chunks: Sequence[PrefillChunk],
        shape: StepShape,
        bidirectional: bool = False,
    ) -> tuple[StepInputs[Tensor], Tokens, StepAttention | None]:
        """Put a step in the static buffers, where the segments read it, and plan its breaks."""
        model, bucket = self.model, shape.padded_rows[0]
        on_host = lay_out(decode_rows, offsets, chunks, shape, model.slot)
        requests = len(decode_rows), len(offsets), chunks
        unbroken = self._is_unbroken(bucket)
        self.buffers.refresh(*on_host, *(lay_out_tiles(bucket, *requests) if unbroken else ()))
        columns = zip(self.buffers.inputs[:INPUT_COLUMNS], on_host, strict=True)
        inputs = StepInputs(*(column[: len(values)] for column, values in columns))
        tokens = model.prepare(
            inputs.rows, inputs.ids, inputs.positions, self._tokens.first(bucket)
        )
        if unbroken:
            return inputs, tokens, None
        attention = model.attention.plan(inputs.rows, tokens.positions, *requests, bidirectional)
        return inputs, tokens, attention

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

    def _segments(self, bucket: int, breaks: Breaks[Any]) -> _Hidden:
        shape, tokens = StepShape.full(bucket, self.model.group_count), self._tokens.first(bucket)
        columns, tile_columns = self.buffers.inputs.split(INPUT_COLUMNS)
        is_real = StepInputs(*columns).is_real[: sum(shape.padded_rows)]
        inputs = StepInputs(*columns[:, :bucket])._replace(is_real=is_real)
        if self._is_unbroken(bucket):
            sized = zip(tile_columns, tile_counts(bucket), strict=True)
            starts = TileStarts(*(column[: count + 1] for column, count in sized))
            breaks = NoBreaks(
                self.model.attention.plan_short(inputs.rows, tokens.positions, starts)
            )
        return _Hidden(self._forward(inputs, tokens, shape, self.buffers.workspace, breaks))

    def _dummy_context(self, bucket: int) -> StepAttention | None:
        shape = StepShape.full(bucket, self.model.group_count)
        return self._refresh((), range(1), dummy_chunks(self.model.limits, bucket), shape)[2]
