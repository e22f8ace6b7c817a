"""How the radix tree, the snapshots and the router tell whether two prefixes are the same."""

from array import array
from bisect import bisect_left
from collections.abc import Container, Sequence
from hashlib import blake2b

Salt = tuple[int, ...]  # A hash of a request's `cache_salt`, as 32-bit words. Empty if it has none.


def salt_of(text: str | None) -> Salt:
    return tuple(array("i", blake2b(text.encode(), digest_size=16).digest())) if text else ()


class PrefixKey:
    """Identifies each prefix of `token_ids` that is a whole number of pages long.

    `token_ids` may grow, but tokens that are already in it must not change. With a `lookahead`, a
    page is also known by that many tokens after it, and cannot be cached until they exist. The
    first page is also known by the `salt`, so keys with different salts have no prefix in common.
    """

    __slots__ = ("_digests", "lookahead", "page_size", "salt", "token_ids")

    def __init__(
        self, token_ids: Sequence[int], page_size: int, lookahead: int = 0, salt: Salt = ()
    ) -> None:
        self.token_ids = token_ids
        self.page_size = page_size
        self.lookahead = lookahead
        self.salt = salt
        self._digests = [b""]  # By number of pages, computed on demand.

    @property
    def full_pages(self) -> int:
        return (len(self.token_ids) - self.lookahead) // self.page_size

    def pages_within(self, length: int) -> int:
        """The pages of the first `length` tokens that can be cached."""
        return min(length // self.page_size, self.full_pages)

    @property
    def reusable_pages(self) -> int:
        """The pages that may come from a cache. The last token is always run, for its logits."""
        return self.pages_within(len(self.token_ids) - 1)

    def page(self, index: int) -> Sequence[int]:
        """Everything that identifies a page's KV, apart from the pages before it."""
        start = index * self.page_size
        tokens = self.token_ids[start : start + self.page_size + self.lookahead]
        return tokens if index else [*tokens, *self.salt]

    def digest(self, pages: int) -> bytes:
        """A hash of the first `pages` pages."""
        digests = self._digests
        while len(digests) <= pages:
            page = array("i", self.page(len(digests) - 1))
            digests.append(blake2b(digests[-1] + page.tobytes(), digest_size=16).digest())
        return digests[pages]

    def digests(self, start: int, end: int) -> list[bytes]:
        """For each page from `start` to `end`, the hash of the prefix that it ends."""
        self.digest(end)
        return self._digests[start + 1 : end + 1]

    def count_in(self, digests: Container[bytes], max_pages: int) -> int:
        """The pages of the longest prefix in `digests`, which must hold the shorter ones too."""
        lengths = range(1, max_pages + 1)
        return bisect_left(lengths, True, key=lambda pages: self.digest(pages) not in digests)
