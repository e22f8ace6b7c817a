"""Full graphs for uniform batches, in which every request contributes the same rows."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Protocol

from distributed.topology import Topology
from graph_runner.plan import (
    CapturePlan,
    GatherRequirements,
    RunnerCounters,
    get_batch_sizes_to_capture,
)


class CaptureBackend(Protocol):
    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Run `step` to warm it up, and return something that repeats it."""


class DecodeCudaGraphRunner:
    """Captures a step once for each bucket of its plan, and replays it."""

    def __init__(self, plan: CapturePlan, backend: CaptureBackend) -> None:
        self.plan = plan
        self.counters = RunnerCounters()
        self._backend = backend
        self._replays: dict[int, Callable[[], None]] = {}

    @classmethod
    def decode_graph_gather_requirements(
        cls, topology: Topology, *, has_experts: bool, is_draft: bool = False
    ) -> GatherRequirements:
        """`(mlp_tp_gather, attn_tp_gather)` for a model's forward under `topology`."""
        if is_draft and not has_experts:
            return GatherRequirements(False, False)  # A dense draft never leaves its group.
        spans_groups = topology.dp_size > 1 and (has_experts or not topology.replicate_dense_mlp)
        scatters = topology.attn_tp_size > 1 and (spans_groups or topology.replicate_dense_mlp)
        return GatherRequirements(spans_groups, scatters)

    @classmethod
    def make_plan(
        cls,
        runner: str,
        buckets: Iterable[int],
        topology: Topology,
        gathers: GatherRequirements,
        *,
        rows_per_request: int,
        max_running_requests: int,
    ) -> CapturePlan:
        capture_bs = get_batch_sizes_to_capture(
            buckets,
            attn_tp_size=topology.attn_tp_size,
            gathered_buffer_required=any(gathers),
            rows_per_request=rows_per_request,
            max_running_requests=max_running_requests,
        )
        logits_rows = capture_bs[-1] * rows_per_request
        return CapturePlan(
            runner=runner,
            mlp_tp_gather=gathers.mlp_tp_gather,
            attn_tp_gather=gathers.attn_tp_gather,
            rows_per_request=rows_per_request,
            capture_bs=tuple(capture_bs),
            logits_rows=logits_rows,
            workspace_rows=logits_rows * (topology.dp_size if gathers.mlp_tp_gather else 1),
        )

    def capture(self, step: Callable[[int], None]) -> Iterator[int]:
        """Capture `step(bucket)` for each bucket, yielding each as it is done.

        The largest goes first, so that the others fit in the memory it leaves in the pool.
        """
        for bucket in reversed(self.plan.capture_bs):
            self._replays[bucket] = self._backend.capture(partial(step, bucket))
            yield bucket

    def replay(self, bucket: int) -> None:
        self._replays[bucket]()
