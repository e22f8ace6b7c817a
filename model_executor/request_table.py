"""The device's row for each live request. The host uploads only what a step plan changes."""

import struct
from array import array
from collections.abc import Sequence

import torch

from distributed.topology import round_up
from model_executor import table_layout as layout
from model_executor.upload import upload
from scheduler.config import SchedulerConfig
from scheduler.step_plan import StepPlan

_SETTINGS = struct.Struct("=iifffiQii")  # The columns from LENGTH to BANNED_COUNT.


class RequestTable:
    def __init__(self, limits: SchedulerConfig, device: torch.device) -> None:
        self._width = round_up(layout.PAGES + limits.pages_for(limits.context_length), 16)
        rows = limits.max_running_requests + 1
        self.rows = torch.zeros(rows, self._width, dtype=torch.int32, device=device)
        self.pages = self.rows[:, layout.PAGES :]

    def apply(self, plan: StepPlan) -> None:
        if not (plan.admissions or plan.new_pages):
            return
        cells, values = array("i"), array("i")

        def write(row: int, column: int, run: Sequence[int]) -> None:
            start = row * self._width + column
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
            )
            write(admission.row, layout.LENGTH, array("i", settings))
            write(admission.row, layout.BANNED_IDS, admission.banned_ids)
            write(admission.row, layout.LAST_TOKEN, admission.canvas)
            write(admission.row, layout.PAGES, admission.pages)
        for new in plan.new_pages:
            write(new.row, layout.PAGES + new.index, [new.page])
        targets, contents = upload(self.rows.device, cells, values)
        self.rows.view(-1).scatter_(0, targets.long(), contents)
