"""Predicts which requests a scheduler has room for, so that the front end can limit the rest."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from scheduler.cache.prefix_key import PrefixKey
from scheduler.config import SchedulerConfig
from scheduler.footprint import pages_held

# Past this many requests that do not fit, all later ones are taken to wait too.
MAX_SKIPPED = 1024


class Demand(NamedTuple):
    prompt: PrefixKey
    length: int  # The prompt's tokens, and the output's so far.
    has_started: bool = False


def with_room(demands: Iterable[Demand], config: SchedulerConfig, page_count: int) -> list[int]:
    """The positions in `demands`, a group's requests from oldest to newest, of those that run."""
    max_running = config.max_running_requests
    candidates = list(islice(demands, max_running + MAX_SKIPPED))
    first = candidates[:max_running]
    if sum(config.pages_for(demand.length) + 1 for demand in first) <= page_count:
        return list(range(len(first)))  # They fit even if they share nothing, so skip the hashing.
    fitting: list[int] = []
    held: set[bytes] = set()
    free_pages = page_count
    for index, (prompt, length, has_started) in enumerate(candidates):
        shared = prompt.count_in(held, prompt.reusable_pages)
        cost = pages_held(config, config.pages_for(length) - shared)
        spare = 0 if has_started else len(fitting)  # Admission leaves a page for each that runs.
        if cost + spare > free_pages:
            continue
        fitting.append(index)
        if len(fitting) == max_running:
            break
        free_pages -= cost
        if config.radix_cache:
            held.update(map(prompt.digest, range(shared + 1, prompt.full_pages + 1)))
    return fitting
