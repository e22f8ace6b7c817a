"""Snapshots of slot state, which a model keeps for each request beside its KV pages.

A model with slot state can resume from cached pages only where a snapshot was taken.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import chain

from scheduler.cache.prefix_key import PrefixKey
from scheduler.step_plan import NO_SNAPSHOT

Prefix = tuple[int, bytes]  # A number of pages, and their digest.


class Snapshots:
    """Slots of the device's state pool, each holding the state after a whole number of pages."""

    def __init__(self, state_slots: Iterable[int]) -> None:
        self._free = list(state_slots)
        self._slots: OrderedDict[Prefix, int] = OrderedDict()  # Least recently used first.
        self._planned: dict[Prefix, int] = {}  # The slots that the step being planned will fill.

    def find(
        self, key: PrefixKey, max_pages: int, has_kv: Callable[[int], bool]
    ) -> tuple[int, int] | None:
        """The longest prefix with a snapshot and its KV: its pages, and the slot to restore.

        Returns None if the step being planned takes a longer one, which is worth a step's wait.
        """
        lengths = {pages for pages, _ in chain(self._slots, self._planned) if pages <= max_pages}
        for pages in sorted(lengths, reverse=True):
            prefix = (pages, key.digest(pages))
            if prefix in self._planned:
                return None
            if prefix in self._slots and has_kv(pages):
                self._slots.move_to_end(prefix)
                return pages, self._slots[prefix]
        return 0, NO_SNAPSHOT

    def reserve(self, key: PrefixKey, pages: int) -> int:
        """A slot for the step being planned to fill, or NO_SNAPSHOT if none is needed or left.

        A step restores snapshots before it runs, so it may fill a slot that it also restores from.
        """
        prefix = (pages, key.digest(pages))
        if prefix in self._slots or prefix in self._planned:
            return NO_SNAPSHOT
        if self._free:
            slot = self._free.pop()
        elif self._slots:
            _, slot = self._slots.popitem(last=False)
        else:
            return NO_SNAPSHOT
        self._planned[prefix] = slot
        return slot

    def end_step(self) -> None:
        """Make the snapshots of the step just planned available to later steps."""
        self._slots.update(self._planned)
        self._planned.clear()

    def flush(self) -> None:
        self._free += self._slots.values()
        self._slots.clear()
