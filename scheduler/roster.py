"""The requests that a scheduler holds, grouped by the call that they came in."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable
from itertools import count

from scheduler.cache.prefix_key import Salt
from scheduler.config import SchedulerConfig
from scheduler.live_request import Call, Request
from scheduler.requests import RequestSpec
from scheduler.step_plan import PADDING_INDEX

SortKey = tuple[int, ...]
Entry = tuple[SortKey, Request]


class Roster:
    """Tracks which requests wait and which run, and hands out the request indices.

    Only the first waiting request of each call is in line. The line is kept sorted twice, by
    `sort_key` and by `size`, so that a step's cost does not grow with the number that wait.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        sort_key: Callable[[Request], SortKey],
        size: Callable[[Request], int],
    ) -> None:
        self.waiting: dict[int, Request] = {}
        self.running: dict[int, Request] = {}  # In order of admission.
        self.calls_running_several: dict[
            Call, None
        ] = {}  # Those with two or more running requests.
        self._priorities = Counter[int]()  # Of the running requests.
        self._config = config
        self._sort_key = sort_key
        self._size = size
        self._free_indices = list(range(config.max_running_requests, PADDING_INDEX, -1))
        self._calls: dict[int, Call] = {}
        self._turns = count(1)
        self._epochs = count(1)
        self._epoch: Salt = ()
        self._in_order: list[Entry] = []
        self._by_size: list[Entry] = []
        self._entries: dict[Call, tuple[Entry, Entry]] = {}  # Each call's entries in both lists.
        self._changed: dict[Call, None] = {}  # The calls whose entries are out of date.

    @property
    def has_free_index(self) -> bool:
        return bool(self._free_indices)

    def runs_any_below(self, priority: int) -> bool:
        return any(other < priority for other in self._priorities)

    def first_in_line(self) -> Request | None:
        self._update_line()
        return self._in_order[0][1] if self._in_order else None

    def shortest_in_line(self, limit: int) -> list[tuple[int, Request]]:
        """Up to `limit` requests, each with its size when it last joined the line."""
        self._update_line()
        return [(key[0], request) for key, request in self._by_size[:limit]]

    def add(self, spec: RequestSpec) -> None:
        call_id = spec.id if spec.call_id is None else spec.call_id
        if (call := self._calls.get(call_id)) is None:
            call = self._calls[call_id] = Call(call_id, spec.priority)
        self.waiting[spec.id] = call.waiting[spec.id] = Request.of(spec, call, self._config)
        self.waiting[spec.id].enter_epoch(self._epoch)
        self._mark_changed(call)

    def begin_epoch(self) -> None:
        """No request that starts later shares a prefix with one that is running now."""
        self._epoch = (next(self._epochs),)
        for request in self.waiting.values():
            request.enter_epoch(self._epoch)

    def start(self, request: Request, cached_tokens: int) -> None:
        """Give a waiting request a request index."""
        call, request_id = request.call, request.spec.id
        del self.waiting[request_id], call.waiting[request_id]
        self.running[request_id] = call.running[request_id] = request
        self._priorities[call.priority] += 1
        request.start(self._free_indices.pop(), cached_tokens)
        self._mark_changed(call)

    def requeue(self, request: Request) -> None:
        """Make a running request wait. It keeps its turn, and is the next of its call to run."""
        call, request_id = request.call, request.spec.id
        self._free_index(request)
        self.waiting[request_id] = call.waiting[request_id] = request
        request.enter_epoch(self._epoch)
        call.waiting.move_to_end(request_id, last=False)
        self._mark_changed(call)

    def remove(self, request: Request) -> None:
        call, request_id = request.call, request.spec.id
        if request.is_running:
            self._free_index(request)
        else:
            del self.waiting[request_id], call.waiting[request_id]
        if not (call.waiting or call.running):
            del self._calls[call.id]
        self._mark_changed(call)

    def limit_running(self, call: Call, limit: int | None) -> None:
        """Keep a call out of the line while it runs `limit` requests. None lifts the limit."""
        call.running_limit = limit
        self._mark_changed(call)

    def _free_index(self, request: Request) -> None:
        del self.running[request.spec.id], request.call.running[request.spec.id]
        self._priorities[request.call.priority] -= 1
        if not self._priorities[request.call.priority]:
            del self._priorities[request.call.priority]
        self._free_indices.append(request.request_index)
        request.request_index = PADDING_INDEX

    def _mark_changed(self, call: Call) -> None:
        if call.waiting or call in self._entries:
            self._changed[call] = None
        else:
            self._changed.pop(call, None)
        if len(call.running) > 1:
            self.calls_running_several[call] = None
        else:
            self.calls_running_several.pop(call, None)

    def _update_line(self) -> None:
        lines = (self._in_order, self._by_size)
        for call in self._changed:
            if call in self._entries:
                for line, entry in zip(lines, self._entries.pop(call), strict=True):
                    del line[bisect_left(line, entry)]
            if not call.waiting or len(call.running) == call.running_limit:
                continue
            request = next(iter(call.waiting.values()))
            request.turn = request.turn or next(self._turns)
            # Turns are unique, so sorting never has to compare two requests.
            entries = (
                (self._sort_key(request), request),
                ((self._size(request), request.turn), request),
            )
            self._entries[call] = entries
            for line, entry in zip(lines, entries, strict=True):
                insort(line, entry)
        self._changed.clear()
