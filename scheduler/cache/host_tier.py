"""Keeps evicted prefixes in host memory, and plans the copies to and from the device.

A step's copies form one numbered batch. Batches run in order on a side stream, each after the steps
before its own, and its stores before its loads. A step waits for a batch only if it would overwrite
something that the batch touches. A request that needs loads is admitted, and is then parked until
they have finished, so that no step waits for those.

Entries are found by their prefix's digest, so they do not depend on the device's radix tree.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from scheduler.cache.host_shelf import Shelf
from scheduler.cache.tier import Part, Tier
from scheduler.config import HostLimits, SchedulerConfig
from scheduler.footprint import token_pages
from scheduler.live_request import Request
from scheduler.step_plan import Copies, CopyBatch, Pool, StepPlan


class _Load(NamedTuple):
    batch: int
    request: Request
    digests: set[bytes]


def slot_counts(config: SchedulerConfig, limits: HostLimits) -> dict[Pool, int]:
    """The size of each of the host's pools."""
    return {
        Pool.PAGES: token_pages(config, limits.pages),
        Pool.LAYER_PAGES: limits.pages * len(config.table_windows),
        Pool.STATES: limits.snapshots,
    }


class HostTier(Tier):
    def __init__(self, config: SchedulerConfig, limits: HostLimits) -> None:
        self._config = config
        self._policy = limits.write_policy
        self.pages = limits.pages
        self._shelves = {pool: Shelf(count) for pool, count in slot_counts(config, limits).items()}
        self._batch = 1  # The number of the batch being planned.
        self._awaited = 0  # The batch that every later step is ordered after.
        self._last_batch: dict[tuple[Pool, int], int] = {}  # That touches each place.
        self._loads: deque[_Load] = deque()  # Those in flight.
        self._unsaved: dict[tuple[Pool, int], Part] = {}  # By place, for `write_back`.
        # What the step being planned has asked for.
        self._to_store: list[list[Part]] = []
        self._to_load: list[list[Part]] = []
        self._offered_next: list[tuple[Request, list[Part]]] = []
        self._claims: list[tuple[Request, Pool, Sequence[int]]] = []

    @property
    def has_work(self) -> bool:
        return bool(self._to_store)

    def holds(self, pool: Pool, request: Request, pages: int, window: int | None = None) -> bool:
        return (request.key.digest(pages), window) in self._shelves[pool]

    def delays(self, request: Request, pages: int) -> bool:
        """It waits for a load of its own prefix. A batch is also kept short, as it ends as one."""
        planned = sum(len(load.digests) for load in self._loads if load.batch == self._batch)
        if planned * self._config.page_size >= self._config.chunk_size:
            return True
        return any(
            not load.digests.isdisjoint(request.key.digests(0, pages)) for load in self._loads
        )

    def load(self, request: Request, parts: Iterable[Part]) -> None:
        if not (path := list(parts)):
            return
        digests = {part.digest for part in path}
        self._to_load.append(path)
        self._loads.append(_Load(self._batch, request, digests))
        self.loaded_pages += len(digests)
        request.awaited_batch = self._batch
        if not request.preemptions:
            request.host_tokens = len(digests) * self._config.page_size

    def offer(self, request: Request, parts: Iterable[Part], in_this_step: bool = False) -> None:
        if not (path := list(parts)):
            return
        if in_this_step:
            self._offered_next.append((request, path))
            return
        if self._policy == "write_back":
            self._unsaved |= {(part.pool, place): part for part in path for place in part.places}
        if self._policy != "write_through":
            is_selective = self._policy == "write_through_selective"
            stored = request.cached_tokens // self._config.page_size if is_selective else 0
            path = [part if part.pages <= stored else part._replace(places=()) for part in path]
        self._to_store.append(path)

    def claim(self, request: Request, pool: Pool, places: Sequence[int]) -> None:
        self._claims.append((request, pool, places))
        evicted = []
        for place in places if self._unsaved else ():
            if part := self._unsaved.get((pool, place)):
                evicted.append(part)
                for own in part.places:
                    del self._unsaved[pool, own]
        if evicted:
            self._to_store.append(sorted(evicted, key=lambda part: part.pages))

    def note_copied(self, batch: int) -> None:
        # A follower's copies may end later than the leader's, so the next step waits for them too.
        self._awaited = max(self._awaited, batch)
        while self._loads and self._loads[0].batch <= batch:
            load = self._loads.popleft()
            if load.request.awaited_batch == load.batch:
                load.request.awaited_batch = 0

    def end_step(self, plan: StepPlan) -> None:
        """The host's entries change only here, so what `holds` said stays true for a whole step."""
        loads, stores = self._plan_loads(), self._plan_stores()
        self._mark_touched(stores)
        for request, pool, places in self._claims:
            # Nothing writes a parked request's pages before this batch has finished.
            if pool is Pool.STATES or not request.is_parked:
                batches = (self._last_batch.get((pool, place), 0) for place in places)
                self._awaited = max([self._awaited, *batches])
        self._mark_touched(loads)
        plan.awaited_batch = self._awaited
        if loads or stores:
            plan.copies = CopyBatch(self._batch, stores, loads)
            self._batch += 1
        for shelf in self._shelves.values():
            shelf.end_step()
        self._count_used()
        offered = self._offered_next
        self._to_store, self._to_load, self._offered_next, self._claims = [], [], [], []
        for request, path in offered:
            self.offer(request, path)

    def flush(self) -> None:
        for shelf in self._shelves.values():
            shelf.flush()
        self._to_store.clear()
        self._unsaved.clear()
        self._count_used()

    def _plan_loads(self) -> list[Copies]:
        copies = _Copies()
        for path in self._to_load:
            for part in reversed(path):
                copies.add(part, self._shelves[part.pool].use(part.key))
        return list(copies.values())

    def _plan_stores(self) -> list[Copies]:
        copies = _Copies()
        for path in self._to_store:
            self._use(path)
            for part in path:
                shelf = self._shelves[part.pool]
                is_new = part.places and part.key not in shelf
                if is_new and (slots := shelf.add(part.key, len(part.places))):
                    copies.add(part, slots)
            self._use(path)
        return list(copies.values())

    def _use(self, path: Sequence[Part]) -> None:
        """The last part is used first, so that what stays on the host longest is a prefix."""
        for part in reversed(path):
            if part.key in (shelf := self._shelves[part.pool]):
                shelf.use(part.key)

    def _mark_touched(self, copies: Iterable[Copies]) -> None:
        self._last_batch |= {(one.pool, own): self._batch for one in copies for own in one.device}

    def _count_used(self) -> None:
        pool = Pool.LAYER_PAGES if self._config.table_windows else Pool.PAGES
        self.used_pages = self._shelves[pool].used_slots // self._config.kv_tables


class _Copies(dict[Pool, Copies]):
    def add(self, part: Part, slots: Sequence[int]) -> None:
        if (copies := self.get(part.pool)) is None:
            copies = self[part.pool] = Copies(part.pool, [], [])
        copies.device.extend(part.places)
        copies.host.extend(slots)
