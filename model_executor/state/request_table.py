"""The device's entry for each live request. The host uploads only what a step plan changes."""

import struct
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from distributed.errors import StartupError
from distributed.topology import round_up
from model_executor.kernels.interface import Kernels, Tokens
from model_executor.state import table_layout as layout
from model_executor.upload import upload
from scheduler.config import SchedulerConfig
from scheduler.step_plan import StepPlan

_SETTINGS = struct.Struct("=iifffiQiii")  # The columns from LENGTH to DEFERRED.
_ADJUSTMENTS = struct.Struct("=ifffi")  # From PROMPT_LENGTH to BIAS_COUNT.


class RequestTable:
    def __init__(self, limits: SchedulerConfig, device: torch.device) -> None:
        self._table_width = round_up(limits.pages_for(limits.context_length), 16)
        self._width = layout.PAGES + (1 + len(limits.table_windows)) * self._table_width
        count = limits.max_running_requests + 1
        if count * self._width > 2**31:  # Kernels and uploads index it with 32 bits.
            raise StartupError(
                "the page tables are too large; raise --page-size, or lower --context-length or "
                "--max-running-requests"
            )
        self.entries = torch.zeros(count, self._width, dtype=torch.int32, device=device)
        tables = self.entries[:, layout.PAGES :].unflatten(1, (-1, self._table_width))
        self.page_tables = tables.transpose(0, 1)  # [tables, request indices, pages]
        self.pages = self.page_tables[0]
        self._has_layer_tables = bool(limits.table_windows)
        self._page_size = limits.page_size
        self.allocate_history(0)

    def allocate_history(self, page_count: int) -> None:
        """`history` has the token id in each KV slot, so that penalties see a cached prefix too."""
        self.history = self.entries.new_zeros(page_count + 1, self._page_size)

    def locate(self, tokens: Tokens, request_indices: Tensor) -> list[Tokens]:
        """`tokens`, whose KV slots are table 0's, and then the same under each layer table."""
        if not self._has_layer_tables:
            return [tokens]
        page_size, count = self._page_size, len(request_indices)
        pages = self.page_tables[1:, request_indices, tokens.positions // page_size]
        # Triton would compile its kernels again for a row that is not aligned to 16 bytes.
        slots = pages.new_empty(len(pages), round_up(count, 4))[:, :count]
        torch.add(tokens.positions % page_size, pages, alpha=page_size, out=slots)
        slots.mul_(tokens.kv_slots >= page_size)  # Padding stays in the padding page.
        return [tokens, *(tokens._replace(kv_slots=own) for own in slots)]

    def accept_tokens(
        self,
        kernels: Kernels,
        request_indices: Tensor,
        token_ids: Tensor,
        verified: int,
        rows_per_request: int,
        deferred: bool = False,
    ) -> None:
        """Advance each request past the sampled tokens that it keeps.

        The first `verified` tokens come `rows_per_request` to a request, and the rest one to each.
        """
        for part, size in ((slice(verified), rows_per_request), (slice(verified, None), 1)):
            if len(own := request_indices[part]):
                kernels.accept_tokens(self.entries, own, token_ids[part], size, deferred)

    def write_proposals(self, offset: int, request_indices: Tensor, token_ids: Tensor) -> None:
        """Propose `token_ids` for the position that lies `offset` after each request's last."""
        self.entries[:, layout.LAST_TOKEN + offset].scatter_(0, request_indices.long(), token_ids)

    def apply(self, plan: StepPlan) -> None:
        continued = [(c.request_index, c.next_id) for c in plan.chunks if c.next_id is not None]
        if not (plan.admissions or plan.new_pages or plan.page_runs or continued):
            return
        cells, values = array("i"), array("i")

        def write(request_index: int, column: int, run: Sequence[int]) -> None:
            start = request_index * self._width + column
            cells.extend(range(start, start + len(run)))
            values.extend(run)

        for admission in plan.admissions:
            sampling = admission.sampling
            settings = _SETTINGS.pack(
                admission.length - 1,
                admission.max_length,
                sampling.temperature,
                sampling.top_p,
                sampling.min_p,
                sampling.top_k,
                sampling.seed,
                admission.banned_until,
                len(admission.banned_ids),
                admission.adjustments is not None,
            )
            write(admission.request_index, layout.LENGTH, array("i", settings))
            write(admission.request_index, layout.BANNED_IDS, admission.banned_ids)
            write(admission.request_index, layout.LAST_TOKEN, admission.canvas)
            write(admission.request_index, layout.PAGES, admission.pages)
            if (adjustments := admission.adjustments) is not None:
                penalties = adjustments.repetition, adjustments.presence, adjustments.frequency
                packed = _ADJUSTMENTS.pack(
                    admission.prompt_length, *penalties, len(adjustments.biases)
                )
                biases = array("f", adjustments.biases.values()).tobytes()
                write(admission.request_index, layout.PROMPT_LENGTH, array("i", packed))
                write(admission.request_index, layout.BIAS_IDS, list(adjustments.biases))
                write(admission.request_index, layout.BIASES, array("i", biases))
        for new in plan.new_pages:
            write(new.request_index, layout.PAGES + new.index, [new.page])
        for run in plan.page_runs:
            column = layout.PAGES + run.table * self._table_width + run.index
            write(run.request_index, column, run.pages)
        for request_index, next_id in continued:
            write(request_index, layout.LAST_TOKEN, [next_id])
        targets, contents = upload(self.entries.device, cells, values)
        self.entries.view(-1).scatter_(0, targets.long(), contents)
