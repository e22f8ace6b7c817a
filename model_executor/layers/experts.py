"""A mixture of experts that spans all ranks: split by expert, and then by width."""

from collections.abc import Callable

import torch
from torch import Tensor

from distributed.row_exchange import LayerOutput
from distributed.topology import ceil_div, round_up
from model_executor.batch import ForwardBatch
from model_executor.layers.context import BlockContext
from model_executor.layers.dispatch import (
    Dispatcher,
    GatherThenRoute,
    Routed,
    Router,
    RouteThenGather,
)
from model_executor.layers.mlp import MlpShard
from model_executor.specs.experts import SHARED_EXPERTS, ExpertsSpec
from model_executor.specs.mlp import MlpNames
from model_executor.weights.formats.expert_bank import ExpertBank, ExpertChoice

# The choice bias of a weighted shared expert. No score outweighs it, so the router always picks it.
ALWAYS_CHOSEN_BIAS = 1e30


class Experts:
    def __init__(
        self, spec: ExpertsSpec, context: BlockContext, gains: Tensor | None = None
    ) -> None:
        """`gains` has a factor for the output of each of this rank's experts."""
        parameters = context.parameters
        self._router = parameters.matrix(f"{spec.router}.weight")
        self._router_bias = parameters.tensor(f"{spec.router}.bias") if spec.bias else None
        self._scored = spec.scored
        self._scale = bias = None
        if spec.learned_scale:
            self._scale = parameters.tensor(f"{spec.router}.global_scale")
        if spec.routing.biased_sigmoid:
            bias = parameters.tensor(f"{spec.router}.e_score_correction_bias")
            bias[spec.count :] = ALWAYS_CHOSEN_BIAS

        def biases(*modules: str) -> Tensor | None:
            """Of the ranks that split an expert's width, only the first holds its down bias."""
            names = [f"{module}.bias" for module in modules]
            is_held = spec.bias and parameters[names[0]].own_shape[0]
            return parameters.experts(*names).operand if is_held else None

        def bank(first: int, names: MlpNames) -> ExpertBank:
            gate_up = parameters.experts(f"{names.gate}.weight", f"{names.up}.weight")
            down = parameters.experts(f"{names.down}.weight")
            after_sums = spec.activation, gains, spec.limit, biases(*names[:2]), biases(names.down)
            choice = ExpertChoice(spec.routing, spec.scored, first, bias, *after_sums)
            return gate_up.experts(down, choice)

        # [KV slots, top_k]. If the executor sets it, each token's routed experts are kept there.
        self.chosen: Tensor | None = None
        self._choose = context.kernels.choose_experts
        self._routing, self._choice_bias = spec.routing, bias

        self._banks = [bank(context.placement.experts.span(spec.count).start, spec.names)]
        if spec.weighted_shared:
            self._banks.insert(0, bank(spec.count, SHARED_EXPERTS))

        self._dispatcher: Dispatcher = GatherThenRoute()
        self._whole_shared = self._split_shared = None
        if spec.routes_before_gather(context.placement):
            self._dispatcher = RouteThenGather(self._banks[-1])
            if spec.shared_width:
                self._whole_shared = self._shared_mlp(spec, context)
        # A quantised shared expert may have fewer blocks than there are ranks, and none here.
        elif spec.shared_width and parameters[f"{spec.shared_names.gate}.weight"].own_shape[0]:
            self._split_shared = self._shared_mlp(spec, context)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> LayerOutput:
        routed = self._dispatch(x, self._router_for(batch), batch)
        output = self._dispatcher.combine(self._compute(routed), routed)
        if self._whole_shared:
            output = output._replace(local=self._scaled(self._whole_shared(x)))
        return output

    def _dispatch(self, x: Tensor, router: Router, batch: ForwardBatch) -> Routed:
        if (chosen := self.chosen) is None or not batch.exchange.group_rows:
            return self._dispatcher.dispatch(x, router, batch)

        def recording(rows: Tensor) -> Tensor:
            logits = router(rows)
            self._record(logits, chosen, batch)
            return logits

        return self._dispatcher.dispatch(x, recording, batch)

    def _record(self, logits: Tensor, chosen: Tensor, batch: ForwardBatch) -> None:
        """The experts' kernels keep only their own rank's choices, so this routes once more."""
        is_real = batch.is_real.new_ones(len(logits))
        ids, _ = self._choose(logits, is_real, self._routing, self._choice_bias)
        routed = ids[:, -chosen.shape[1] :].contiguous()  # Weighted shared experts come first.
        own = self._dispatcher.group_rows(routed, batch)
        chosen.index_copy_(0, batch.tokens.kv_slots.long(), own.to(chosen.dtype))

    def _shared_mlp(self, spec: ExpertsSpec, context: BlockContext) -> Callable[[Tensor], Tensor]:
        return MlpShard(spec.shared_names, spec.activation, context)

    def _router_for(self, batch: ForwardBatch) -> Router:
        return self._route

    def _route(self, x: Tensor) -> Tensor:
        logits = self._router.linear(x, x.new_empty(len(x), self._scored, dtype=torch.float32))
        return logits if self._router_bias is None else logits.add_(self._router_bias)

    def _compute(self, routed: Routed) -> Tensor:
        if len(routed.rows) <= ExpertsSpec.max_rows:
            self._mix(routed)
        else:
            # Start-up may not have compiled for a remainder of one row, or for unaligned rows.
            parts = ceil_div(len(routed.rows), ExpertsSpec.max_rows)
            size = round_up(ceil_div(len(routed.rows), parts), 16)
            for start in range(0, len(routed.rows), size):
                self._mix(routed.part(slice(start, start + size)))
        return self._scaled(routed.out)

    def _mix(self, routed: Routed) -> None:
        """`routed.out` may be `routed.rows`, so only the last bank of experts writes to it."""
        rows, out, logits, is_real = routed
        so_far = self._split_shared(rows) if self._split_shared else None
        for bank in self._banks:
            total = out if bank is self._banks[-1] else torch.empty_like(out)
            if logits is None or is_real is None:
                bank.mix_packed(rows, so_far, total)
            else:
                bank.mix(rows, logits, is_real, so_far, total)
            so_far = total

    def _scaled(self, out: Tensor) -> Tensor:
        return out if self._scale is None else out.mul_(self._scale)
