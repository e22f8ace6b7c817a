"""A gated delta net: linear attention whose state is one matrix for each value head."""

from collections.abc import Sequence
from itertools import accumulate

from distributed.topology import Placement, Shard, round_up
from model_executor.specs.attention import features
from model_executor.specs.block import BlockSpec, SlotState
from model_executor.specs.parameters import Parameter, norm

MODULE = "linear_attn"
BLOCK_TOKENS = 64  # Prefill advances the state by up to this many tokens at once.


class DeltaNetSpec(BlockSpec, frozen=True):
    """Ranks split it by key head. Adjacent value heads share a key head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    # Qwen3-Next stores two input projections, ordered by key head. Qwen3.5 stores four plain ones.
    ordered_by_head: bool = False

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")

    @property
    def projections(self) -> tuple[list[str], list[str]]:
        """The modules that give q, k, v and z, and then those that give b and a."""
        names = ("qkvz", "ba") if self.ordered_by_head else ("qkv z", "b a")
        wide, narrow = ([f"{MODULE}.in_proj_{one}" for one in part.split()] for part in names)
        return wide, narrow

    def heads(self, shard: Shard) -> tuple[range, range]:
        """A rank's key heads and value heads."""
        own = shard.span(self.key_heads)
        return own, features(own, self.value_heads // self.key_heads)

    def parameters(self, hidden: int, placement: Placement) -> list[Parameter]:
        own_keys, own_values = self.heads(placement.attention)
        sharing = self.value_heads // self.key_heads
        # How many rows each key head has, in each part of a tensor.
        qkv = self.key_dim, self.key_dim, sharing * self.value_dim
        wide_parts: list[Sequence[int]] = [qkv, qkv[-1:]]
        narrow_parts = [[sharing], [sharing]]
        if self.ordered_by_head:
            wide_parts, narrow_parts = [(*qkv, qkv[-1])], [[sharing, sharing]]

        def joined(module: str, parts: Sequence[int], by_head: bool, *rest: int) -> Parameter:
            spans = _own_rows(parts, self.key_heads, own_keys, by_head)
            return Parameter(
                f"{module}.weight", (sum(parts) * self.key_heads, *rest), row_spans=spans
            )

        def by_value_head(name: str) -> Parameter:
            return Parameter(
                f"{MODULE}.{name}", (self.value_heads,), (own_values,), "bias", float32=True
            )

        (wide, narrow), by_head = self.projections, self.ordered_by_head
        values, own = self.value_heads * self.value_dim, features(own_values, self.value_dim)
        return [
            *(
                joined(module, parts, by_head, hidden)._replace(
                    kind="linear", format=self.format_of(module)
                )
                for module, parts in zip(wide, wide_parts, strict=True)
            ),
            *(
                joined(module, parts, by_head, hidden)._replace(format=self.format_of(module))
                for module, parts in zip(narrow, narrow_parts, strict=True)
            ),
            joined(f"{MODULE}.conv1d", qkv, False, 1, self.taps)._replace(float32=True),
            by_value_head("A_log"),
            by_value_head("dt_bias"),
            norm(f"{MODULE}.norm.weight", self.value_dim),
            *self.row_linear(f"{MODULE}.out_proj", hidden, values, own),
        ]

    def slot_states(self, hidden: int, placement: Placement, draft_steps: int) -> list[SlotState]:
        """The convolution's latest inputs, and a `DeltaState` record for each value head."""
        _, values = self.heads(placement.attention)
        pending = round_up(1 + draft_steps * (self.key_dim + self.value_dim + 1), 16)
        record = self.key_dim * self.value_dim + pending
        return [
            SlotState(self.taps - 1 + draft_steps, self.channels(placement)),
            SlotState(1, len(values) * record, float32=True),
        ]

    def channels(self, placement: Placement) -> int:
        """A rank's convolved columns: its queries, keys and values."""
        keys, values = self.heads(placement.attention)
        return 2 * len(keys) * self.key_dim + len(values) * self.value_dim

    def split_problem(self, placement: Placement) -> str | None:
        if (parts := placement.attention.parts) > self.key_heads:
            return (
                f"{self.key_heads} linear-attention key heads cannot be split over an attention "
                f"group of {parts} ranks"
            )
        return None

    def activation_values(
        self, hidden: int, placement: Placement, tokens: int, gathered_rows: int
    ) -> int:
        _, values = self.heads(placement.attention)
        by_head = 2 * self.value_dim + 2 * BLOCK_TOKENS  # z, the output, and prefill's matrices.
        return tokens * (2 * self.channels(placement) + len(values) * by_head)


def _own_rows(parts: Sequence[int], heads: int, own: range, by_head: bool) -> tuple[range, ...]:
    """The rows of the heads `own`, part after part. A head has `parts[i]` rows in part i.

    The tensor holds each head's parts together if `by_head`, and otherwise each part's heads.
    """
    placed = list(zip(accumulate(parts, initial=0), parts, strict=False))
    if by_head:
        firsts = [(head * sum(parts) + start, size) for start, size in placed for head in own]
        return tuple(range(first, first + size) for first, size in firsts)
    return tuple(
        range(start * heads + own.start * size, start * heads + own.stop * size)
        for start, size in placed
    )
