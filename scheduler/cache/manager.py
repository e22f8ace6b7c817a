"""The only code that gives a request pages and snapshots, and takes them back."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from scheduler.cache.radix_cache import Match, RadixCache
from scheduler.cache.snapshots import Snapshots
from scheduler.cache.tier import Part, Tier
from scheduler.config import SchedulerConfig
from scheduler.live_request import Request
from scheduler.step_plan import NO_SNAPSHOT, NewPage, Pool, StepPlan


class AdmissionPlan(NamedTuple):
    """How a waiting request would start, valid until pages are next allocated."""

    cached_pages: int  # How many of its first pages come from the radix tree or the second tier.
    snapshot: int  # The slot state that goes with the cached pages, unless the host has it.
    cost: int  # By how much `available_pages` would fall.
    # With layer tables: the radix tree is short too, so `cost` was raised past `available_pages`.
    lacks_token_pages: bool = False


class CacheManager:
    """Manages the KV pool, the radix tree and the snapshots. The scheduler decides who runs."""

    def __init__(self, config: SchedulerConfig, page_count: int, tier: Tier) -> None:
        self._config = config
        self._tier = tier
        self.page_count = page_count
        self._tree = RadixCache(page_count, config.radix_cache)
        self._snapshots = Snapshots(config.snapshot_slots)

    @property
    def free_pages(self) -> int:
        return self._tree.free_pages

    @property
    def evictable_pages(self) -> int:
        return self.available_pages - self.free_pages

    @property
    def available_pages(self) -> int:
        return self._tree.available_pages

    def uncached_tokens(self, request: Request) -> int:
        """How many of a waiting request's tokens lie past the pages that it could reuse."""
        return len(request.token_ids) - self._match(request) * self._config.page_size

    def will_share(self, request: Request, prefilling: Request) -> bool:
        """Whether the next page that `prefilling` caches is the first that `request` lacks."""
        index = self._match(request)
        if not self._config.radix_cache or index != prefilling.shared_pages:
            return False
        if index >= min(request.key.reusable_pages, prefilling.key.full_pages):
            return False
        same_parent = not index or request.match.pages[index - 1] == prefilling.pages[index - 1]
        return same_parent and request.key.page(index) == prefilling.key.page(index)

    def pages_freed(self, victim: Request, request: Request, admission: AdmissionPlan) -> int:
        """How many pages releasing `victim` would gain for `request`, which was just placed."""
        return len(victim.pages) - self._tree.count_kept(victim.pages, request.match.pages)

    def place(self, request: Request) -> AdmissionPlan | None:
        """Find what a waiting request can reuse. Asking again at every step is cheap.

        Returns None if the request should wait for a snapshot that this step takes, or for a load.
        """
        key, in_tree, snapshot = request.key, self._match(request), NO_SNAPSHOT
        cached_pages, most = in_tree, self._reusable(request)
        while cached_pages < most and self._tier.holds(Pool.PAGES, request, cached_pages + 1):
            cached_pages += 1
        if self._config.snapshots:
            # Later prompts are likeliest to resume where this one forks from the tree, or ends.
            forks = in_tree and self._tree.has_children(request.match.pages[in_tree - 1])
            kept = len(request.token_ids) - max(self._config.template_tail, 1)
            request.snapshot_pages = (in_tree if forks else 0, key.pages_within(kept))
            if (found := self._find_snapshot(request, cached_pages)) is None:
                return None
            cached_pages, snapshot = found
        else:
            cached_pages = self._resumable(request, cached_pages)
        if self._tier.delays(request, cached_pages):
            return None
        held_by_others = min(cached_pages, self._tree.count_held(request.match.pages))
        return AdmissionPlan(cached_pages, snapshot, self._pages_to_start(request) - held_by_others)

    def admit(self, request: Request, admission: AdmissionPlan) -> None:
        """Give a request pages for all of its tokens so far. The admission's cost must fit."""
        self._tier.load(request, self._start(request, admission))

    def extend(self, request: Request, length: int, plan: StepPlan) -> bool:
        """Give a running request pages for `length` tokens. Returns False if the pool runs out."""
        while len(request.pages) * self._config.page_size < length:
            if not self._tree.available_pages:
                return False
            (page,) = self._allocate(request, 1)
            plan.new_pages.append(NewPage(request.request_index, len(request.pages), page))
            request.pages.append(page)
            request.reserved_tokens += self._config.page_size
        return True

    def publish(self, request: Request, start: int, end: int) -> dict[int, int]:
        """Cache the tokens from `start` to `end`, which the step being planned prefills.

        Each layer stores the whole step's KV before it attends, so a request that is admitted
        later in the same step can already share these pages. Returns the snapshots that the step
        must take, as `PrefillChunk.snapshots` lists them.
        """
        request.shared_pages = self._tree.publish(
            request.key, end, request.pages, request.shared_pages
        )
        page_size, snapshots = self._config.page_size, {}
        computed = _pages(request, start // page_size, request.key.pages_within(end))
        self._tier.offer(request, computed, in_this_step=True)
        for pages in set(request.snapshot_pages):
            if start < pages * page_size <= end:
                slot = snapshots[pages * page_size] = self._snapshots.reserve(request.key, pages)
                if slot != NO_SNAPSHOT:
                    self._tier.claim(request, Pool.STATES, [slot])
                    self._tier.offer(request, [_state(request, pages, slot)], in_this_step=True)
        return snapshots

    def release(self, request: Request) -> None:
        """Take back a request's pages, and leave cached the tokens that others can reuse."""
        length = request.cacheable_length(self._config.unread_tail)
        self._tier.offer(request, _pages(request, 0, request.key.pages_within(length)))
        self._tree.release(request.key, length, request.pages, request.shared_pages)
        request.pages = []
        request.reserved_tokens = request.awaited_batch = 0

    def end_step(self, plan: StepPlan) -> None:
        """Called once every decision for `plan` is made."""
        self._snapshots.end_step()
        self._tier.end_step(plan)

    def flush(self) -> None:
        """Forget every snapshot, and every cached page that no request holds."""
        self._tree.flush()
        self._snapshots.flush()
        self._tier.flush()

    def _start(self, request: Request, admission: AdmissionPlan) -> Iterator[Part]:
        """Give a request its first pages. Returns the parts that must come from the tier."""
        cached = admission.cached_pages
        path = request.match.pages[:cached]
        self._tree.hold(path)
        request.pages = path + self._allocate(request, self._pages_to_start(request) - len(path))
        request.shared_pages = len(path)
        request.reserved_tokens = len(request.pages) * self._config.page_size
        request.match = Match()
        missing = _pages(request, len(path), cached)
        if not self._config.snapshots:
            return missing
        self._tier.claim(request, Pool.STATES, [request.request_index])
        if admission.snapshot != NO_SNAPSHOT:
            self._tier.offer(request, [_state(request, cached, admission.snapshot)])
        elif cached:
            return chain(missing, [_state(request, cached, request.request_index)])
        return missing

    def _allocate(self, request: Request, count: int) -> list[int]:
        pages = self._tree.allocate(count)
        self._tier.claim(request, Pool.PAGES, pages)
        return pages

    def _find_snapshot(self, request: Request, max_pages: int) -> tuple[int, int] | None:
        """As `Snapshots.find`, but a longer prefix's snapshot on the host comes first."""

        def has_kv(pages: int) -> bool:
            return self._resumable(request, pages) == pages

        found = self._snapshots.find(request.key, max_pages, has_kv)
        for pages in range(max_pages, found[0], -1) if found and self._tier.pages else ():
            if self._tier.holds(Pool.STATES, request, pages) and has_kv(pages):
                return pages, NO_SNAPSHOT
        return found

    def _match(self, request: Request) -> int:
        """Bring `request.match` up to date, and return how many of its pages may be reused."""
        self._tree.update_match(request.match, request.key)
        return min(len(request.match.pages), self._reusable(request))

    def _reusable(self, request: Request) -> int:
        pages = request.key.reusable_pages
        if request.unscored:  # A token's logprob comes from the forward of the token before it.
            pages = min(pages, (request.unscored.start - 1) // self._config.page_size)
        return pages

    def _resumable(self, request: Request, pages: int) -> int:
        """The longest prefix, within `pages` of its match, whose KV the next token would find."""
        return pages

    def _pages_to_start(self, request: Request) -> int:
        return self._config.pages_for(len(request.token_ids) + len(request.spec.canvas))


def _pages(request: Request, start: int, end: int) -> Iterator[Part]:
    for index in range(start, end):
        yield Part(Pool.PAGES, index + 1, request.key.digest(index + 1), [request.pages[index]])


def _state(request: Request, pages: int, slot: int) -> Part:
    return Part(Pool.STATES, pages, request.key.digest(pages), [slot])
