"""The KV pool of a model with layer tables, and the cache of the pages that nobody holds."""

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import count

from scheduler.step_plan import PADDING_PAGE

# Bundles that are unlikely to be reused get this share of the cache, when others want the rest.
# It lets the second request with a new shared prefix hit, before the fork is known.
UNLIKELY_SHARE = 0.25


@dataclass(slots=True, eq=False)
class TableGroup:
    """The layer tables of one window, which take and give back their pages together."""

    window: int | None
    tables: list[int]
    cached: dict[bytes, "Bundle"] = field(default_factory=dict)  # By the prefix that each ends.


@dataclass(slots=True, eq=False)
class Bundle:
    """A page for each table of a group, all for the same tokens."""

    group: TableGroup
    pages: list[int]
    digest: bytes | None = None  # None while it is private to one request.
    holders: int = 1
    is_likely: bool = False  # A later prompt is likely to resume where it needs this bundle.


class _Queue:
    """Bundles that nobody holds, least recently used first."""

    def __init__(self) -> None:
        self.used_at: OrderedDict[Bundle, int] = OrderedDict()
        self.pages = 0

    @property
    def oldest(self) -> Bundle:
        return next(iter(self.used_at))

    def add(self, bundle: Bundle, now: int) -> None:
        self.used_at[bundle] = now
        self.pages += len(bundle.pages)

    def remove(self, bundle: Bundle) -> None:
        del self.used_at[bundle]
        self.pages -= len(bundle.pages)


class BundlePool:
    """Every page is free, or in a bundle that is private, or in one that is cached."""

    def __init__(self, page_count: int) -> None:
        self._free = list(range(page_count, PADDING_PAGE, -1))
        self._likely, self._unlikely = _Queue(), _Queue()
        self._clock = count()

    @property
    def free_pages(self) -> int:
        return len(self._free)

    @property
    def available_pages(self) -> int:
        return len(self._free) + self._likely.pages + self._unlikely.pages

    def allocate(self, group: TableGroup) -> Bundle:
        """Take a private bundle, evicting if need be. The caller has checked `available_pages`."""
        while len(self._free) < len(group.tables):
            self._evict()
        return Bundle(group, [self._free.pop() for _ in group.tables])

    def hold(self, bundle: Bundle) -> None:
        if not bundle.holders:
            self._queue(bundle).remove(bundle)
        bundle.holders += 1

    def publish(self, bundle: Bundle, digest: bytes) -> None:
        """Cache a bundle that is held. It replaces a copy, unless some request reads that one."""
        if copy := bundle.group.cached.get(digest):
            if copy.holders:
                return
            bundle.is_likely = copy.is_likely
            self._forget(copy)
        bundle.digest = digest
        bundle.group.cached[digest] = bundle

    def release(self, bundle: Bundle, is_likely: bool) -> None:
        bundle.holders -= 1
        bundle.is_likely |= is_likely
        if bundle.digest is None:
            self._free += bundle.pages
        elif not bundle.holders:
            self._queue(bundle).add(bundle, next(self._clock))

    def flush(self) -> None:
        while self._likely.pages or self._unlikely.pages:
            self._evict()

    def _queue(self, bundle: Bundle) -> _Queue:
        return self._likely if bundle.is_likely else self._unlikely

    def _evict(self) -> None:
        likely, unlikely = self._likely, self._unlikely
        if unlikely.pages > UNLIKELY_SHARE * (likely.pages + unlikely.pages):
            queue = unlikely
        else:
            queues = (one for one in (likely, unlikely) if one.pages)
            queue = min(queues, key=lambda one: one.used_at[one.oldest])
        self._forget(queue.oldest)

    def _forget(self, bundle: Bundle) -> None:
        assert bundle.digest is not None
        self._queue(bundle).remove(bundle)
        del bundle.group.cached[bundle.digest]
        self._free += bundle.pages
