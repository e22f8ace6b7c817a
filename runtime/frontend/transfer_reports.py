"""Gathers the reports that each rank of a group makes on a transfer between servers."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from itertools import count

from runtime.frontend.generation import Generation
from runtime.frontend.rank_link import RankLink
from runtime.messages import EndPull, PagesReady, Push, Pushed


class TransferReports:
    def __init__(self, link: RankLink, live: Mapping[int, Generation]) -> None:
        self._link = link
        self._live = live
        self._ready = defaultdict[int, int](int)  # By request: how many ranks have reported.
        self._push_ids = count()
        self._pushes: dict[int, tuple[asyncio.Future[str | None], list[str | None]]] = {}

    def push(
        self, group: int, pages: list[int], page_maps: list[bytes], remote_pages: list[int]
    ) -> asyncio.Future[str | None]:
        """Write pages to another server. Resolves, to any error, once all ranks have stopped."""
        push_id, ended = next(self._push_ids), asyncio.Future[str | None]()
        self._pushes[push_id] = ended, []
        self._link.send(group, Push(push_id, pages, page_maps, remote_pages))
        return ended

    def add(self, report: PagesReady | Pushed) -> None:
        if isinstance(report, Pushed):
            ended, errors = self._pushes[report.push_id]
            errors.append(report.error)
            if len(errors) == self._link.group_size:
                del self._pushes[report.push_id]
                ended.set_result(next(filter(None, errors), None))
            return
        self._ready[report.request_id] += 1
        if self._ready[report.request_id] < self._link.group_size:
            return
        del self._ready[report.request_id]
        if (generation := self._live.get(report.request_id)) and generation.job.pairing:
            generation.job.pairing.pages_ready(generation, report.pages)
        else:
            self._link.send(report.group, EndPull(report.request_id, goes_on=False))
