"""What the front end and the ranks send each other."""

import msgspec

from distributed.agreement import BatchCounts
from distributed.tcp_link import Outage
from graph_runner.plan import CapturePlan, RunnerCounters
from model_executor.planning.config import ExecutorConfig
from model_executor.updates.commands import Command
from scheduler.config import SchedulerConfig
from scheduler.requests import Progress, RequestSpec
from scheduler.scheduler import SchedulerLoad
from scheduler.speculation_switch import SwitchStatus
from scheduler.step_plan import StepPlan


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Hello(Message):
    """A rank's first message: where it listens."""

    rank: int
    host: str
    pid: int
    inbox: str
    agreement: str
    rendezvous: str | None  # Where torch's process groups meet. Only rank 0 gives it.


class RankOptions(msgspec.Struct, frozen=True):
    model_paths: list[tuple[str, str | None]]  # Each model's folder or hub name, and its commit.
    dummy_weights: bool
    log_level: str
    dist_timeout: float
    time_collectives: bool


class Setup(Message):
    """To every rank, once all have said hello."""

    config: ExecutorConfig
    options: RankOptions
    peers: list[Hello]
    fetchers: list[int]  # The first rank of each node, which fetches that node's files.


class Fetched(Message):
    """A node's model files. The front end compares all nodes', then tells each node's ranks."""

    rank: int
    checkpoints: list[str | None]  # Each model's folder, or None for random weights.
    digests: dict[str, str]


class Submit(Message):
    requests: list[tuple[RequestSpec, int]]  # Each request, and its number of choices.
    grammars: dict[int, str] = {}


class Vocabulary(Message):
    """The tokenizer that grammars need. A leader gets it before its first grammar."""

    tokenizer_json: str
    tokenizer_size: int
    eos_token_ids: list[int]


class Compiled(Message):
    """A leader's compiler thread wakes the main loop, because a grammar is ready."""


class Profile(Message):
    """Starts a profile on every rank, or with no `folder` stops it. Each answers `Profiled`."""

    folder: str | None
    steps: int = 0


class Abort(Message):
    request_ids: list[int]


class EndPull(Message):
    """No prefill server still writes a request's pages."""

    request_id: int
    goes_on: bool  # If not, the request has ended.
    is_filled: bool = False  # If not, its pages hold nothing that may be read or cached.


class Push(Message):
    """To a leader, who passes it to its followers: write `pages` into a decode server's."""

    push_id: int
    pages: list[int]
    page_maps: list[bytes]  # One for each rank of the group that receives them.
    remote_pages: list[int]


class GetStatus(Message):
    """Asks a leader for its `Status`. A leader answers in the order in which it was asked."""

    flush_cache: bool


class Hold(Message):
    """A leader plans no step until `GoOn`. It answers with its `Status` once none is in flight.

    It still serves other groups' steps, so no rank runs any once every leader has answered.
    """

    retracts: bool  # Its running requests give their pages back, and wait.


class GoOn(Message):
    pass


class Change(Message):
    """To held leaders, who pass it to their followers. Every rank answers `Changed`."""

    command: Command


class RunStep(Message):
    """A leader tells its followers what to run in the next step."""

    plan: StepPlan
    all_counts: list[BatchCounts]


class StepMasks(Message):
    """A step's grammar masks, which follow its `RunStep` if any request has a grammar."""

    tokens: int
    bits: bytes


ToLeader = Submit | Vocabulary | Abort | EndPull | Push | GetStatus | Hold | GoOn | Change
ToRank = Setup | Fetched | ToLeader | Compiled | Profile | RunStep | StepMasks


class CollectiveTime(msgspec.Struct, frozen=True):
    op: str
    ranks: int
    rows: int
    bytes: int
    ms: float
    gb_per_s: float


class Ready(Message):
    rank: int
    page_count: int
    limits: SchedulerConfig  # Slot state may have lowered some, to fit in memory.
    resolved_flags: dict[str, str]
    capture_plans: list[CapturePlan]
    collectives: list[CollectiveTime]
    free_gpu_bytes: int  # After start-up. It is 0 on a CPU.
    page_map: bytes = b""  # With disaggregation: how another server finds this rank's pages.


class Heartbeat(Message):
    rank: int
    step: int
    busy_seconds: float  # Time spent in this step; 0 while idle or loading, which have no limit.
    where: str
    waits_for_peers: bool
    outage: Outage | None = None  # The longest among the links on which this rank sends.


class Failed(Message):
    cause: str


class Admitted(Message):
    """Requests that leave the queue in this step. The front end times them on its own clock."""

    request_ids: list[int]


class NewTokens(Message):
    progress: list[Progress]
    group: int


class PagesReady(Message):
    """From each rank of a group, once it has run the step that lists these among its handovers."""

    group: int
    request_id: int
    pages: list[int]


class Pushed(Message):
    """From each rank of a group, once it has stopped writing for a `Push`."""

    push_id: int
    error: str | None


class GrammarFailed(Message):
    request_id: int
    cause: str


class Profiled(Message):
    rank: int
    path: str | None
    error: str | None


class Changed(Message):
    rank: int
    error: str | None  # It is empty if the command failed only on other ranks.
    problem: str | None  # Why the rank cannot generate now, if it cannot.


class Status(Message):
    group: int
    load: SchedulerLoad
    counters: dict[str, RunnerCounters]  # By runner.
    switch: SwitchStatus | None = None  # With adaptive speculation.


Output = Admitted | NewTokens | GrammarFailed | PagesReady | Pushed
ToFrontEnd = Hello | Fetched | Ready | Heartbeat | Failed | Output | Profiled | Changed | Status
