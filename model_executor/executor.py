"""Runs step plans on one rank's device. The host waits for it only to mask for a grammar."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from distributed.agreement import BatchCounts
from distributed.collectives import ProcessGroups
from graph_runner.breaks import CaptureBackend
from graph_runner.plan import RunnerCounters
from model_executor.layers.decoder import Decoder
from model_executor.layers.experts import Experts
from model_executor.passes.canvas import read_canvas
from model_executor.passes.decode_pass import DecodePass, Forward
from model_executor.passes.hooks import PassHooks
from model_executor.passes.mixed_pass import MixedPass
from model_executor.passes.model_runner import ModelRunner, Sampled
from model_executor.planning.budget import COPIED_ROWS
from model_executor.planning.config import ExecutorConfig
from model_executor.planning.layer_tables import PageLayout
from model_executor.sampling.deferred import MaskSource, allow_all, draw_deferred, read_proposals
from model_executor.sampling.readback import PendingResult
from model_executor.speculative.drafter import DrafterContext, Pass
from model_executor.speculative.registry import DRAFTERS
from model_executor.state.host_pool import HostPool
from model_executor.state.kv_cache import allocate_caches
from model_executor.state.request_table import RequestTable
from model_executor.state.routed_experts import RoutedExperts
from scheduler.footprint import token_pages
from scheduler.step_plan import StepPlan


class Executor:
    def __init__(
        self,
        config: ExecutorConfig,
        decoders: Sequence[Decoder],
        cache_scales: Sequence[Tensor | None],
        groups: ProcessGroups,
        backend: CaptureBackend,
    ) -> None:
        """`decoders` and `cache_scales` have an entry for each of `config.models`."""
        self.config = config
        self.plans = plans = config.capture_plans()
        device = decoders[0].weights.device
        self.table = RequestTable(config.limits, device)
        self.logits = torch.empty(
            config.logits_rows(), config.target.spec.vocab_size, device=device
        )
        self._layout = PageLayout.of(config, decoders[0].placement)
        self._cache_scales = cache_scales
        self.host_pool: HostPool | None = None  # Set once the KV pool has its size.
        self.models = [
            ModelRunner(config, one, decoder, groups, self.table, self.logits, states)
            for one, decoder, states in zip(
                config.models, decoders, self._layout.models, strict=True
            )
        ]
        self._target = self.models[0]
        self.routed_experts: RoutedExperts | None = None
        self._fuses_all_reduce = groups.fused_all_reduce is not None

        runners = config.target_runners()
        prefill = MixedPass(PassHooks(self._target), plans.get(runners.prefill.name), backend)
        self._decodes: dict[int, DecodePass] = {}  # By the rows of each request.
        for runner in filter(None, (runners.decode, runners.plain)):
            rows, plan = runner.rows_per_request, plans.get(runner.name)
            body = partial(self._sample_and_accept, rows)
            self._decodes[rows] = DecodePass(body, rows, prefill, plan, backend)
        passes: list[Pass] = [prefill, *self._decodes.values()]
        self._canvas = None
        if (canvas := config.target.spec.canvas) and runners.canvas:
            body, plan = partial(read_canvas, canvas, self.table), plans.get(runners.canvas.name)
            self._canvas = DecodePass(
                body, canvas.length, prefill, plan, backend, bidirectional=True
            )
            passes.append(self._canvas)
        self._drafter = None
        if config.draft:
            context = DrafterContext(self.models[1], self._target.aux_states, plans, backend)
            self._drafter = DRAFTERS[type(config.draft)].drafter(config.draft, context)
            passes += self._drafter.passes
        # The passes that have graphs, by their runner's name.
        self.passes = {part.runner.plan.runner: part for part in passes if part.runner}

    def resolved_flags(self) -> dict[str, str]:
        """What each `auto` became."""
        return {
            "device": self.config.device,
            "dtype": self.config.dtype,
            "graph_backend": self.config.graphs.backend,
            "attention_backend": self._target.attention.prefill_backend,
            "all_reduce_backend": "peer_memory" if self._fuses_all_reduce else "torch",
        }

    def counters(self) -> dict[str, RunnerCounters]:
        return {name: part.runner.counters for name, part in self.passes.items() if part.runner}

    def allocate_cache(self, page_count: int) -> None:
        """Replace the KV pool. Graphs hold its address, so this comes before any capture."""
        limits, target = self.config.limits, self._target
        self.table.allocate_history(token_pages(limits, page_count))
        caches = allocate_caches(
            self._layout, limits, page_count, target.dtype, target.device, self._cache_scales
        )
        for model, own in zip(self.models, caches, strict=True):
            model.caches = own
        if self.config.returns_routed_experts:
            self.routed_experts = RoutedExperts(self.table, *self.config.routed_experts_shape)
            for layer, block in enumerate(target.decoder.blocks[1::2]):
                if isinstance(block, Experts):
                    block.chosen = self.routed_experts.ids[:, layer]

    def run(
        self,
        plan: StepPlan,
        all_counts: Sequence[BatchCounts],
        read: bool,
        masks: MaskSource | None = None,
    ) -> PendingResult | None:
        """Enqueue a step and, if `read` is set, the copy of its results to the host.

        `all_counts` is what the groups agreed. An empty plan only serves the other groups. If a
        request has a grammar, `masks` is called once the forward is enqueued.
        """
        if self.host_pool:
            self.host_pool.run(plan)
        self.table.apply(plan)
        self._target.decoder.slot_states.restore(plan.admissions)
        if self._drafter:
            self._drafter.propose(plan, all_counts)
        proposals = read_proposals(self.table, plan.deferrals) if read else None
        own_counts = self._target.taking_part(plan.counts, all_counts)
        rows_per_request = self.config.limits.decode_rows(plan.speculates)
        decode_rows = len(plan.decode_indices) * rows_per_request
        sampled = self._decodes[rows_per_request].run(plan.decode_indices, plan.chunks, own_counts)
        if sampled and plan.deferrals:
            bits = allow_all(0, self.config.target.spec.vocab_size)
            if masks and any(one.grammar is not None for one in plan.deferrals):
                bits = masks(proposals)
            draw_deferred(self._target.kernels, self.table, sampled, plan.deferrals, bits)
        result = PendingResult(plan.logprobs) if read else None
        if result and sampled:
            count = decode_rows + sum(chunk.samples for chunk in plan.chunks)
            result.add(sampled.token_ids[:count], sampled.logits)
        if result and self.routed_experts and plan.expert_reads:
            result.add_routed_experts(self.routed_experts, plan.expert_reads)
        if sampled and plan.chunks:
            self._score_prompts(plan, sampled.hidden[decode_rows:], result)
        if self._drafter:
            self._drafter.follow(plan, all_counts, sampled)
        # Canvases run after the chunks, so that a read can follow its prompt in the same step.
        if self._canvas:
            canvases = [BatchCounts(counts.canvases, 0) for counts in own_counts]
            sampled = self._canvas.run(plan.canvas_indices, (), canvases)
            if result and sampled:
                count = len(plan.canvas_indices) * self.config.limits.canvas_length
                result.add(sampled.token_ids[:count], sampled.logits)
        return result

    def _score_prompts(self, plan: StepPlan, hidden: Tensor, result: PendingResult | None) -> None:
        """Take prompt logprobs a few rows at a time, so the logits' memory stays bounded."""
        first = 0
        for chunk in plan.chunks:
            if scoring := chunk.scoring:
                for start in range(0, len(scoring.next_ids), COPIED_ROWS):
                    next_ids = scoring.next_ids[start : start + COPIED_ROWS]
                    logits = self._target.logits(
                        hidden[first + scoring.offset + start :][: len(next_ids)]
                    )
                    if result:
                        result.add_prompt(next_ids, logits, scoring.query)
            first += len(chunk.token_ids)

    def _sample_and_accept(
        self, rows_per_request: int, forward: Forward, decode_rows: int
    ) -> Sampled:
        sampled, kernels = forward(range(rows_per_request)), self._target.kernels
        # A chunk has no proposals to check, which matters only if the decoding requests have some.
        verified = decode_rows if rows_per_request > 1 else 0
        self.table.accept_tokens(
            kernels, sampled.request_indices, sampled.token_ids, verified, rows_per_request
        )
        return sampled
