"""Everything that one forward needs. It is passed to each layer as an argument."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from distributed.row_exchange import RowExchange
from model_executor.kv_cache import LayerCache
from model_executor.models.spec import AttentionSpec, LatentAttentionSpec

# attend(query, cache, out, query_tail) fills its own tokens' rows of `out`, [tokens, heads, dim].
# With a latent cache, `query_tail` meets the key columns that lie past `query`'s.
Attend = Callable[[Tensor, LayerCache, Tensor, Tensor | None], None]


class Tokens(NamedTuple):
    """Each is int32 [tokens]: the decoding tokens, then the prefill chunks, then padding."""

    ids: Tensor
    positions: Tensor
    slots: Tensor  # page * page_size + offset


class LatentRound(NamedTuple):
    """A bounded run of cached tokens that is expanded to per-head keys and values at once."""

    slots: Tensor
    # [tiles, 6]: first token, tokens, first position, first key, keys, first key's position.
    tiles: Tensor


@dataclass(frozen=True)
class Batch:
    tokens: Tokens
    decode_count: int
    attention: Mapping[AttentionSpec | LatentAttentionSpec, Sequence[Attend]]
    latent_rounds: Sequence[LatentRound]
    caches: Sequence[LayerCache]
    exchange: RowExchange
    is_real: Tensor  # For each row that an MLP sees, 0 if it is padding.
