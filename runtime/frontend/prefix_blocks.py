"""Prefixes as the router sees them: in blocks, as hashing every page would hold the event loop."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

from scheduler.cache.prefix_key import Salt

# Blocks grow to this many tokens, rounded up to whole pages.
BLOCK_TOKENS = 128


class Block(NamedTuple):
    digest: bytes  # Of the prompt up to the block's end.
    start: int
    end: int


def blocks_of(token_ids: Sequence[int], page_size: int, salt: Salt = ()) -> list[Block]:
    """A prompt's whole blocks. They start at one page and double, so that short prompts match."""
    largest = BLOCK_TOKENS + -BLOCK_TOKENS % page_size
    tokens, running_hash = array("i", token_ids), blake2b(array("i", salt), digest_size=16)
    blocks = []
    start, end = 0, page_size
    while end <= len(tokens):
        running_hash.update(tokens[start:end])
        blocks.append(Block(running_hash.digest(), start, end))
        start, end = end, end + min(end, largest)
    return blocks


class RecentBlocks:
    """The blocks that a group was sent most recently, up to as many tokens as its pool holds."""

    def __init__(self, pool_tokens: int) -> None:
        self.sizes: OrderedDict[bytes, int] = OrderedDict()  # By digest, least recent first.
        self._pool_tokens = pool_tokens
        self._tokens = 0

    def add(self, blocks: Sequence[Block]) -> None:
        for digest, start, end in reversed(blocks):  # A prompt's last block is forgotten first.
            self._tokens += end - start - self.sizes.pop(digest, 0)
            self.sizes[digest] = end - start
        while self._tokens > self._pool_tokens:
            self._tokens -= self.sizes.popitem(last=False)[1]

    def clear(self) -> None:
        self.sizes.clear()
        self._tokens = 0
