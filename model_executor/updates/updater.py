"""Carries out a command on one rank. All ranks accept it, or all refuse it."""

import json
import logging
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from distributed.update_group import UpdateGroup
from model_executor.layers.decoder import Decoder
from model_executor.specs.model import EMBEDDING
from model_executor.startup.devices import RankContext
from model_executor.updates import commands
from model_executor.updates.intake import Intake
from model_executor.updates.regions import Region
from model_executor.updates.sources import Sent, arrivals, read_file
from model_executor.weights.checkpoint import digest_files, fetch_weights
from model_executor.weights.stored_tensors import open_checkpoint

logger = logging.getLogger(__name__)
# Within `watched(seconds)`, the rank counts as stuck only if it takes that much longer than a step.
Watched = Callable[[float], AbstractContextManager[None]]


class Refused(Exception):
    """A command failed on some rank. The message is empty on the ranks where it did not."""


class Updater:
    def __init__(self, context: RankContext, decoders: Sequence[Decoder], watched: Watched) -> None:
        self._context = context
        self._watched = watched
        self._target = Intake(decoders[0])
        # An MTP draft's tensors lie among the target's, under a prefix of their own.
        self._drafts = [Intake(one) for one in decoders[1:] if one.spec.naming.only_prefix]
        self._groups: dict[str, tuple[UpdateGroup, float]] = {}  # Each with its time limit.
        self._senders: set[str] = set()  # The groups that took part in this series of updates.
        self._has_lost_sender = False

    @property
    def problem(self) -> str | None:
        """Why this rank cannot generate, if it cannot."""
        regions = self._context.regions
        if regions.weights.is_released or regions.draft.is_released or regions.cache.is_released:
            return "the server's memory is released; call /resume_memory_occupation"
        return self._target.problem

    def run(self, command: commands.Command) -> None:
        """No step may be running on any rank, and every rank must call it."""
        self._synchronize()
        if isinstance(command, commands.Update):
            self._settle_if_whole()
        match command:
            case commands.JoinGroup():
                self._join(command)
            case commands.LeaveGroup():
                self._group(command.name)
                self._leave(command.name)
            case commands.FromDisk():
                self._from_disk(command)
            case commands.FromTensors():
                self._from_tensors(command)
            case commands.FromGroup():
                self._from_group(command)
            case commands.Settle():
                self._settle(command)
            case commands.Release():
                self._release(command)
            case commands.Resume():
                with self._together():
                    for region in self._regions(command.tags):
                        region.resume()
        self._synchronize()

    def _join(self, command: commands.JoinGroup) -> None:
        """A trainer that starts again takes over its group's name."""
        name, device = command.name, self._context.device
        if command.backend == "nccl" and device.type != "cuda":
            raise Refused("the backend nccl needs a GPU, and the server is on a CPU; use gloo")
        self._leave(name)
        device = device if command.backend == "nccl" else torch.device("cpu")
        rank, seconds = command.rank_offset + self._context.rank, command.seconds
        with (
            self._leaving_on_failure(name),
            self._together("joining the group failed: "),
            self._watched(3 * seconds),  # Torch tries the store twice, and then meets the peers.
        ):
            group = UpdateGroup(command.address, name, rank, command.size, device, seconds)
            self._groups[name] = group, seconds

    def _group(self, name: str) -> tuple[UpdateGroup, float]:
        if name not in self._groups:
            raise Refused(f"the server is in no group called {name!r}")
        return self._groups[name]

    def _leave(self, name: str) -> None:
        if name in self._senders:
            self._has_lost_sender |= not self._has_trainer(name)
            self._senders.remove(name)
        if name in self._groups:
            self._groups.pop(name)[0].close()

    def _has_trainer(self, name: str) -> bool:
        group, seconds = self._groups[name]
        with self._watched(seconds):
            return group.has_trainer()

    def _receive(self, name: str, size: int) -> Tensor:
        group, seconds = self._groups[name]
        with self._watched(seconds):
            return group.receive(size)

    def _from_disk(self, command: commands.FromDisk) -> None:
        with ExitStack() as files:
            with self._together():
                self._check_resumed()
                folder = fetch_weights(command.model_path)
                (_, whole), *drafts = parts = [
                    (intake, files.enter_context(open_checkpoint(folder, intake.naming)))
                    for intake in self._intakes(command)
                ]
                self._target.check_whole(folder, whole)
                for draft, stored in drafts:
                    draft.check(stored)
                digest = zlib.crc32(json.dumps(digest_files([folder])).encode())
            if len(set(self._context.groups.host.share(digest))) > 1:
                raise Refused(f"the ranks found different files in {command.model_path!r}")
            with self._writing():
                for intake, stored in parts:
                    intake.write_checkpoint(stored)

    def _from_tensors(self, command: commands.FromTensors) -> None:
        with self._together():
            tensors = read_file(command.file)
            alone = self._check(command, tensors)
            self._target.check_head(self._target.named(tensors, alone))
        with self._writing():
            for tensor in tensors:
                for intake in self._intakes(command):
                    intake.write_sent(tensor, alone)

    def _from_group(self, command: commands.FromGroup) -> None:
        self._group(command.name)
        tensors, receive = [*map(Sent, command.tensors)], partial(self._receive, command.name)
        lost = "the update failed, so the server has left the group: "
        try:
            with self._together():
                alone = self._check(command, tensors)
        except Refused:  # The trainer is sending already, and would wait for ever.
            with self._leaving_on_failure(command.name), self._together(lost):
                deque(arrivals(tensors, command.is_flattened, receive), maxlen=0)
            raise
        self._senders.add(command.name)
        with self._leaving_on_failure(command.name), self._writing(lost):
            received = arrivals(tensors, command.is_flattened, receive)
            try:
                for tensor in received:
                    for intake in self._intakes(command):
                        intake.write_sent(tensor, alone)
            finally:  # After a failed write, the trainer and the other ranks still wait.
                deque(received, maxlen=0)

    def _intakes(self, command: commands.Update) -> list[Intake]:
        return [self._target, *self._drafts] if command.with_draft else [self._target]

    def _check(self, command: commands.Update, tensors: Sequence[Sent]) -> bool:
        """Returns whether the call lacks the embedding."""
        self._check_resumed()
        alone = EMBEDDING not in self._target.named(tensors, alone=False)
        for intake in self._intakes(command):
            intake.check(intake.named(tensors, alone))
        return alone

    def _check_resumed(self) -> None:
        regions = self._context.regions
        if regions.weights.is_released or regions.draft.is_released:
            raise ValueError("the weights are released; resume them before an update")

    def _settle(self, command: commands.Settle) -> None:
        has_vanished = command.trainer == "vanished"
        if command.trainer == "unknown":
            has_vanished = self._has_lost_sender or not all(map(self._has_trainer, self._senders))
        target = self._target
        # Ranks hold different tensors, so each of these may be true on a different rank.
        facts = has_vanished, target.has_changed, not target.is_all_fresh
        if all(map(self._on_any_rank, facts)):
            target.tear("the trainer went away in mid-update")
        target.settle()
        self._senders.clear()
        self._has_lost_sender = False

    def _settle_if_whole(self) -> None:
        """Once every tensor is new, the next update begins another series, even within a pause."""
        if not self._on_any_rank(not self._target.is_all_fresh):
            self._settle(commands.Settle("finished"))

    def _release(self, command: commands.Release) -> None:
        with self._together():
            if "weights" in command.tags and not self._context.config.keeps_released_weights:
                self._target.lose("the weights were released")
            for region in self._regions(command.tags):
                region.release()
            torch.cuda.empty_cache()

    def _regions(self, tags: Sequence[commands.Tag]) -> list[Region]:
        """The graphs' own memory is small, and stays."""
        weights, draft, cache = self._context.regions
        by_tag = {"weights": [weights, draft], "kv_cache": [cache], "cuda_graph": []}
        return [region for tag in tags for region in by_tag[tag]]

    @contextmanager
    def _together(self, context: str = "") -> Iterator[None]:
        """If the block fails on any rank, raise `Refused` on all of them."""
        cause = None
        try:
            yield
        except Exception as error:
            logger.debug("A command failed", exc_info=True)
            cause = context + (str(error).strip().partition("\n")[0] or type(error).__name__)
        if self._on_any_rank(cause is not None):
            raise Refused(cause or "")

    @contextmanager
    def _writing(self, context: str = "") -> Iterator[None]:
        try:
            with self._together(context):
                yield
                self._synchronize()
        except Refused:
            if self._on_any_rank(self._target.has_changed):
                self._target.tear("an update failed after it had begun to write")
            raise

    @contextmanager
    def _leaving_on_failure(self, name: str) -> Iterator[None]:
        """A group is out of step after a failure, and leaving it also ends the trainer's wait."""
        try:
            yield
        except Refused:
            self._senders.discard(name)  # Asking after a stuck trainer would double the wait.
            self._leave(name)
            raise

    def _on_any_rank(self, fact: bool) -> bool:
        return any(self._context.groups.host.share(fact))

    def _synchronize(self) -> None:
        if self._context.device.type == "cuda":
            torch.cuda.synchronize()
