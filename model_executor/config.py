"""What an executor is built from, and the capture plan that follows from it. No torch."""

from typing import Literal

import msgspec

from distributed.topology import Topology
from graph_runner import DecodeCudaGraphRunner
from graph_runner.plan import CapturePlan, GatherRequirements, GraphConfig
from model_executor.models.spec import ModelSpec
from scheduler.config import SchedulerConfig


class ExecutorConfig(msgspec.Struct, frozen=True):
    model: ModelSpec
    topology: Topology
    limits: SchedulerConfig
    graphs: GraphConfig
    checkpoint: str | None  # A folder of safetensors files, or None for random weights.
    device: Literal["auto", "cuda", "cpu"]
    dtype: Literal["auto", "bfloat16", "float16", "float32"]
    attention_backend: Literal["auto", "flashinfer", "triton"]
    gpu_ids: tuple[int, ...]  # One for each rank.
    mem_fraction_static: float | None
    max_total_tokens: int | None

    @property
    def gathers(self) -> GatherRequirements:
        return DecodeCudaGraphRunner.decode_graph_gather_requirements(
            self.topology, has_experts=self.model.has_experts
        )

    def decode_plan(self) -> CapturePlan:
        return DecodeCudaGraphRunner.make_plan(
            "decode",
            self.graphs.buckets,
            self.topology,
            self.gathers,
            rows_per_request=1,
            max_running_requests=self.limits.max_running_requests,
        )
