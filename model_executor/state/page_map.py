"""Where a rank's pages lie in its memory, so that a rank of another server can write them."""

from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from distributed.topology import Shard, Topology, split_heads
from model_executor.kernels.interface import LayerCache
from model_executor.planning.config import ExecutorConfig

Spans = NDArray[np.uint64]  # [spans, 3]: each one's address, bytes and device.


class Piece(msgspec.Struct, frozen=True, array_like=True):
    """One layer's keys or values, or the token ids. A page's heads are contiguous."""

    address: int
    page_stride: int  # In bytes, as is `head_size`.
    head_size: int
    first_head: int  # Among all of the model's.
    end_head: int
    copy: Shard  # Which of the ranks that hold these very heads this one is.

    @classmethod
    def of(cls, tensor: Tensor, heads: range, copy: Shard) -> "Piece":
        stride, head_size = tensor.stride(0) * tensor.itemsize, tensor[0, 0].nbytes
        return cls(tensor.data_ptr(), stride, head_size, heads.start, heads.stop, copy)

    def addresses(self, pages: NDArray[np.int64], head: int) -> NDArray[np.int64]:
        return self.address + (head - self.first_head) * self.head_size + pages * self.page_stride


class PageMap(msgspec.Struct, frozen=True):
    agent: str  # The name of the rank's NIXL agent, which no restart reuses.
    metadata: bytes  # What NIXL needs to reach it.
    memory: str  # In NIXL's words: DRAM or VRAM.
    device: int
    pieces: list[Piece]


def pieces_of(
    config: ExecutorConfig, rank: int, history: Tensor, caches: Sequence[Sequence[LayerCache]]
) -> list[Piece]:
    """`caches` has each model's. The order is the same on every rank of any topology."""
    shard = config.topology.placement(rank).attention
    pieces = [Piece.of(history[:, None], range(1), shard)]
    for model, own in zip(config.models, caches, strict=True):
        whole = model.spec.paged_states(Topology().placement(0))
        for state, cache in zip(whole, own, strict=True):
            _, heads = split_heads(state.heads, state.heads, shard)
            assert len(heads) == cache.keys.shape[1]
            copies = max(shard.parts // state.heads, 1)
            copy, parts = Shard(shard.part % copies, copies), (cache.keys, cache.values)
            pieces += [Piece.of(one, heads, copy) for one in parts if one.numel()]
    return pieces


def plan_write(
    own: PageMap, own_pages: Sequence[int], peer: PageMap, pages: Sequence[int], turn: int
) -> tuple[Spans, Spans] | None:
    """This rank's spans that `peer` needs, and where they go. None if it needs none.

    Of the ranks that hold the same heads, `turn` chooses the one that writes them.
    """
    here, there = np.array(own_pages, np.int64), np.array(pages, np.int64)
    found = []
    for piece, other in zip(own.pieces, peer.pieces, strict=True):
        if piece.head_size != other.head_size:
            raise ValueError("the decode server's pages have another shape")
        first, end = max(piece.first_head, other.first_head), min(piece.end_head, other.end_head)
        if first < end and turn % piece.copy.parts == piece.copy.part:
            size = (end - first) * piece.head_size
            found.append(_merged(piece.addresses(here, first), other.addresses(there, first), size))
    if not found:
        return None
    local, remote, sizes = np.concatenate(found, axis=1)
    return _spans(local, sizes, own.device), _spans(remote, sizes, peer.device)


def _merged(local: NDArray[np.int64], remote: NDArray[np.int64], size: int) -> NDArray[np.int64]:
    """[3, runs]: both addresses and the size of each run that is contiguous on both sides."""
    is_break = (np.diff(local) != size) | (np.diff(remote) != size)
    starts = np.flatnonzero(np.concatenate([[True], is_break]))
    return np.stack([local[starts], remote[starts], np.diff(starts, append=len(local)) * size])


def _spans(addresses: NDArray[np.int64], sizes: NDArray[np.int64], device: int) -> Spans:
    return np.stack([addresses, sizes, np.full_like(sizes, device)], axis=1).astype(np.uint64)
