"""The main loop of a rank that runs its leader's steps."""

from typing import Any, NamedTuple

import numpy as np

from distributed.agreement import StepRecord
from distributed.network import Network
from distributed.transport import Inbox, Outbox
from model_executor.executor import Executor
from model_executor.sampling.deferred import Masks
from runtime.messages import Change, Profile, Push, RunStep, StepMasks, ToFrontEnd
from runtime.rank.changes import Changes
from runtime.rank.heartbeat import HeartbeatThread
from runtime.rank.profiling import Profiler
from runtime.rank.transfers import Transfers


class RankChannels(NamedTuple):
    rank: int
    network: Network
    inbox: Inbox[Any]
    agreement: Inbox[StepRecord]
    front_end: Outbox[ToFrontEnd]
    heartbeat: HeartbeatThread
    transfers: Transfers | None = None


class Follower:
    def __init__(self, channels: RankChannels, executor: Executor, changes: Changes) -> None:
        self._changes = changes
        self._channels = channels
        self._executor = executor
        self._profiler = Profiler(channels.rank)

    def step(self) -> None:
        self._channels.heartbeat.mark_idle()
        step: RunStep = self._next_from_leader()
        self._channels.heartbeat.begin_step()
        self._executor.run(step.plan, step.all_counts, read=False, masks=self._receive_masks)
        if transfers := self._channels.transfers:
            transfers.follow(step.plan)
        self._profiler.count_step()

    def _receive_masks(self, _: object) -> Masks:
        masks: StepMasks = self._next_from_leader()
        return np.frombuffer(masks.bits, np.int32).reshape(masks.tokens, -1)

    def _next_from_leader(self) -> Any:
        while isinstance(message := self._channels.inbox.receive(), Profile | Change | Push):
            if isinstance(message, Push):
                assert self._channels.transfers
                self._channels.transfers.push(message)
                continue
            if isinstance(message, Change):
                self._channels.front_end.send(self._changes.handle(message))
                continue
            with self._channels.heartbeat.busy():
                self._channels.front_end.send(self._profiler.handle(message))
        return message
