"""Drafts a block of tokens in one forward, for DFlash and DSpark.

The draft's KV pool lies under the target's page tables. A block writes its own keys and values to
the slots from its anchor on. After verification, `follow` overwrites those same slots from the
target's hidden states. So every confirmed token's slot is right, whatever was accepted, and the
slots after them are written again by the next block before it reads them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from distributed.agreement import BatchCounts
from model_executor.passes.decode_pass import DecodePass, Forward
from model_executor.passes.hooks import PassHooks
from model_executor.passes.mixed_pass import MixedPass
from model_executor.passes.model_runner import ModelRunner, Sampled
from model_executor.passes.store_pass import StorePass
from model_executor.speculative.block_decoder import BlockDecoder, MarkovHead
from model_executor.speculative.block_spec import BlockDraft
from model_executor.speculative.drafter import DrafterContext, Pass
from model_executor.state.aux_states import AuxStates
from model_executor.state.table_layout import LAST_TOKEN
from scheduler.step_plan import StepPlan


class _BlockHooks(PassHooks):
    def __init__(self, model: ModelRunner, spec: BlockDraft, head: MarkovHead | None) -> None:
        super().__init__(model)
        self._spec = spec
        self._markov_head = head

    def sample(
        self, hidden: Tensor, request_indices: Tensor, positions: Tensor, anchors: range
    ) -> Sampled:
        """Draw the proposals of whole blocks: every request's first, then every second, and so on.

        Each is drawn with the noise that the target will use for the position that it fills.
        """
        model, rows, steps = self.model, self._spec.block_rows, self._spec.steps
        proposing = hidden.unflatten(0, (-1, rows))[:, rows - steps :]
        hidden = proposing.transpose(0, 1).flatten(0, 1).contiguous()
        requests = request_indices[::rows].contiguous()
        offsets = torch.arange(steps, dtype=positions.dtype, device=positions.device)
        by_step = offsets[:, None] + positions[::rows]
        request_indices, positions = requests.repeat(steps), by_step.flatten()
        if (head := self._markov_head) is None:
            return model.sample(hidden, request_indices, positions)
        logits = model.logits(hidden)
        token_ids = self._draw_in_order(head, logits.chunk(steps), requests, by_step[0])
        return Sampled(hidden, request_indices, positions, token_ids, logits)

    def _draw_in_order(
        self, head: MarkovHead, logits: Sequence[Tensor], requests: Tensor, anchor_positions: Tensor
    ) -> Tensor:
        """Bias each step's `logits`, in place, by the tokens that the step before it drew."""
        entries = self.model.table.entries
        drawn = [entries[:, LAST_TOKEN].index_select(0, requests)]
        for step, scores in enumerate(logits):
            scores.add_(head.bias(drawn[-1]))
            drawn.append(torch.empty_like(requests))
            self.model.kernels.sample(scores, entries, requests, anchor_positions + step, drawn[-1])
        return torch.cat(drawn[1:])


class BlockDrafter:
    def __init__(self, spec: BlockDraft, context: DrafterContext) -> None:
        model, states, plans, backend = context
        assert isinstance(model.decoder, BlockDecoder) and states is not None
        self._spec = spec
        self._model = model
        self._decoder = model.decoder
        self._states = states
        eager = MixedPass(_BlockHooks(model, spec, model.decoder.markov_head), None, backend)
        block_plan = plans.get(spec.block(model.limits).name)
        self._block = DecodePass(self._write_proposals, spec.block_rows, eager, block_plan, backend)
        self._extend, self._prefill = (
            StorePass(self._store, states, plans.get(runner.name), backend)
            for runner in (spec.extend(model.limits), spec.prefill(model.limits))
        )
        self.passes: Sequence[Pass] = [self._block, self._extend, self._prefill]

    def propose(self, plan: StepPlan, all_counts: Sequence[BatchCounts]) -> None:
        if plan.speculates:  # The draft is dense, so no other group takes part.
            self._block.run(plan.decode_indices, (), [BatchCounts(plan.counts.decodes, 0)])

    def follow(
        self, plan: StepPlan, all_counts: Sequence[BatchCounts], target: Sampled | None
    ) -> None:
        counts = plan.counts
        rows = (
            counts.decodes * self._model.limits.decode_rows(plan.speculates) + counts.prefill_tokens
        )
        only_verified = plan.speculates and not plan.chunks
        if not rows or (only_verified and self._extend.replay(counts.decodes)):
            return
        if not self._prefill.replay(rows):
            self._store(self._states.first(rows))

    def _store(self, states: AuxStates) -> None:
        table_tokens = self._model.table.locate(states.tokens, states.request_indices)
        self._decoder.store(states.hidden, table_tokens, self._model.caches)

    def _write_proposals(self, forward: Forward, _: int) -> Sampled:
        sampled, steps = forward(range(self._spec.block_rows)), self._spec.steps
        columns = self._model.table.entries[:, LAST_TOKEN + 1 :][:, :steps]
        request_indices = sampled.request_indices.long().view(steps, -1)
        columns.scatter_(0, request_indices.T, sampled.token_ids.view(steps, -1).T)
        return sampled
