"""One pool of host memory, and what it holds."""

from collections import OrderedDict
from collections.abc import Hashable


class Shelf:
    """Each entry is in one or more slots. The least recently used entry is evicted first."""

    def __init__(self, slot_count: int) -> None:
        self.slot_count = slot_count
        self._free = list(reversed(range(slot_count)))
        self._entries: OrderedDict[Hashable, list[int]] = OrderedDict()
        self._in_use: set[Hashable] = set()  # What the step being planned has used.

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    @property
    def used_slots(self) -> int:
        return self.slot_count - len(self._free)

    def use(self, key: Hashable) -> list[int]:
        """An entry's slots, which it keeps at least until the step ends."""
        self._entries.move_to_end(key)
        self._in_use.add(key)
        return self._entries[key]

    def add(self, key: Hashable, count: int) -> list[int] | None:
        """Slots for a new entry, or None if only entries of this step could make room."""
        while len(self._free) < count:
            oldest = next(iter(self._entries), None)
            if oldest is None or oldest in self._in_use:
                return None
            self._free += self._entries.pop(oldest)
        self._entries[key] = [self._free.pop() for _ in range(count)]
        return self.use(key)

    def end_step(self) -> None:
        self._in_use.clear()

    def flush(self) -> None:
        self._free = list(reversed(range(self.slot_count)))
        self._entries.clear()
