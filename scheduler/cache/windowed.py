"""The cache manager for a model whose sliding-window layers give their old pages back.

The radix tree's pages then hold only token ids. Keys and values lie under the layer tables, in
bundles that are cached by their prefix's digest. A prefix can be reused where the tree has it, and
each group of tables still has the bundles that the next token attends to.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter

from distributed.topology import ceil_div
from scheduler.cache.bundles import Bundle, BundlePool, TableGroup
from scheduler.cache.manager import AdmissionPlan, CacheManager
from scheduler.cache.tier import Part, Tier
from scheduler.config import SchedulerConfig
from scheduler.footprint import first_visible_page, table_pages, token_pages
from scheduler.live_request import Request
from scheduler.step_plan import PageRun, Pool, StepPlan


@dataclass(slots=True)
class _Span:
    """The consecutive bundles that a running request holds of one group."""

    group: TableGroup
    first: int  # The index of the first one in the request's tables.
    bundles: deque[Bundle]
    sent: int  # The index up to which the device has been told of them.
    likely: tuple[range, ...]  # The indices that a later prompt is likely to need.

    @property
    def end(self) -> int:
        return self.first + len(self.bundles)

    def at(self, index: int) -> Bundle:
        return self.bundles[index - self.first]

    def is_likely(self, index: int) -> bool:
        return any(index in indices for indices in self.likely)


class WindowedCacheManager(CacheManager):
    """It counts pages as `footprint` does, so the policy still has one resource to share out."""

    def __init__(self, config: SchedulerConfig, page_count: int, tier: Tier) -> None:
        self._token_pages = token_pages(config, page_count)
        super().__init__(config, self._token_pages, tier)
        self.page_count = page_count
        self._table_count = config.kv_tables
        self._pool = BundlePool(page_count * self._table_count)
        groups: dict[int | None, TableGroup] = {}
        for table, window in enumerate(config.table_windows, start=1):
            groups.setdefault(window, TableGroup(window, [])).tables.append(table)
        # Narrow windows are the quickest to search for a gap, so they come first.
        self._groups = sorted(groups.values(), key=lambda one: one.window or config.context_length)
        self._spans: dict[Request, list[_Span]] = {}
        self._advancing: dict[Request, None] = {}  # With a chunk or a new page in this step.

    @property
    def free_pages(self) -> int:
        return self._pool.free_pages // self._table_count

    @property
    def available_pages(self) -> int:
        return self._pool.available_pages // self._table_count

    def pages_freed(self, victim: Request, request: Request, admission: AdmissionPlan) -> int:
        cached = admission.cached_pages
        wanted = {one for group in self._groups for one in self._reused(request, group, cached)}
        held = (bundle for span in self._spans[victim] for bundle in span.bundles)
        freed = sum(len(one.pages) for one in held if one.holders == 1 and one not in wanted)
        freed //= self._table_count
        if not admission.lacks_token_pages:
            return freed
        in_tree = super().pages_freed(victim, request, admission)
        return min(freed, in_tree * self.page_count // self._token_pages)

    def place(self, request: Request) -> AdmissionPlan | None:
        if (admission := super().place(request)) is None:
            return None
        cached, cost = admission.cached_pages, 0
        for group in self._groups:
            unheld = sum(not (one and one.holders) for one in self._reused(request, group, cached))
            cost += len(group.tables) * (unheld + self._first_end(request, group, cached) - cached)
        cost = ceil_div(cost, self._table_count)
        if (lacking := admission.cost - self._tree.available_pages) > 0:
            # The policy sees only the pool, so the tree's shortage counts as the same share of it.
            shortage = ceil_div(lacking * self.page_count, self._token_pages)
            cost = max(cost, self.available_pages + shortage)
        return admission._replace(cost=cost, lacks_token_pages=lacking > 0)

    def extend(self, request: Request, length: int, plan: StepPlan) -> bool:
        self._slide(request)
        spans, end = self._spans[request], self._config.pages_for(length)
        cost = sum(len(span.group.tables) * max(end - span.end, 0) for span in spans)
        if cost > self._pool.available_pages or not super().extend(request, length, plan):
            return False
        for span in spans:
            self._grow(request, span, end)
        self._note_reserved(request)
        if not request.tokens_to_prefill:  # A prefill's pages are sent with its next chunk.
            self._advancing[request] = None
        return True

    def publish(self, request: Request, start: int, end: int) -> dict[int, int]:
        self._advancing[request] = None
        for span in self._spans[request]:
            indices = range(start // self._config.page_size, self._cacheable(request, end))
            for index in indices:
                self._pool.publish(span.at(index), request.key.digest(index + 1))
            if span.group.window is None:  # A window's bundles are offered as they are given back.
                computed = self._parts(request, ((index, span.at(index)) for index in indices))
                self._tier.offer(request, computed, in_this_step=True)
        return super().publish(request, start, end)

    def release(self, request: Request) -> None:
        self._advancing.pop(request, None)
        held: list[tuple[int, Bundle]] = []
        passed: list[tuple[int, Bundle]] = []
        for span in self._spans.pop(request):
            held += enumerate(span.bundles, span.first)
            passed += self._take_back_likely(request, span)
        # The passed bundles are only marked as used: another request may be computing them anew.
        self._tier.offer(request, (_part(request, index, one.group, ()) for index, one in passed))
        self._tier.offer(request, self._parts(request, sorted(held, key=itemgetter(0))))
        # The last pages go first, so that what stays cached longest is a prefix.
        for index, bundle in sorted(held + passed, key=itemgetter(0), reverse=True):
            self._give_back(request, index, bundle, is_likely=True)
        super().release(request)

    def end_step(self, plan: StepPlan) -> None:
        """The device runs steps in order, so a later step may reuse what this one still reads."""
        for request in self._advancing:
            for span in self._spans[request]:
                new = (span.at(index).pages for index in range(span.sent, span.end))
                for table, pages in zip(span.group.tables, zip(*new, strict=True), strict=False):
                    plan.page_runs.append(PageRun(request.request_index, table, span.sent, pages))
                span.sent = span.end
        super().end_step(plan)
        for request in self._advancing:  # What this offers is copied once the step has run.
            self._slide(request)
        self._advancing.clear()

    def flush(self) -> None:
        self._pool.flush()
        super().flush()

    def _start(self, request: Request, admission: AdmissionPlan) -> Iterator[Part]:
        """A sliding window gets pages only as far as the first chunk can reach."""
        config, cached = self._config, admission.cached_pages
        # Later prompts are likeliest to resume where this one did, where it forks from the tree,
        # or near its end, where a chat template may write the next turn differently.
        fork, end = len(request.match.pages), len(request.spec.prompt_ids) // config.page_size
        near_end = end - config.pages_for(config.template_tail + 1)
        resumes = ((cached, cached), (fork, fork), (near_end, end))
        reused = [list(self._reused(request, group, cached)) for group in self._groups]
        for bundle in filter(None, chain(*reused)):  # Before any allocation can evict them.
            self._pool.hold(bundle)
        spans, missing = self._spans.setdefault(request, []), []
        for group, bundles in zip(self._groups, reused, strict=True):
            first = first_visible_page(config, group.window, cached)
            likely = (range(first_visible_page(config, group.window, a), b) for a, b in resumes)
            span = _Span(group, first, deque(), first, tuple(likely))
            for index, found in enumerate(bundles, first):
                span.bundles.append(found or self._new_bundle(request, group))
                if not found:
                    self._pool.publish(span.at(index), request.key.digest(index + 1))
                    missing.append(_part(request, index, group, span.at(index).pages))
            self._grow(request, span, self._first_end(request, group, cached))
            spans.append(span)
        parts = chain(super()._start(request, admission), missing)
        self._note_reserved(request)
        return parts

    def _resumable(self, request: Request, pages: int) -> int:
        while (gap := next(self._gaps(request, pages), None)) is not None:
            pages = gap  # Every longer prefix attends to the missing page too.
        return pages

    def _gaps(self, request: Request, pages: int) -> Iterator[int]:
        """For each group that has one, the first page that is missing to resume after `pages`."""
        for group in self._groups:
            first = first_visible_page(self._config, group.window, pages)
            window = group.window
            for index, digest in enumerate(request.key.digests(first, pages), first):
                on_device = digest in group.cached
                if not (
                    on_device or self._tier.holds(Pool.LAYER_PAGES, request, index + 1, window)
                ):
                    yield index
                    break

    def _reused(self, request: Request, group: TableGroup, pages: int) -> Iterator[Bundle | None]:
        """The bundles needed to resume after `pages`, with None for those only on the host."""
        first = first_visible_page(self._config, group.window, pages)
        return map(group.cached.get, request.key.digests(first, pages))

    def _parts(self, request: Request, bundles: Iterable[tuple[int, Bundle]]) -> Iterator[Part]:
        """Those of a request's bundles, each with its index, that others can reuse."""
        end = self._cacheable(request, request.cacheable_length(self._config.unread_tail))
        return (_part(request, at, one.group, one.pages) for at, one in bundles if at < end)

    def _first_end(self, request: Request, group: TableGroup, cached: int) -> int:
        """Where a group's span ends at admission. It is then as long as the prefill needs."""
        first = first_visible_page(self._config, group.window, cached)
        pages = self._pages_to_start(request) - first
        return first + table_pages(self._config, group.window, pages, prefills=True)

    def _grow(self, request: Request, span: _Span, end: int) -> None:
        span.bundles.extend(self._new_bundle(request, span.group) for _ in range(span.end, end))

    def _new_bundle(self, request: Request, group: TableGroup) -> Bundle:
        bundle = self._pool.allocate(group)
        self._tier.claim(request, Pool.LAYER_PAGES, bundle.pages)
        return bundle

    def _note_reserved(self, request: Request) -> None:
        end = min(span.end for span in self._spans[request])
        request.reserved_tokens = end * self._config.page_size

    def _slide(self, request: Request) -> None:
        """Give back what no later step reads, and what the request would not need to resume."""
        config = self._config
        # A draft's step starts `unread_tail` tokens early, even if it has read them.
        earliest = request.cacheable_length(config.unread_tail) - config.unread_tail
        resume = request.key.pages_within(earliest)
        for span in self._spans[request]:
            for index in range(span.first, first_visible_page(config, span.group.window, resume)):
                bundle, is_likely = span.bundles.popleft(), span.is_likely(index)
                if is_likely:
                    self._tier.offer(request, self._parts(request, [(index, bundle)]))
                self._give_back(request, index, bundle, is_likely)
                span.first += 1

    def _take_back_likely(self, request: Request, span: _Span) -> Iterator[tuple[int, Bundle]]:
        """Hold the likely bundles that the window has passed, so that they count as just used."""
        passed = self._cacheable(request, span.first * self._config.page_size)
        for index in sorted({one for indices in span.likely for one in indices if one < passed}):
            if bundle := span.group.cached.get(request.key.digest(index + 1)):
                self._pool.hold(bundle)
                yield index, bundle

    def _give_back(self, request: Request, index: int, bundle: Bundle, is_likely: bool) -> None:
        length = request.cacheable_length(self._config.unread_tail)
        if bundle.digest is None and index < self._cacheable(request, length):
            self._pool.publish(bundle, request.key.digest(index + 1))
        self._pool.release(bundle, is_likely)

    def _cacheable(self, request: Request, length: int) -> int:
        return request.key.pages_within(length) if self._config.radix_cache else 0


def _part(request: Request, index: int, group: TableGroup, pages: Sequence[int]) -> Part:
    return Part(Pool.LAYER_PAGES, index + 1, request.key.digest(index + 1), pages, group.window)
