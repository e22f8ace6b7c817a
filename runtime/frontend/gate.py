"""Where new calls wait while generation is paused, or while the weights change."""

from collections.abc import Mapping

from runtime.frontend.generation import Job
from runtime.frontend.rank_link import RankLink
from runtime.messages import Abort, Submit


class Gate:
    def __init__(self, link: RankLink) -> None:
        self.is_paused = False  # If set, the leaders stay held and the gate stays closed.
        self.refusal: str | None = None  # If set, new calls are refused, and this is why.
        self._link = link
        self._is_open = True
        self._waiting: dict[Job, list[Mapping[int, Submit]]] = {}

    def submit(self, job: Job, by_group: Mapping[int, Submit]) -> None:
        if not self._is_open:
            self._waiting.setdefault(job, []).append(by_group)
            return
        for group, message in by_group.items():
            self._link.send(group, message)

    def holds(self, job: Job) -> bool:
        return job in self._waiting

    def withdraw(self, job: Job) -> None:
        self._waiting.pop(job, None)

    def close(self) -> None:
        self._is_open = False

    def open(self) -> None:
        waiting, self._waiting, self._is_open = self._waiting, {}, True
        for job, parts in waiting.items():
            for by_group in parts:
                self.submit(job, by_group)
            # A leader ignored these aborts, because it did not know the requests yet.
            if ended := [one.id for one in job.generations if one.finish]:
                for group in set[int]().union(*parts):
                    self._link.send(group, Abort(ended))
