"""Chooses a request's attention group, by the prefixes that each group holds and by its load."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.frontend.prefix_blocks import Block, RecentBlocks, blocks_of
from scheduler.cache.prefix_key import PrefixKey, Salt
from scheduler.config import SchedulerConfig
from scheduler.footprint import token_pages

# A group is too busy to be chosen once it has this many more requests than the least busy one.
SLACK_REQUESTS = 4
SLACK_FRACTION = 0.25
# A match below this share of the prompt is a template, which every group should come to hold.
SIGNIFICANT_MATCH = 0.25
# An idle group may recompute this many tokens that a busy group has cached, to take work from it.
CHEAP_PREFIX_TOKENS = 1024


class Prompt(NamedTuple):
    token_ids: Sequence[int]
    choices: int = 1
    pinned_group: int | None = None
    salt: Salt = ()


@dataclass(eq=False)
class Route:
    """Where a prompt and all of its choices run."""

    group: int
    key: PrefixKey
    blocks: list[Block]
    choices: int
    missing_tokens: int  # The prompt tokens that the group did not have.


@dataclass
class _Group:
    recent: RecentBlocks
    routes: dict[Route, int] = field(default_factory=dict)  # Each route's count of live choices.
    requests: int = 0
    tokens: float = 0  # The missing tokens of its live requests.
    tokens_ever: int = 0  # The missing tokens of every request that it was sent.


class Router:
    """Remembers the prefixes that it sent to each group, in place of asking the groups' caches."""

    def __init__(
        self, page_counts: Sequence[int], limits: SchedulerConfig, cached_pages: Sequence[int] = ()
    ) -> None:
        """`cached_pages` is what each group can cache, if a host tier adds to its pool."""
        self.page_counts = page_counts
        self.limits = limits
        self._groups = [
            _Group(RecentBlocks(token_pages(limits, count) * limits.page_size))
            for count in cached_pages or page_counts
        ]
        self._uses_prefixes = limits.radix_cache and len(page_counts) > 1

    def assign(self, prompts: Iterable[Prompt]) -> list[Route]:
        """Route a call's prompts. The caller must then `accept` or `cancel` the routes."""
        routes = []
        # Until the call is accepted, its prefixes are kept apart from those that the groups hold.
        pending = [set[bytes]() for _ in self._groups]
        for token_ids, choices, pinned_group, salt in prompts:
            key = PrefixKey(token_ids, self.limits.page_size, self.limits.lookahead, salt)
            blocks = blocks_of(token_ids, key.page_size, salt) if self._uses_prefixes else []
            missing = [
                _missing_tokens(len(token_ids), blocks, group, own)
                for group, own in zip(self._groups, pending, strict=True)
            ]
            index = pinned_group
            if index is None:
                index = self._choose(len(token_ids), blocks, missing)
            route, group = Route(index, key, blocks, choices, missing[index]), self._groups[index]
            pending[index].update(block.digest for block in blocks)
            group.routes[route] = choices
            group.requests += choices
            group.tokens += route.missing_tokens
            group.tokens_ever += route.missing_tokens
            routes.append(route)
        return routes

    def accept(self, routes: Iterable[Route]) -> None:
        for route in routes:
            self._groups[route.group].recent.add(route.blocks)

    def cancel(self, routes: Iterable[Route]) -> None:
        """Undo `assign` for a call that was refused."""
        for route in routes:
            self.release(route, route.choices)
            self._groups[route.group].tokens_ever -= route.missing_tokens

    def release(self, route: Route, choices: int = 1) -> None:
        """Note that some of a route's choices have ended."""
        group = self._groups[route.group]
        group.requests -= choices
        group.tokens -= route.missing_tokens * choices / route.choices
        group.routes[route] -= choices
        if not group.routes[route]:
            del group.routes[route]

    def forget(self) -> None:
        for group in self._groups:
            group.recent.clear()

    def _choose(self, length: int, blocks: list[Block], missing: list[int]) -> int:
        least = min(group.requests for group in self._groups)
        too_many = least + max(SLACK_REQUESTS, least * SLACK_FRACTION)

        def cost(index: int) -> tuple[int, ...]:
            group = self._groups[index]
            is_too_busy = group.requests >= too_many
            is_full = group.requests >= self.limits.max_running_requests
            # `tokens_ever` spreads new prefixes over the caches when the groups are idle.
            return is_too_busy, is_full, missing[index], round(group.tokens), group.tokens_ever

        best = min(range(len(self._groups)), key=cost)
        if least or not self._groups[best].requests:
            return best
        idle = min((i for i, group in enumerate(self._groups) if not group.requests), key=cost)
        # A long prefix is worth a second copy if clients share it, as they do a system prompt.
        # A conversation's own history is not, so its next turn stays where that is cached.
        is_cheap = missing[idle] - missing[best] <= CHEAP_PREFIX_TOKENS
        if is_cheap:
            return idle
        cached = next(block for block in blocks if block.end == length - missing[best])
        is_shared = any(cached in route.blocks for route in self._groups[best].routes)
        return idle if is_shared else best


def _missing_tokens(length: int, blocks: list[Block], group: _Group, pending: set[bytes]) -> int:
    def is_new(block: Block) -> bool:
        return block.digest not in group.recent.sizes and block.digest not in pending

    held = bisect_left(blocks, True, key=is_new)
    cached = blocks[held - 1].end if held else 0
    return length - cached if cached >= SIGNIFICANT_MATCH * length else length
