"""What an executor is built from, and the capture plans that follow from it. No torch."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from distributed.errors import StartupError
from distributed.topology import Topology, round_up
from graph_runner.plan import CapturePlan, GraphConfig, row_alignment
from model_executor.planning.runners import ModelConfig, RunnerSpec, TargetRunners
from model_executor.specs.experts import ExpertsSpec
from model_executor.speculative.kinds import Draft
from scheduler.config import SchedulerConfig, WritePolicy


class HostTierConfig(msgspec.Struct, frozen=True):
    ratio: float  # Its size over that of the KV pool and the snapshots.
    size_bytes: int | None  # For each rank. It overrides `ratio`.
    write_policy: WritePolicy


class ExecutorConfig(msgspec.Struct, frozen=True):
    target: ModelConfig
    draft: Draft | None
    topology: Topology
    limits: SchedulerConfig
    graphs: GraphConfig
    device: Literal["auto", "cuda", "cpu"]
    dtype: Literal["auto", "bfloat16", "float16", "float32"]
    attention_backend: Literal["auto", "flashinfer", "triton"]
    gpu_ids: tuple[int, ...]  # One for each rank of every replica.
    node_ids: tuple[int, ...]  # Each rank's node.
    mem_fraction_static: float | None
    max_total_tokens: int | None
    deterministic: bool
    fp8_cache: bool
    custom_all_reduce: bool
    watchdog_timeout: float
    returns_routed_experts: bool = False
    releases_memory: bool = False
    keeps_released_weights: bool = False  # They wait in host memory.
    fixes_running_requests: bool = (
        False  # If not, slot state that does not fit may lower the limit.
    )
    # The table of each paged state of each model in turn, if `limits` has layer tables.
    layer_tables: tuple[int, ...] = ()
    host_tier: HostTierConfig | None = None

    @property
    def models(self) -> list[ModelConfig]:
        return [self.target] if self.draft is None else [self.target, self.draft.model]

    @property
    def routed_experts_shape(self) -> tuple[int, int]:
        """The layers and the choices that are kept of each token's routing."""
        layers = self.target.spec.layers if self.returns_routed_experts else ()
        mixtures = (layer.mlp for layer in layers if isinstance(layer.mlp, ExpertsSpec))
        top_k = max((one.routing.top_k - one.weighted_shared for one in mixtures), default=0)
        return len(layers), top_k

    @property
    def aux_layers(self) -> tuple[int, ...]:
        """The target's layers whose outputs are kept for the draft."""
        return self.draft.aux_layers if self.draft else ()

    @property
    def groups_agree(self) -> bool:
        """Whether some forward needs other groups' rows. If none does, groups run freely."""
        return any(model.gathers(self.topology).mlp_tp_gather for model in self.models)

    def resolve_auto(self, has_gpu: bool) -> "ExecutorConfig":
        """A copy with the device, the dtype and the graph backend decided."""
        device, dtype, backend = self.device, self.dtype, self.graphs.backend
        if device == "auto":
            device = "cuda" if has_gpu else "cpu"
        if dtype == "auto" and device == "cpu":
            dtype = "float32"
        elif dtype == "auto":
            dtype = "float16" if self.target.spec.dtype == "float16" else "bfloat16"
        if backend == "auto":
            backend = "cuda" if device == "cuda" else "off"
        if device == "cpu" and backend == "cuda":
            raise StartupError("--graph-backend cuda needs a CUDA device, and this is a CPU run")
        return replace(
            self, device=device, dtype=dtype, graphs=replace(self.graphs, backend=backend)
        )

    @property
    def item_size(self) -> int:
        """The bytes of one value in the model's dtype."""
        return 4 if self.dtype == "float32" else 2

    @property
    def cache_item_size(self) -> int:
        return 1 if self.fp8_cache else self.item_size

    def target_runners(self) -> TargetRunners:
        return TargetRunners.of(self.target, self.limits)

    def runners(self) -> dict[str, RunnerSpec]:
        """Every runner by name, whether or not it has graphs. Those with full graphs come first."""
        decode, prefill, canvas, plain = self.target_runners()
        drafts = self.draft.runners(self.limits) if self.draft else []
        runners = [
            decode,
            *([plain] if plain else []),
            *(runner for runner in drafts if not runner.breakable),
            *([canvas] if canvas else []),
            prefill,
            *(runner for runner in drafts if runner.breakable),
        ]
        return {runner.name: runner for runner in runners}

    def capture_plans(self) -> dict[str, CapturePlan]:
        """By runner. Allocation, capture, logs, `/server_info` and the planner all read these."""
        if self.graphs.backend == "off":
            return {}
        plans = {}
        for name, runner in self.runners().items():
            graphs = self.graphs
            if buckets := graphs.prefill_buckets if runner.breakable else graphs.decode_buckets:
                plans[name] = runner.capture_plan(buckets, self.topology)
        return plans

    def logits_rows(self) -> int:
        """The rows of the logits buffer that all runners share."""
        return max((plan.logits_rows for plan in self.capture_plans().values()), default=0)

    def aux_rows(self) -> int:
        """The rows of the buffer for `aux_layers`: one group's most in any step, with padding."""
        graphed = (
            one.capture_bs[-1] * one.rows_per_request for one in self.capture_plans().values()
        )
        return max([self._eager_rows(self.target), *graphed])

    def eager_workspace_rows(self, model: ModelConfig) -> int:
        """The rows of the workspace for a step that no graph holds."""
        groups = self.topology.dp_size if model.gathers(self.topology).mlp_tp_gather else 1
        return self._eager_rows(model) * groups

    def _eager_rows(self, model: ModelConfig) -> int:
        align = row_alignment(self.topology.attn_tp_size, any(model.gathers(self.topology)))
        return round_up(self.limits.max_step_tokens, align)
