"""One attention group's scheduling limits."""

from typing import Literal

import msgspec

from distributed.topology import ceil_div

MAX_DRAFT_STEPS = 15
MAX_CANVAS_LENGTH = 128

WritePolicy = Literal["write_through", "write_through_selective", "write_back"]


class HostLimits(msgspec.Struct, frozen=True):
    """The size of a group's host tier. Pages are counted as the KV pool's are."""

    pages: int
    snapshots: int
    write_policy: WritePolicy = "write_through"


class SchedulerConfig(msgspec.Struct, frozen=True):
    max_running_requests: int
    chunk_size: int
    page_size: int
    context_length: int
    radix_cache: bool = True
    draft_steps: int = 0
    adaptive: bool = False  # Some steps may go without the draft's proposals.
    # For a diffusion model: the canvas's length, the mask token, and the canvases in one step.
    canvas_length: int = 0
    mask_id: int = 0
    max_canvases: int = 0
    # How many snapshots of slot state are kept. With any, a prefix is reused only up to a snapshot.
    snapshots: int = 0
    # How many confirmed tokens before the last one a draft model may not have read yet.
    unread_tail: int = 0
    # 1 if a draft's KV for a token also depends on the token after it.
    lookahead: int = 0
    # The most steps for which a prefill waits for other groups to have one too.
    max_prefill_delay: int = 0
    template_tail: int = 0  # A prompt's last snapshot precedes this many of its tokens.
    # The window of each layer table, which are numbered from 1, or None if it keeps every page.
    # With no layer tables, all layers keep their KV under table 0, beside the token ids.
    table_windows: tuple[int | None, ...] = ()
    disaggregation: Literal["prefill", "decode"] | None = None

    @property
    def rows_per_request(self) -> int:
        """The most that a decoding request adds to a step: its last token and the proposals."""
        return self.draft_steps + 1

    def decode_rows(self, speculates: bool) -> int:
        """A decoding request's rows in a step that does or does not speculate."""
        return self.rows_per_request if speculates else 1

    @property
    def max_sampled_rows(self) -> int:
        """The most rows that one forward samples tokens from."""
        canvas_rows = self.max_canvases * self.canvas_length
        return max(self.max_running_requests * self.rows_per_request, canvas_rows)

    @property
    def snapshot_slots(self) -> range:
        """The state slots for snapshots, which come after those of the running requests."""
        first = self.max_running_requests + 1
        return range(first, first + self.snapshots)

    @property
    def kv_tables(self) -> int:
        """How many page tables hold keys and values."""
        return len(self.table_windows) or 1

    def pages_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.page_size)

    def prefill_budget(self, decodes: int) -> int:
        """Decodes count against the chunk, but leave half of it, so prefill cannot starve."""
        return max(self.chunk_size - decodes * self.rows_per_request, (self.chunk_size + 1) // 2)

    @property
    def max_step_tokens(self) -> int:
        """The most tokens in one forward: of decodes and prefill together, or of canvases."""
        requests, rows_per_request = self.max_running_requests, self.rows_per_request
        mixed = (requests - 1) * rows_per_request + self.prefill_budget(requests - 1)
        most = min(
            max(mixed, requests * rows_per_request),
            requests * max(self.context_length, rows_per_request),
        )
        return max(most, self.max_canvases * self.canvas_length)
