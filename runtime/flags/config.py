"""Splits the parsed flags into the small structs that each package reads."""

from argparse import Namespace
from math import ceil
from typing import Any

from msgspec.structs import replace

from distributed.errors import StartupError
from distributed.topology import Topology, ceil_div, round_up
from graph_runner.plan import DEFAULT_PREFILL_BUCKETS, GraphConfig, default_decode_buckets
from launch.launcher import RankLocation
from model_executor.models.registry import read_model_spec
from model_executor.planning.config import ExecutorConfig, HostTierConfig
from model_executor.planning.layer_tables import with_layer_tables
from model_executor.planning.runners import ModelConfig
from model_executor.planning.splitting import check_split
from model_executor.specs.model import Canvas, ModelSpec
from model_executor.weights.checkpoint import CONFIG_FILES, fetch
from model_executor.weights.formats.assignment import converted
from runtime.flags.disaggregation import check_disaggregation
from runtime.flags.revisions import pin_revisions
from runtime.flags.speculation import check_draft_flags, read_draft
from scheduler.config import SchedulerConfig

MOST_RANKS = 4096
RUNNING_REQUESTS_PER_GROUP = 256
LARGEST_DEFAULT_BUCKET = 512
FEWEST_SNAPSHOTS = 64
CANVAS_ROWS = 1024  # Canvas tokens in a step, unless --cuda-graph-bs gives a canvas count.


def topology_of(flags: Namespace) -> Topology:
    groups, replicas = flags.attn_dp_size or 1, flags.dp_size
    if flags.enable_dp_attention and flags.dp_size > 1:
        if flags.attn_dp_size not in (None, flags.dp_size):
            raise StartupError(f"--dp-size {flags.dp_size} contradicts --attn-dp-size {groups}")
        groups, replicas = flags.dp_size, 1
    if flags.moe_dense_tp_size not in (None, 1, flags.tp_size):
        raise StartupError(f"--moe-dense-tp-size must be 1 or --tp-size, {flags.tp_size}")
    if flags.tp_size * replicas > MOST_RANKS:
        raise StartupError(f"--tp-size and --dp-size ask for more than {MOST_RANKS} ranks")
    return Topology(flags.tp_size, groups, flags.ep_size, flags.moe_dense_tp_size == 1, replicas)


def locations_of(flags: Namespace, topology: Topology) -> list[RankLocation]:
    """Ranks fill the nodes in order. Under Ray these only stand in, until it has placed them."""
    ranks, nodes = topology.rank_count, flags.nnodes
    if flags.use_ray and (nodes > 1 or flags.gpu_ids or flags.base_gpu_id):
        raise StartupError(
            "--use-ray chooses nodes and GPUs itself, so drop --nnodes, --gpu-ids and --base-gpu-id"
        )
    if ranks % nodes:
        raise StartupError(f"{ranks} ranks cannot be spread evenly over --nnodes {nodes}")
    if flags.node_rank >= nodes:
        raise StartupError(f"--node-rank {flags.node_rank} must be below --nnodes {nodes}")
    if flags.gpu_ids and len(flags.gpu_ids) != ranks:
        raise StartupError(
            f"--gpu-ids needs an id for each of {ranks} ranks, not {len(flags.gpu_ids)}"
        )
    each = ranks // nodes
    gpu_ids = flags.gpu_ids or [flags.base_gpu_id + rank % each for rank in range(ranks)]
    return [RankLocation(rank // each, gpu_id) for rank, gpu_id in enumerate(gpu_ids)]


def read_config(flags: Namespace) -> ExecutorConfig:
    """It reads only config files, so that bad flags are refused before any weights download."""
    if flags.model_path is None:
        raise StartupError("--model-path is required")
    topology = topology_of(flags)
    check_draft_flags(flags)
    pin_revisions(flags)
    folder = fetch(flags.model_path, CONFIG_FILES, flags.revision)
    spec = read_model_spec(folder, flags.json_model_override_args)
    if flags.sampling_defaults == "openai":
        spec = replace(spec, sampling_defaults={})
    target = ModelConfig(converted(spec, flags.quantization) if flags.quantization else spec)
    if flags.enable_return_routed_experts and not spec.has_experts:
        raise StartupError("--enable-return-routed-experts needs a model with experts")
    limits = _limits(flags, target.spec, topology)
    if draft := read_draft(flags, target.spec, limits.context_length):
        limits = replace(
            limits,
            draft_steps=draft.steps,
            unread_tail=draft.unread_tail,
            lookahead=draft.lookahead,
            adaptive=flags.speculative_adaptive,
        )
    if flags.disaggregation_mode != "null":
        check_disaggregation(flags, target.spec)
        limits = replace(limits, disaggregation=flags.disaggregation_mode)
    check_split([target, draft.model] if draft else [target], topology)
    locations = locations_of(flags, topology)
    config = ExecutorConfig(
        target=target,
        draft=draft,
        topology=topology,
        limits=limits,
        graphs=_graphs(flags, limits),
        device=flags.device,
        dtype=_dtype(flags),
        attention_backend=flags.attention_backend,
        gpu_ids=tuple(location.gpu_id for location in locations),
        node_ids=tuple(location.node for location in locations),
        mem_fraction_static=flags.mem_fraction_static,
        max_total_tokens=flags.max_total_tokens,
        deterministic=flags.enable_deterministic_inference,
        fp8_cache=flags.kv_cache_dtype == "fp8_e4m3",
        custom_all_reduce=not flags.disable_custom_all_reduce,
        watchdog_timeout=flags.watchdog_timeout,
        returns_routed_experts=flags.enable_return_routed_experts,
        releases_memory=flags.enable_memory_saver,
        keeps_released_weights=flags.enable_weights_cpu_backup,
        fixes_running_requests=flags.max_running_requests is not None,
        host_tier=_host_tier(flags),
    )
    # Only table 0's pages move between servers.
    return config if limits.disaggregation else with_layer_tables(config)


def _host_tier(flags: Namespace) -> HostTierConfig | None:
    if not flags.enable_hierarchical_cache:
        return None
    if flags.disable_radix_cache:
        raise StartupError("--enable-hierarchical-cache contradicts --disable-radix-cache")
    size_bytes = ceil(flags.hicache_size * 1e9) or None
    return HostTierConfig(flags.hicache_ratio, size_bytes, flags.hicache_write_policy)


def _dtype(flags: Namespace) -> Any:
    """An unquantised cache has the model's dtype, so asking for a bfloat16 cache decides both."""
    if flags.kv_cache_dtype != "bfloat16":
        return flags.dtype
    if flags.dtype not in ("auto", "bfloat16"):
        raise StartupError(f"--kv-cache-dtype bfloat16 contradicts --dtype {flags.dtype}")
    return "bfloat16"


def _limits(flags: Namespace, model: ModelSpec, topology: Topology) -> SchedulerConfig:
    context = flags.context_length or model.max_context
    if context > model.max_context:
        raise StartupError(f"--context-length {context} exceeds the model's {model.max_context}")
    page_size = round_up(flags.page_size, model.page_multiple)
    if flags.max_total_tokens is not None and flags.max_total_tokens < page_size:
        raise StartupError(f"--max-total-tokens is less than one page of {page_size} tokens")
    running = flags.max_running_requests or RUNNING_REQUESTS_PER_GROUP * topology.dp_size
    requests, canvas = ceil_div(running, topology.dp_size), model.canvas or Canvas(0, 0)
    canvases = 0
    if model.canvas:
        canvases = max(flags.cuda_graph_bs or [CANVAS_ROWS // canvas.length])
    return SchedulerConfig(
        max_running_requests=requests,
        canvas_length=canvas.length,
        mask_id=canvas.mask_id,
        max_canvases=min(canvases, requests),
        chunk_size=context if flags.chunked_prefill_size == -1 else flags.chunked_prefill_size,
        page_size=page_size,
        context_length=context,
        radix_cache=not flags.disable_radix_cache,
        max_prefill_delay=flags.prefill_delayer_max_delay_passes,
        template_tail=model.template_tail,
        snapshots=max(requests, FEWEST_SNAPSHOTS)
        if model.has_slot_state and not flags.disable_radix_cache
        else 0,
    )


def _graphs(flags: Namespace, limits: SchedulerConfig) -> GraphConfig:
    if flags.cuda_graph_bs:
        buckets = tuple(min(size, flags.cuda_graph_max_bs or size) for size in flags.cuda_graph_bs)
    else:
        largest = flags.cuda_graph_max_bs or LARGEST_DEFAULT_BUCKET
        buckets = default_decode_buckets(min(largest, limits.max_running_requests))
    prefill = tuple(flags.cuda_graph_bs_prefill or DEFAULT_PREFILL_BUCKETS)
    if most := flags.cuda_graph_max_bs_prefill:
        prefill = tuple(min(size, most) for size in prefill)
    no_decode = flags.disable_decode_cuda_graph or flags.cuda_graph_backend_decode == "disabled"
    no_prefill = flags.disable_prefill_cuda_graph or flags.cuda_graph_backend_prefill == "disabled"
    return GraphConfig(
        backend="off" if flags.disable_cuda_graph else flags.graph_backend,
        decode_buckets=() if no_decode else buckets,
        prefill_buckets=() if no_prefill else prefill,
    )
