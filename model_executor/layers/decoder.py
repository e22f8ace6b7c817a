"""A decoder-only transformer, built from a `ModelSpec`. It knows no particular kind of block."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from torch import Tensor

from distributed.collectives import RankSet
from distributed.row_exchange import LayerOutput
from distributed.topology import Placement
from model_executor.batch import ForwardBatch
from model_executor.kernels.interface import Kernels
from model_executor.layers.context import Block, BlockContext
from model_executor.layers.norm import RmsNorm
from model_executor.layers.registry import BLOCK_KINDS
from model_executor.layers.rotary import RotaryTables
from model_executor.layers.vocabulary import Vocabulary
from model_executor.specs.block import BlockSpec
from model_executor.specs.model import HEAD, LayerSpec, ModelSpec
from model_executor.state.aux_states import AuxStates
from model_executor.state.slot_states import SlotStates
from model_executor.weights.loader import ParameterSet, Weights
from scheduler.config import SchedulerConfig


class _Branch(NamedTuple):
    """One residual branch of a layer."""

    input_norm: RmsNorm
    block: Block
    after: Block | None
    ends_layer: int | None  # The layer's index, if this is its last branch.

    def __call__(self, x: Tensor, batch: ForwardBatch) -> LayerOutput:
        output = self.block(x, batch)
        if self.after is None:
            return output
        return self.after(batch.exchange.reduce(output), batch)


class Decoder:
    def __init__(
        self,
        spec: ModelSpec,
        limits: SchedulerConfig,
        placement: Placement,
        weights: Weights,
        borrowed: Vocabulary | None = None,
    ) -> None:
        """Builds the layers and allocates `weights`, which the caller then fills.

        `borrowed` is another model's embedding and head, for a spec that has none of its own.
        """
        self.spec = spec
        self.placement = placement
        self.weights = weights
        self.kernels: Kernels = weights.kernels
        with weights.state_region.placing():
            self.slot_states = SlotStates(
                spec.slot_states(placement, limits.draft_steps),
                limits.snapshot_slots.stop,
                weights.dtype,
                weights.device,
            )
        self._limits = limits
        self._rotary = [
            RotaryTables.build(rope, limits.context_length, weights.device) for rope in spec.ropes
        ]
        self._cache_indices = count()

        self.outer_parameters = outer = weights.declare("", spec.outer_parameters(placement))
        if spec.tied_head:
            weights.expected.allow(HEAD)
        self.vocabulary = borrowed or Vocabulary(spec, outer)
        self._embed_norm = self._norm(outer, "model.embed_norm") if spec.embedding_norm else None
        self._before_layers = spec.before_layers and self._build_block(spec.before_layers, outer)
        branches = [
            branch
            for index, layer in enumerate(spec.layers)
            for branch in self._build_layer(layer, index)
        ]
        self.blocks = [branch.block for branch in branches]
        # Each residual add is fused with the norm that follows it, which is the next branch's.
        norms = [branch.input_norm for branch in branches] + [self._norm(outer, "model.norm")]
        self._first_norm, self._final_norm = norms[0], norms[-1]
        self._branches = list(zip(branches, norms[1:], strict=True))
        self._running: Iterable[tuple[_Branch, RmsNorm]] = self._branches

    def embed(self, batch: ForwardBatch) -> Tensor:
        """What enters the first layer."""
        embedded = self.vocabulary.embed(batch.tokens.ids, batch.exchange)
        return embedded if self._embed_norm is None else self._embed_norm(embedded)

    def forward(self, batch: ForwardBatch, aux: AuxStates | None = None) -> Tensor:
        """The final hidden state of each of the group's tokens. It also fills `aux`."""
        residual = self.embed(batch)
        return self._run_layers(self._first_norm(residual), residual, batch, aux)

    def logits(self, hidden: Tensor, group: RankSet, out: Tensor) -> None:
        """Fill the float32 `out`, [rows, vocabulary], from rows of `forward`'s result."""
        self.vocabulary.logits(hidden, group, out)

    def finish_loading(self) -> None:
        """Called once the weights are filled."""

    def _run_layers(
        self, x: Tensor, residual: Tensor, batch: ForwardBatch, aux: AuxStates | None
    ) -> Tensor:
        """`x` is the first block's input. `residual` is updated in place."""
        exchange, last_layer = batch.exchange, len(self.spec.layers) - 1
        inputs = self._before_layers(residual, batch).tensor if self._before_layers else None
        batch = replace(batch, residual=residual, layer_inputs=inputs)
        for branch, next_norm in self._running:
            x = exchange.reduce_add_norm(branch(x, batch), residual, next_norm)
            if aux and (layer := branch.ends_layer) is not None and layer in aux.layers:
                output = x if layer == last_layer else residual
                aux.keep_output(layer, exchange.gather_group(output))
        if aux:
            aux.keep_tokens(batch.tokens)
        return exchange.gather_group(x)

    @contextmanager
    def one_layer_per_kind(self) -> Iterator[None]:
        """Run only the first layer of each kind: every kernel launches, but results are wrong."""
        layers = self.spec.layers
        firsts = sorted(map(layers.index, set(layers)))
        self._running = [one for index in firsts for one in self._branches[2 * index :][:2]]
        try:
            yield
        finally:
            self._running = self._branches

    def _build_layer(self, layer: LayerSpec, index: int) -> Iterator[_Branch]:
        declared = layer.parameters(self.spec.hidden_size, self.placement)
        parameters = self.weights.declare(self.spec.layer_prefix(index), declared)
        for norm, block, after, ends_layer in (
            ("input_layernorm", layer.mixer, layer.after_mixer, None),
            ("post_attention_layernorm", layer.mlp, layer.after_mlp, index),
        ):
            yield _Branch(
                self._norm(parameters, norm),
                self._build_block(block, parameters),
                None if after is None else self._build_block(after, parameters),
                ends_layer,
            )

    def _build_block(self, spec: BlockSpec, parameters: ParameterSet) -> Block:
        model, placement = self.spec, self.placement
        slot_states = spec.slot_states(model.hidden_size, placement, self._limits.draft_steps)
        context = BlockContext(
            model=model,
            placement=placement,
            kernels=self.kernels,
            rotary=self._rotary[spec.rope_index()],
            page_size=self._limits.page_size,
            draft_steps=self._limits.draft_steps,
            parameters=parameters,
            cache_indices=[next(self._cache_indices) for _ in spec.paged_states(placement)],
            slot_states=[self.slot_states.claim(state) for state in slot_states],
        )
        return BLOCK_KINDS[type(spec)].layer(spec, context)

    def _norm(self, parameters: ParameterSet, module: str) -> RmsNorm:
        return RmsNorm(parameters.tensor(f"{module}.weight"), self.spec, self.kernels)
