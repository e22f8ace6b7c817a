"""The KV page pool, and the radix tree that lets requests share the pages of a prefix."""

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from scheduler.cache.prefix_key import PrefixKey
from scheduler.step_plan import PADDING_PAGE

# A node of the tree is a full page. The edge to it is its parent's page, then its own tokens.
Edge = tuple[int, ...]
ROOT = PADDING_PAGE


@dataclass(slots=True)
class Match:
    """A path from the root. A waiting request keeps its match, to avoid a new walk at each step."""

    pages: list[int] = field(default_factory=list)
    clock: int = 0  # The tree's clock when the path was last checked.


class RadixCache:
    """Every page is free, private to one request, or in the tree.

    A request holds a path from the root, so a parent is held for at least as long as its children.
    Paths are released leaf first, which makes the least recently used page a leaf.
    """

    def __init__(self, page_count: int, enabled: bool = True) -> None:
        self._enabled = enabled
        self._free = list(range(page_count, PADDING_PAGE, -1))
        self._pages: dict[Edge, int] = {}
        self._edges: dict[int, Edge] = {}
        self._children: Counter[int] = Counter()
        self._holders: dict[int, int] = {}  # How many requests hold each page of the tree.
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._clock = 0  # Counts the pages that have entered the tree.
        self._entered_at: dict[int, int] = {}

    @property
    def free_pages(self) -> int:
        return len(self._free)

    @property
    def available_pages(self) -> int:
        return len(self._free) + len(self._evictable)

    def allocate(self, count: int) -> list[int]:
        """Take private pages, evicting if need be. The caller has checked `available_pages`."""
        while len(self._free) < count:
            self._evict_oldest()
        return [self._free.pop() for _ in range(count)]

    def update_match(self, match: Match, key: PrefixKey) -> None:
        """Make `match` the longest cached path for `key`, visiting only the pages that changed."""
        path = match.pages
        # Leaves are evicted first, so if a page has stayed in the tree, so have its ancestors.
        while path and not self._has_stayed(path[-1], since=match.clock):
            path.pop()
        match.clock = self._clock
        for index in range(len(path), key.reusable_pages):
            page = self._pages.get(_edge(path, index, key))
            if page is None:
                break
            path.append(page)

    def has_children(self, page: int) -> bool:
        return self._children[page] > 0

    def count_held(self, path: Sequence[int]) -> int:
        """How many pages of a path some request holds. The held pages always come first."""
        return bisect_left(path, True, key=self._evictable.__contains__)

    def count_kept(self, pages: Sequence[int], path: Sequence[int]) -> int:
        """How many of one request's `pages` are also held by another, or lie on `path`."""

        def is_only_its_own(index: int) -> bool:
            is_on_path = index < len(path) and path[index] == pages[index]
            return not is_on_path and self._holders.get(pages[index], 1) == 1

        return bisect_left(range(len(pages)), True, key=is_only_its_own)

    def hold(self, path: Sequence[int]) -> None:
        for page in path:
            self._holders[page] = self._holders.get(page, 0) + 1
            self._evictable.pop(page, None)

    def publish(self, key: PrefixKey, length: int, pages: list[int], shared: int) -> int:
        """Add a request's full pages to the tree, up to `length` tokens.

        Its first `shared` pages are there already, and the new count is returned. Publishing stops
        at a page that the tree has a copy of, because the device still reads the request's own.
        """
        while self._enabled and shared < key.pages_within(length):
            edge = _edge(pages, shared, key)
            if edge in self._pages:
                break
            page = pages[shared]
            self._pages[edge] = page
            self._edges[page] = edge
            self._holders[page] = 1
            self._children[edge[0]] += 1
            self._clock += 1
            self._entered_at[page] = self._clock
            shared += 1
        return shared

    def release(self, key: PrefixKey, length: int, pages: list[int], shared: int) -> None:
        """Give back a request's pages, leaving its first `length` tokens cached."""
        full = key.pages_within(length) if self._enabled else 0
        while (shared := self.publish(key, length, pages, shared)) < full:
            # Another request cached this page first. Continue the path from its copy.
            self._free.append(pages[shared])
            pages[shared] = self._pages[_edge(pages, shared, key)]
            self.hold([pages[shared]])
            shared += 1
        self._free += reversed(pages[shared:])
        for page in reversed(pages[:shared]):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self._evictable[page] = None

    def flush(self) -> None:
        while self._evictable:
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        page, _ = self._evictable.popitem(last=False)
        edge = self._edges.pop(page)
        del self._pages[edge], self._entered_at[page]
        self._children[edge[0]] -= 1
        self._free.append(page)

    def _has_stayed(self, page: int, since: int) -> bool:
        return page in self._entered_at and self._entered_at[page] <= since


def _edge(path: Sequence[int], index: int, key: PrefixKey) -> Edge:
    return (path[index - 1] if index else ROOT, *key.page(index))
