"""Full graphs for uniform batches, in which every request contributes the same rows."""

from collections.abc import Callable, Iterator
from typing import Generic

from distributed.topology import Topology
from graph_runner.breakable_runner import BreakableCudaGraphRunner
from graph_runner.breaks import CaptureBackend, Outputs
from graph_runner.plan import CapturePlan, GatherRequirements


class DecodeCudaGraphRunner(Generic[Outputs]):
    """Captures a step whole, once for each bucket of its plan. Its buckets count requests."""

    def __init__(self, plan: CapturePlan, backend: CaptureBackend) -> None:
        self._graphs = BreakableCudaGraphRunner[None, Outputs](plan, backend)
        self.plan = plan
        self.counters = self._graphs.counters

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

    @property
    def captured(self) -> tuple[int, ...]:
        return self._graphs.captured

    def capture(self, step: Callable[[int], Outputs]) -> Iterator[int]:
        """Capture `step(bucket)` for each bucket, yielding each when done."""
        return self._graphs.capture(lambda bucket, _: step(bucket), lambda _: None)

    def replay(self, bucket: int) -> Outputs:
        return self._graphs.replay(bucket, None)
