"""How much of the KV pool a request takes, when sliding-window layers give their old pages back.

A pool's `page_count`, and every figure here that is not for one table, count a page of each layer
table together as one page. So a page still stands for `page_size` tokens in all of the layers.
"""

from bisect import bisect_right

from distributed.topology import ceil_div
from scheduler.config import SchedulerConfig


def first_visible_page(config: SchedulerConfig, window: int | None, index: int) -> int:
    """The earliest page that the first token of page `index` attends to."""
    return 0 if window is None else max(index - config.pages_for(window - 1), 0)


def table_pages(config: SchedulerConfig, window: int | None, pages: int, prefills: bool) -> int:
    """The most that a request of `pages` holds of one table, in decoding or also in prefill."""
    if window is None:
        return pages
    ahead = 2 * config.rows_per_request  # For the step in flight, and the one being planned.
    if prefills:
        ahead = max(ahead, config.chunk_size + config.canvas_length)
    # The window is kept from a page boundary before the tokens that a draft may yet read.
    behind = config.page_size - 1 + 2 * config.unread_tail + config.lookahead
    return min(pages, config.pages_for(window - 1) + config.pages_for(behind + ahead))


def pages_held(config: SchedulerConfig, pages: int, prefills: bool = False) -> int:
    """The most that a request of `pages` holds of the pool."""
    if not config.table_windows:
        return pages
    return ceil_div(_all_tables(config, pages, prefills), config.kv_tables)


def longest_request(config: SchedulerConfig, page_count: int) -> int:
    """The most tokens of a request that runs alone, up to the context length."""
    sizes = range(1, config.pages_for(config.context_length) + 1)
    pages = bisect_right(sizes, page_count, key=lambda size: pages_held(config, size, True))
    return min(pages * config.page_size, config.context_length)


def requests_fitting(config: SchedulerConfig, page_count: int, length: int) -> int:
    """How many requests of `length` tokens fit at once, of which the last is in prefill."""
    pages = config.pages_for(length)
    room = page_count - pages_held(config, pages, prefills=True)
    return 0 if room < 0 else 1 + room // pages_held(config, pages)


def token_pages(config: SchedulerConfig, page_count: int) -> int:
    """The pages of token ids that go with the pool: enough to fill it with the longest requests."""
    if not config.table_windows:
        return page_count
    pages = config.pages_for(config.context_length)
    pool = page_count * config.kv_tables
    return ceil_div(pool * pages, _all_tables(config, pages, prefills=False))


def _all_tables(config: SchedulerConfig, pages: int, prefills: bool) -> int:
    return sum(table_pages(config, window, pages, prefills) for window in config.table_windows)
