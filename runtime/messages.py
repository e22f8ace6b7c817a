"""What the front end and the ranks send each other, and where."""

from pathlib import Path
from typing import NamedTuple

import msgspec

from distributed.agreement import StepNeed
from graph_runner.plan import CapturePlan, RunnerCounters
from model_executor.config import ExecutorConfig
from scheduler.requests import Progress, RequestSpec
from scheduler.scheduler import SchedulerLoad
from scheduler.step_plan import StepPlan


class Addresses(NamedTuple):
    """Sockets in the launch's private folder."""

    folder: Path

    @property
    def front_end(self) -> str:
        return f"ipc://{self.folder}/front"

    @property
    def rendezvous(self) -> str:
        return f"file://{self.folder}/rendezvous"

    def setup(self, rank: int) -> str:
        return f"ipc://{self.folder}/setup{rank}"

    def work(self, rank: int) -> str:
        return f"ipc://{self.folder}/work{rank}"

    def agreement(self, group: int) -> str:
        return f"ipc://{self.folder}/agree{group}"


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Setup(Message):
    """To every rank, once."""

    config: ExecutorConfig
    log_level: str


class Fetched(Message):
    """To every rank, after `Setup`: each model's folder, or None for random weights."""

    checkpoints: list[str | None]


class Submit(Message):
    requests: list[tuple[RequestSpec, int]]  # Each with how many choices it has.


class Abort(Message):
    request_ids: list[int]


class Inquire(Message):
    """Answered with a `Status`, in order."""

    flush_cache: bool


ToLeader = Submit | Abort | Inquire


class RunStep(Message):
    """From a leader to its followers."""

    plan: StepPlan
    needs: list[StepNeed]


class Ready(Message):
    rank: int
    page_count: int
    resolved_flags: dict[str, str]
    capture_plans: list[CapturePlan]


class Failed(Message):
    cause: str


class NewTokens(Message):
    progress: list[Progress]


class Status(Message):
    group: int
    load: SchedulerLoad
    counters: dict[str, RunnerCounters]  # By runner.


ToFrontEnd = Ready | Failed | NewTokens | Status
