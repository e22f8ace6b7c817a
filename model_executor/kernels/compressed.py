"""The types that DeepSeek-V4's kernels share."""

from typing import NamedTuple

from torch import Tensor


class StreamGate(NamedTuple):
    """How a block reads the residual streams and writes to them. The first three are float32.

    Its rows are one for reading each stream, one for writing each, and one for each pair of
    streams. The gate before the model's last norm has only the first kind.
    """

    matrix: Tensor  # [rows, streams * hidden]
    bias: Tensor  # [rows]
    scales: Tensor  # One for each kind of row.
    eps: float
    iterations: int  # Of Sinkhorn's balancing.
    norm: Tensor  # [hidden]: the weight of the block's norm.
    norm_eps: float


class Recent(NamedTuple):
    """A row for each of a request's last tokens: those of this step, and those of earlier ones."""

    rows: Tensor  # [tokens, columns]
    ring: Tensor  # [state slots, ring, columns], with the row of position p at p % ring.
    request_indices: Tensor  # [tokens]
    positions: Tensor  # [tokens]


class Compressor(NamedTuple):
    """Pools each group of `ratio` tokens into an entry."""

    # Float32 [ratio, dim]. With 2 * dim columns, an entry pools the previous group too.
    position_bias: Tensor
    norm: Tensor  # [dim]
    eps: float
    cos_sin: Tensor


class Entries(NamedTuple):
    """The compressed entries that each token attends to."""

    keys: Tensor  # [pages, entries in a page, dim]
    table: Tensor  # [rows, pages]
    rows: Tensor  # [tokens]: each token's row of `table`.
    counts: Tensor  # [tokens]: how many of that row's first entries it sees.


class WindowHeads(NamedTuple):
    """What a layer of compressed attention keeps from step to step."""

    sinks: Tensor  # Float32 [heads]: a further score, which has no value.
    window: int
    eps: float  # Of the weightless norm on each head of the query.
    cos_sin: Tensor
