"""The host tier of a `FakeDevice`, which checks that no step touches what a copy may be moving."""

from scheduler.cache.host_tier import slot_counts
from scheduler.step_plan import Pool


class FakeHost:
    """A batch may run at any time from its own step's start until a step awaits it."""

    def __init__(self, device, limits):
        self.device = device
        self.counts = slot_counts(device.config, limits)
        self.slots = {}
        self.issued = self.awaited = 0
        # The last batch that reads or fills each of the device's places.
        self.stored, self.loaded = {}, {}

    def run(self, plan):
        if batch := plan.copies:
            assert batch.number == self.issued + 1
            self.issued = batch.number
            for place, slot in self._pairs(batch.stores):
                self.stored[place] = batch.number
                self.slots[slot] = [table.get(key) for table, key in self._cells(*place)]
            for place, slot in self._pairs(batch.loads):
                self.loaded[place] = batch.number
                for (table, key), value in zip(self._cells(*place), self.slots[slot], strict=True):
                    table[key] = value
        assert plan.awaited_batch <= self.issued
        self.awaited = max(self.awaited, plan.awaited_batch)

    def check_read(self, pool, place):
        assert self.loaded.get((pool, place), 0) <= self.awaited, "a load may still be running"

    def check_write(self, pool, place):
        self.check_read(pool, place)
        assert self.stored.get((pool, place), 0) <= self.awaited, "a store may still be running"

    def _pairs(self, all_copies):
        for pool, places, slots in ((one.pool, one.device, one.host) for one in all_copies):
            for place, slot in zip(places, slots, strict=True):
                assert 0 <= slot < self.counts[pool]
                yield (pool, place), (pool, slot)

    def _cells(self, pool, place):
        device = self.device
        if pool is Pool.STATES:
            return [(device.snapshots, place)]
        paged = device.cache, device.draft_cache, device.followers
        tables = paged if pool is Pool.PAGES else [device.layer_cache]
        return [(one, (place, at)) for one in tables for at in range(device.config.page_size)]
