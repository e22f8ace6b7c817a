"""The step agreement: leaders exchange one record a step and derive one shape from them all."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from distributed.topology import round_up
from distributed.transport import Inbox, Outbox


class StepNeed(msgspec.Struct, frozen=True, array_like=True):
    """What one group wants to run. An idle group has no rows and is uniform."""

    rows: int
    uniform: bool  # It only decodes, so it votes for the decode graph.


class StepShape(msgspec.Struct, frozen=True, array_like=True):
    """How a step runs. The tuples have an entry for each group that takes part."""

    replay: bool
    real_rows: tuple[int, ...]
    padded_rows: tuple[int, ...]

    @property
    def packed(self) -> bool:
        """Whether groups keep their own sizes, rather than all padding to the largest."""
        return len(set(self.padded_rows)) > 1


def decide_step(needs: Sequence[StepNeed], capture_bs: Sequence[int], align: int) -> StepShape:
    """The shape of a step. It is pure, so every leader reaches the same answer."""
    real = tuple(need.rows for need in needs)
    fitting = bisect_left(capture_bs, max(real))
    if fitting < len(capture_bs) and all(need.uniform for need in needs):
        return StepShape(True, real, (capture_bs[fitting],) * len(needs))
    # An idle group runs padding rather than nothing, so no kernel ever sees zero rows.
    padded = tuple(round_up(max(rows, 1), align) for rows in real)
    # A padded gather moves D * max rows; a packed one is an all-reduce, which moves 2 * sum.
    if len(needs) * max(padded) <= 2 * sum(padded):
        padded = (max(padded),) * len(needs)
    return StepShape(False, real, padded)


class StepRecord(msgspec.Struct, frozen=True, array_like=True):
    step: int
    group: int
    need: StepNeed


class Agreement:
    """A leader's link to the other leaders. It runs on the host and never waits for a device."""

    def __init__(self, group: int, addresses: Sequence[str]) -> None:
        self.inbox: Inbox[StepRecord] = Inbox(addresses[group], StepRecord)
        self._peers: Outbox[StepRecord] = Outbox(*addresses[:group], *addresses[group + 1 :])
        self._group = group
        self._group_count = len(addresses)
        self.steps = 0  # Agreed so far.
        # A peer that has heard from everyone may already be one step ahead.
        self._heard: defaultdict[int, dict[int, StepNeed]] = defaultdict(dict)

    def peer_is_waiting(self) -> bool:
        """Whether another leader has opened the next step."""
        return self.steps in self._heard or self.inbox.has_message()

    def exchange(self, need: StepNeed) -> list[StepNeed]:
        """Publish this group's need, and return every group's."""
        self._peers.send(StepRecord(self.steps, self._group, need))
        needs = self._heard[self.steps]
        needs[self._group] = need
        while len(needs) < self._group_count:
            record = self.inbox.receive()
            self._heard[record.step][record.group] = record.need
        del self._heard[self.steps]
        self.steps += 1
        return [needs[group] for group in range(self._group_count)]
