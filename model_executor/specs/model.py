"""A model's shape as plain data: enough to build it, split it and size its memory."""

import math
from collections import Counter
from collections.abc import Iterator

import msgspec

from distributed.topology import Placement, Topology
from model_executor.models.rope import RopeSpec
from model_executor.specs.attention import AttentionSpec, LatentAttentionSpec
from model_executor.specs.block import BlockSpec, PagedState, SlotState
from model_executor.specs.block_draft import DraftAttentionSpec
from model_executor.specs.deepseek_v4 import CompressedAttentionSpec, SoftplusExpertsSpec
from model_executor.specs.delta_net import DeltaNetSpec
from model_executor.specs.eagle3 import Eagle3AttentionSpec
from model_executor.specs.experts import ExpertsSpec
from model_executor.specs.gemma import (
    GemmaAttentionSpec,
    GemmaExpertsSpec,
    LayerEndSpec,
    LayerInputsSpec,
    OutputNormSpec,
)
from model_executor.specs.inkling import InklingAttentionSpec, OutputConvolutionSpec
from model_executor.specs.minimax import JointNormAttentionSpec
from model_executor.specs.mlp import MlpSpec
from model_executor.specs.parameters import (
    Parameter,
    ParameterKind,
    Unquantized,
    WeightFormat,
    norm,
)
from model_executor.specs.qwen_next import GatedAttentionSpec, GatedSharedExpertsSpec
from model_executor.specs.sparse_attention import SharedChoiceSpec, SparseAttentionSpec
from model_executor.specs.streams import Streams
from model_executor.weights.formats.registry import Format

# Every kind of block. msgspec needs the union to decode the spec that is sent to the ranks.
AnyBlockSpec = (
    AttentionSpec
    | LatentAttentionSpec
    | SparseAttentionSpec
    | SharedChoiceSpec
    | CompressedAttentionSpec
    | InklingAttentionSpec
    | JointNormAttentionSpec
    | GatedAttentionSpec
    | DeltaNetSpec
    | DraftAttentionSpec
    | Eagle3AttentionSpec
    | MlpSpec
    | ExpertsSpec
    | GatedSharedExpertsSpec
    | SoftplusExpertsSpec
    | OutputConvolutionSpec
    | GemmaAttentionSpec
    | GemmaExpertsSpec
    | OutputNormSpec
    | LayerEndSpec
    | LayerInputsSpec
)
UNSPLIT = Topology().placement(0)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class LayerSpec(msgspec.Struct, frozen=True):
    """Two residual branches. Each is a norm, a block, and perhaps a block on its summed output."""

    mixer: AnyBlockSpec  # Attention, or whatever else mixes a request's tokens.
    mlp: AnyBlockSpec
    after_mixer: AnyBlockSpec | None = None
    after_mlp: AnyBlockSpec | None = None
    centered_norms: bool = False  # The last layer's setting also holds for the model's final norm.
    streams: Streams | None = None  # All of a model's layers have the same.

    @property
    def blocks(self) -> list[AnyBlockSpec]:
        """In the order in which they run."""
        in_order = self.mixer, self.after_mixer, self.mlp, self.after_mlp
        return [block for block in in_order if block is not None]

    @property
    def adds_a_sum_to_the_residual(self) -> bool:
        """Whether either branch's sum over the ranks goes straight to a residual add and a norm."""
        return not self.streams and None in (self.after_mixer, self.after_mlp)

    def parameters(self, hidden: int, placement: Placement) -> list[Parameter]:
        return [
            norm("input_layernorm.weight", hidden, self.centered_norms),
            norm("post_attention_layernorm.weight", hidden, self.centered_norms),
            *(self.streams.layer_parameters(hidden) if self.streams else ()),
            *(one for block in self.blocks for one in block.parameters(hidden, placement)),
        ]


class Canvas(msgspec.Struct, frozen=True):
    """The run of tokens that a masked-diffusion model attends over in both directions."""

    length: int
    mask_id: int


class FusedRows(msgspec.Struct, frozen=True):
    """A stored tensor that holds the rows of a `gate_proj` and of an `up_proj`."""

    suffix: str
    interleaved: bool  # The two take alternate rows, and not a half each.
    tensor: str = "weight"  # Which of those modules' tensors it holds.
    axis: int = -2  # Of the rows.


class Naming(msgspec.Struct, frozen=True):
    """How a checkpoint's tensors differ from the parameters that the specs declare."""

    renames: tuple[tuple[str, str], ...] = ()  # Patterns and replacements, applied in order.
    fused: tuple[FusedRows, ...] = ()
    unused_prefixes: tuple[str, ...] = ()  # Tensors under these are skipped on purpose.
    only_prefix: str = ""  # Tensors outside it belong to another model. It precedes the renames.
    # transformers stacks a layer's experts. This is false if the specs declare them stacked too.
    unstacks_experts: bool = True
    transposed: tuple[str, ...] = ()  # The ends of the names of [inputs, outputs] matrices.


class ExtraWeight(msgspec.Struct, frozen=True):
    """A draft's tensor outside its layers."""

    name: str
    shape: tuple[int, ...]
    kind: ParameterKind
    is_split: bool = False  # If set, an attention group splits its rows, as it does a head's.

    def parameter(self, placement: Placement) -> Parameter:
        if not self.is_split:
            float32 = self.kind == "centered_norm"
            return Parameter(self.name, self.shape, kind=self.kind, float32=float32)
        rows, share = self.shape[0], placement.attention.equal_share(self.shape[0])
        own = range(rows)[placement.attention.part * share :][:share]
        return Parameter(self.name, self.shape, (own,), self.kind, padded_rows=share)


class ModelSpec(msgspec.Struct, frozen=True):
    vocab_size: int
    hidden_size: int
    norm_eps: float
    max_context: int
    rope: RopeSpec
    layers: tuple[LayerSpec, ...]
    tied_head: bool
    dtype: str | None  # What the checkpoint was saved in.
    eos_token_ids: tuple[int, ...]
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logits_scale: float = 1.0
    logits_cap: float | None = None  # If set, logits are cap * tanh(logits / cap).
    embedding_norm: bool = False
    more_ropes: tuple[RopeSpec, ...] = ()  # For layers that do not use `rope`.
    # A block that reads the embeddings, and whose output any layer may read.
    before_layers: AnyBlockSpec | None = None
    # How many more rows than `vocab_size` the stored embedding and head have. It is negative for a
    # draft that is padded less than its target.
    vocab_padding: int = 0
    borrows_vocabulary: bool = False  # A draft may use its target's embedding and head.
    extra_weights: tuple[ExtraWeight, ...] = ()
    canvas: Canvas | None = None
    naming: Naming = Naming()
    quantized_checkpoint: bool = False  # If not, any quantised matrices are converted at load.
    head_format: Format = Unquantized()
    sampling_defaults: dict[str, int | float] = {}  # From generation_config.json.
    # For a release with none: the files in `runtime/text/templates` that together make one.
    chat_template: tuple[str, ...] = ()
    # The most tokens that its chat template adds to a prompt but leaves out of the next turn's.
    template_tail: int = 0
    # What the checkpoint calls its list of layers, and the number of the first one there.
    layers_name: str = "model.layers"
    first_layer: int = 0
    mtp: "ModelSpec | None" = None  # The multi-token-prediction draft in its checkpoint.

    def layer_prefix(self, index: int) -> str:
        """What comes before the names of that layer's parameters."""
        return f"{self.layers_name}.{self.first_layer + index}."

    @property
    def ropes(self) -> tuple[RopeSpec, ...]:
        return self.rope, *self.more_ropes

    @property
    def distinct_blocks(self) -> list[AnyBlockSpec]:
        layers = dict.fromkeys(self.layers)
        return list(dict.fromkeys(block for layer in layers for block in layer.blocks))

    @property
    def streams(self) -> Streams | None:
        return self.layers[-1].streams

    @property
    def page_multiple(self) -> int:
        return math.lcm(*(block.page_multiple() for block in self.distinct_blocks))

    @property
    def has_experts(self) -> bool:
        return any(block.has_experts for block in self.distinct_blocks)

    @property
    def has_slot_state(self) -> bool:
        return bool(self.slot_states(UNSPLIT, draft_steps=0))

    @property
    def quantized_formats(self) -> list[WeightFormat]:
        formats = (one for block in self.distinct_blocks for _, one in block.formats)
        return list(dict.fromkeys(formats))

    @property
    def quantization(self) -> str | None:
        """The name of the quantised format, as `--quantization` spells it."""
        return next((one.name for one in self.quantized_formats if one.name), None)

    @property
    def stored_vocab_size(self) -> int:
        return self.vocab_size + self.vocab_padding

    def own_token_ids(self, placement: Placement) -> range:
        """The ids whose stored rows a rank holds. An attention group splits the vocabulary."""
        share = placement.attention.equal_share(self.vocab_size)
        start = placement.attention.part * share
        return range(start, min(start + share, self.vocab_size, self.stored_vocab_size))

    def outer_parameters(self, placement: Placement) -> list[Parameter]:
        """The parameters outside the layers."""
        hidden = self.hidden_size
        embedding = Parameter(
            EMBEDDING,
            shape=(self.stored_vocab_size, hidden),
            own=(self.own_token_ids(placement),),
            kind="embedding",
            padded_rows=placement.attention.equal_share(self.vocab_size),
            other_shape=(self.vocab_size, hidden),
        )
        parameters = [norm("model.norm.weight", hidden, self.layers[-1].centered_norms)]
        parameters += [one.parameter(placement) for one in self.extra_weights]
        if not self.borrows_vocabulary:
            parameters.append(embedding)
            if not self.tied_head:
                parameters.append(
                    embedding._replace(name=HEAD, kind="matrix", format=self.head_format)
                )
        if self.before_layers:
            parameters += self.before_layers.parameters(hidden, placement)
        if self.streams:
            parameters += self.streams.outer_parameters(hidden)
        if self.embedding_norm:
            parameters.append(norm("model.embed_norm.weight", hidden))
        return parameters

    def weight_bytes(self, placement: Placement, item_size: int) -> int:
        total = sum(one.nbytes(item_size) for one in self.outer_parameters(placement))
        for layer, count in Counter(self.layers).items():
            parameters = layer.parameters(self.hidden_size, placement)
            total += count * sum(one.nbytes(item_size) for one in parameters)
        return total

    def paged_states(self, placement: Placement) -> list[PagedState]:
        return [state for block in self._blocks() for state in block.paged_states(placement)]

    def slot_states(self, placement: Placement, draft_steps: int) -> list[SlotState]:
        return [
            state
            for block in self._blocks()
            for state in block.slot_states(self.hidden_size, placement, draft_steps)
        ]

    def activation_values(self, placement: Placement, tokens: int, gathered_rows: int) -> int:
        """An estimate of the most values that a step of `tokens` holds at once."""
        widest = max(
            block.activation_values(self.hidden_size, placement, tokens, gathered_rows)
            for block in self.distinct_blocks
        )
        hidden_rows = 4 + (self.streams.count if self.streams else 0)
        return widest + hidden_rows * tokens * self.hidden_size

    def _blocks(self) -> Iterator[BlockSpec]:
        for layer in self.layers:
            yield from layer.blocks
