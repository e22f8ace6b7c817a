"""Runs step plans on one rank's device. Nothing here waits for the device."""

from collections.abc import Sequence
from functools import partial

import torch

from distributed.agreement import StepNeed
from distributed.collectives import ProcessGroups
from graph_runner.breaks import CaptureBackend
from graph_runner.plan import RunnerCounters
from model_executor.canvas import read_canvas
from model_executor.config import ExecutorConfig
from model_executor.decode_pass import DecodePass, Forward
from model_executor.drafting import Drafter, StandaloneDrafter
from model_executor.layers.decoder import Decoder
from model_executor.mixed_pass import MixedPass
from model_executor.rank_model import RankModel, Sampled
from model_executor.readback import PendingResult
from model_executor.request_table import RequestTable
from scheduler.step_plan import StepPlan


class Executor:
    def __init__(
        self,
        config: ExecutorConfig,
        decoders: Sequence[Decoder],
        groups: ProcessGroups,
        backend: CaptureBackend,
    ) -> None:
        """`decoders` has one for each of `config.models`."""
        self.config = config
        self.plans = plans = config.capture_plans()
        device, self._width = decoders[0].context.weights.device, config.limits.rows_per_request
        self.table = RequestTable(config.limits, device)
        self.logits = torch.empty(
            config.logits_rows(), config.target.spec.vocab_size, device=device
        )
        self.models = [
            RankModel(config, model, decoder, groups, self.table, self.logits)
            for model, decoder in zip(config.models, decoders, strict=True)
        ]
        self._target, *draft = self.models
        prefill = MixedPass(self._target, plans.get("prefill"), backend)
        uniform = plans.get("verify" if draft else "decode")
        self._decode = DecodePass(self._sample_and_confirm, self._width, prefill, uniform, backend)
        self._drafter: Drafter | None = (
            StandaloneDrafter(draft[0], plans, backend) if draft else None
        )
        passes: list[DecodePass | MixedPass] = [prefill, self._decode]
        self._canvas = None
        if canvas := config.target.spec.canvas:
            body = partial(read_canvas, canvas, self.table)
            self._canvas = DecodePass(
                body, canvas.length, prefill, plans.get("canvas"), backend, bidirectional=True
            )
            passes.append(self._canvas)
        passes += self._drafter.passes if self._drafter else []
        # Those with graphs, by runner.
        self.passes = {part.runner.plan.runner: part for part in passes if part.runner}

    def resolved_flags(self) -> dict[str, str]:
        """What each `auto` became."""
        return {
            "device": self.config.device,
            "dtype": self.config.dtype,
            "graph_backend": self.config.graphs.backend,
            "attention_backend": self._target.attention.prefill_backend,
        }

    def counters(self) -> dict[str, RunnerCounters]:
        return {name: part.runner.counters for name, part in self.passes.items() if part.runner}

    def run(self, plan: StepPlan, needs: Sequence[StepNeed], read: bool) -> PendingResult | None:
        """Enqueue a step and, to `read` them, the copy of its results.

        `needs` is what the groups agreed. An empty plan only serves the other groups.
        """
        self.table.apply(plan)
        self._target.context.conv_states.restore(plan.admissions)
        if self._drafter:
            self._drafter.propose(plan, needs)
        own_needs = self._target.taking_part(plan.need, needs)
        sampled = self._decode.run(plan.decode_rows, plan.chunks, own_needs)
        result = PendingResult(plan.logprobs) if read else None
        if result and sampled:
            count = len(plan.decode_rows) * self._width + sum(c.samples for c in plan.chunks)
            result.add(sampled.token_ids[:count], sampled.logits)
        if self._drafter:
            self._drafter.follow(plan, needs, sampled)
        # After the chunks, so that a read can follow its prompt in the same step.
        if self._canvas:
            sampled = self._canvas.run(
                plan.canvas_rows, (), [StepNeed(n.canvases, 0) for n in own_needs]
            )
            if result and sampled:
                count = len(plan.canvas_rows) * self.config.limits.canvas_length
                result.add(sampled.token_ids[:count], sampled.logits)
        return result

    def _sample_and_confirm(self, forward: Forward, decode_rows: int) -> Sampled:
        sampled = forward(range(self._width))
        rows, token_ids = sampled.rows, sampled.token_ids
        # A chunk has no proposals to check, which matters only if the decoding requests have some.
        verified = decode_rows if self._width > 1 else 0
        for part, width in ((slice(verified), self._width), (slice(verified, None), 1)):
            if len(own := rows[part]):
                self._target.context.kernels.advance(self.table.rows, own, token_ids[part], width)
        return sampled
