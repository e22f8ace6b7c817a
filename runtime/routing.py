"""Chooses a request's attention group, by the prefix that it holds and by its load."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

# A group may be this much busier than the least busy one and still win by its cached prefix.
SLACK_REQUESTS = 4
SLACK_FRACTION = 0.25


class Router:
    """It remembers what it sent to each group, which stands in for the groups' real caches."""

    def __init__(self, page_counts: Sequence[int], page_size: int, remember: bool) -> None:
        self._page_counts = page_counts
        self._page_size = page_size
        self._remember = remember and len(page_counts) > 1
        self._prefixes: list[OrderedDict[int, None]] = [OrderedDict() for _ in page_counts]
        self._requests = [0] * len(page_counts)
        self._tokens = [0] * len(page_counts)

    def assign(self, prompt_ids: Sequence[int], pinned: int | None = None) -> int:
        prefixes = self._hash_prefixes(prompt_ids) if self._remember else []
        group = self._choose(prefixes) if pinned is None else pinned
        known = self._prefixes[group]
        for prefix in reversed(prefixes):  # The longest is forgotten first.
            known[prefix] = None
            known.move_to_end(prefix)
        while len(known) > self._page_counts[group]:
            known.popitem(last=False)
        self._requests[group] += 1
        self._tokens[group] += len(prompt_ids)
        return group

    def release(self, group: int, prompt_length: int) -> None:
        self._requests[group] -= 1
        self._tokens[group] -= prompt_length

    def forget(self) -> None:
        for known in self._prefixes:
            known.clear()

    def _choose(self, prefixes: list[int]) -> int:
        least = min(self._requests)
        most = least + max(SLACK_REQUESTS, least * SLACK_FRACTION)

        def cost(group: int) -> tuple[int, ...]:
            known = self._prefixes[group]
            cached = len(list(takewhile(known.__contains__, prefixes)))
            # The last term spreads new prefixes over the caches when the groups are idle.
            return -cached, self._requests[group], self._tokens[group], len(known)

        return min((g for g, count in enumerate(self._requests) if count < most), key=cost)

    def _hash_prefixes(self, token_ids: Sequence[int]) -> list[int]:
        hashes, size = [0], self._page_size
        for end in range(size, len(token_ids) + 1, size):
            hashes.append(hash((hashes[-1], *token_ids[end - size : end])))
        return hashes[1:]
