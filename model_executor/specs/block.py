"""What every part of a layer declares: its weights, its state, and how it can be split."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

import msgspec
from msgspec.structs import replace

from distributed.topology import Placement
from model_executor.specs.parameters import Parameter, Unquantized, WeightFormat
from model_executor.weights.formats.registry import Format


class PagedState(NamedTuple):
    """What a block keeps on one rank for each token, in the pages of the KV pool."""

    heads: int
    key_dim: int
    value_dim: int  # 0 when the values are a part of the keys.
    window: int | None = None  # If set, a token reads only this many, its own included.

    @property
    def width(self) -> int:
        """Its values for one token."""
        return self.heads * (self.key_dim + self.value_dim)


class SlotState(NamedTuple):
    """What a block keeps on one rank for each request, however long the request is.

    The pool allocates it and restores snapshots. The layer must ignore what it holds at position 0,
    save it where `ForwardBatch.snapshots` asks, and let no padding or rejected proposal spoil it.
    """

    rows: int
    columns: int
    float32: bool = False  # Held in float32, whatever the model's dtype.

    def nbytes(self, item_size: int) -> int:
        return self.rows * self.columns * (4 if self.float32 else item_size)


class KeyReads(NamedTuple):
    """The keys of one kind that a decoded token reads."""

    values: int  # In each key.
    flops: int  # For one query row and one key.
    most: int | None = None  # How many keys it reads, if not all of them.
    tokens_per_key: int = 1


class DecodeCost(NamedTuple):
    """What a block's parameters and states do not say about one rank's work in a decode step."""

    key_reads: Sequence[KeyReads] = ()
    row_shares: Mapping[str, float] = {}  # For a routed module, the rows that each expert gets.
    rewrites_slot_states: bool = True  # If not, a step touches too little of them to count.
    summed_row_bytes: int = 0  # What the group all-reduces for each row, in the block's middle.
    reads_other_rows: bool = False  # It follows a block, and must gather the group's rows again.
    has_dense_mlp: bool = False  # It runs a dense MLP beside its experts, and sums the two apart.


class BlockSpec(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    """A mixer, an MLP, or something that follows either.

    The loader, the memory budget, the split check and the state pools all read these methods, so
    none of them knows the kinds of block. `hidden` is the model's hidden size.
    """

    # The format of each quantised module. The others are unquantised.
    formats: tuple[tuple[str, Format], ...] = ()

    # A block with experts spans every attention group, which changes the capture plans.
    has_experts: ClassVar[bool] = False

    def parameters(self, hidden: int, placement: Placement) -> list[Parameter]:
        raise NotImplementedError

    def paged_states(self, placement: Placement) -> list[PagedState]:
        return []

    def slot_states(self, hidden: int, placement: Placement, draft_steps: int) -> list[SlotState]:
        return []

    def page_multiple(self) -> int:
        """The tokens of a KV page must be a multiple of this."""
        return 1

    def rope_index(self) -> int:
        """Which of the model's `ropes` it reads."""
        return 0

    def split_problem(self, placement: Placement) -> str | None:
        """Why the block cannot be split into as many parts as `placement` has, if it cannot."""
        return None

    def activation_values(
        self, hidden: int, placement: Placement, tokens: int, gathered_rows: int
    ) -> int:
        """An estimate of its scratch values in a step of `tokens`, beyond a few hidden rows.

        `gathered_rows` counts the tokens of every group that an MLP serves at once.
        """
        return 0

    def decode_cost(self, placement: Placement) -> DecodeCost:
        return DecodeCost()

    def gathered_row_bytes(self, hidden: int, placement: Placement, item_size: int) -> int:
        """The bytes that a rank sends for each of its rows, if the block gathers them."""
        return hidden * item_size

    def format_of(self, module: str) -> WeightFormat:
        return dict(self.formats).get(module, Unquantized())

    def without_formats(self) -> Self:
        """Blocks that differ only in their weights' formats share one attention backend."""
        return replace(self, formats=())

    def column_linear(
        self, module: str, outputs: int, inputs: int, own: range, bias: bool = False
    ) -> list[Parameter]:
        """A linear layer of which the rank holds the outputs `own`."""
        weight_format = self.format_of(module)
        weight = Parameter(f"{module}.weight", (outputs, inputs), (own,), "linear", weight_format)
        if not bias:
            return [weight]
        return [weight, Parameter(f"{module}.bias", (outputs,), (own,), "bias")]

    def row_linear(
        self, module: str, outputs: int, inputs: int, own: range, bias: bool = False
    ) -> list[Parameter]:
        """A linear layer of which the rank holds the inputs `own`."""
        spans, weight_format = (range(outputs), own), self.format_of(module)
        weight = Parameter(f"{module}.weight", (outputs, inputs), spans, "linear", weight_format)
        if not bias:
            return [weight]
        # The ranks' results are summed, so only the first rank holds the bias.
        held = range(outputs if own.start == 0 else 0)
        return [weight, Parameter(f"{module}.bias", (outputs,), (held,), "bias")]
