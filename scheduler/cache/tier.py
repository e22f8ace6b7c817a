"""What the cache managers ask of a tier behind the device's own cache."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from scheduler.live_request import Request
from scheduler.step_plan import Pool, StepPlan


class Part(NamedTuple):
    """Something on the device that a tier can hold: a page, a bundle or a snapshot."""

    pool: Pool
    pages: int  # The length of the prefix that it ends.
    digest: bytes  # That prefix's.
    places: Sequence[int]  # Its pages or its state slot. With none, it can only be marked as used.
    window: int | None = None  # Tells the bundles of one prefix apart.

    @property
    def key(self) -> tuple[bytes, int | None]:
        return self.digest, self.window


class Tier:
    """A second tier of the cache, which here is empty. Parts come lazily, so it costs nothing."""

    pages = used_pages = loaded_pages = 0

    @property
    def has_work(self) -> bool:
        """Whether a step should be planned even with no request."""
        return False

    def holds(self, pool: Pool, request: Request, pages: int, window: int | None = None) -> bool:
        """Whether it has the part that ends the first `pages` of a waiting request."""
        return False

    def delays(self, request: Request, pages: int) -> bool:
        """Whether a request that reuses `pages` should wait for a later step to be admitted."""
        return False

    def load(self, request: Request, parts: Iterable[Part]) -> None:
        """Fill `parts`, which it holds, for a request that is being admitted."""

    def offer(self, request: Request, parts: Iterable[Part], in_this_step: bool = False) -> None:
        """Note that a path's `parts` are cached, or will be once the step being planned has run."""

    def claim(self, request: Request, pool: Pool, places: Sequence[int]) -> None:
        """Note that `places` were just allocated, and so will be overwritten."""

    def note_copied(self, batch: int) -> None:
        """Note that all batches up to this one have finished on the leader."""

    def end_step(self, plan: StepPlan) -> None:
        """Write the step's copies into `plan`."""

    def flush(self) -> None:
        """Forget everything."""
