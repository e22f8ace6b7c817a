"""Splits the parsed flags into the small structs that each package reads."""

from argparse import Namespace

from distributed.errors import StartupError
from distributed.topology import Topology
from graph_runner.plan import GraphConfig, default_buckets
from model_executor.config import ExecutorConfig
from model_executor.models.spec import ModelSpec
from model_executor.models.splitting import check_split
from scheduler.config import SchedulerConfig

RUNNING_REQUESTS_PER_GROUP = 256
LARGEST_DEFAULT_BUCKET = 512


def topology_of(flags: Namespace) -> Topology:
    groups = flags.attn_dp_size or 1
    if flags.dp_size > 1:
        if not flags.enable_dp_attention:
            raise StartupError(
                "--dp-size without --enable-dp-attention asks for independent replicas, "
                "which are not supported"
            )
        if flags.attn_dp_size not in (None, flags.dp_size):
            raise StartupError(f"--dp-size {flags.dp_size} contradicts --attn-dp-size {groups}")
        groups = flags.dp_size
    if flags.moe_dense_tp_size not in (None, 1, flags.tp_size):
        raise StartupError(f"--moe-dense-tp-size must be 1 or --tp-size, {flags.tp_size}")
    if flags.gpu_ids and len(flags.gpu_ids) != flags.tp_size:
        raise StartupError(
            f"--gpu-ids needs an id for each of {flags.tp_size} ranks, not {len(flags.gpu_ids)}"
        )
    return Topology(flags.tp_size, groups, flags.ep_size, flags.moe_dense_tp_size == 1)


def executor_config(flags: Namespace, model: ModelSpec) -> ExecutorConfig:
    """Everything but the checkpoint, so that it can be checked before a download."""
    topology = topology_of(flags)
    check_split(model, topology)
    limits = _limits(flags, model, topology)
    return ExecutorConfig(
        model=model,
        topology=topology,
        limits=limits,
        graphs=_graphs(flags, limits),
        checkpoint=None,
        device=flags.device,
        dtype=flags.dtype,
        attention_backend=flags.attention_backend,
        gpu_ids=tuple(flags.gpu_ids or range(topology.tp_size)),
        mem_fraction_static=flags.mem_fraction_static,
        max_total_tokens=flags.max_total_tokens,
    )


def _limits(flags: Namespace, model: ModelSpec, topology: Topology) -> SchedulerConfig:
    context = flags.context_length or model.max_context
    if context > model.max_context:
        raise StartupError(f"--context-length {context} exceeds the model's {model.max_context}")
    if flags.max_total_tokens is not None and flags.max_total_tokens < flags.page_size:
        raise StartupError(f"--max-total-tokens is less than one page of {flags.page_size} tokens")
    running = flags.max_running_requests or RUNNING_REQUESTS_PER_GROUP * topology.dp_size
    return SchedulerConfig(
        max_running_requests=-(-running // topology.dp_size),
        chunk_size=context if flags.chunked_prefill_size == -1 else flags.chunked_prefill_size,
        page_size=flags.page_size,
        context_length=context,
        radix_cache=not flags.disable_radix_cache,
    )


def _graphs(flags: Namespace, limits: SchedulerConfig) -> GraphConfig:
    if flags.cuda_graph_bs:
        buckets = tuple(min(size, flags.cuda_graph_max_bs or size) for size in flags.cuda_graph_bs)
    else:
        largest = flags.cuda_graph_max_bs or LARGEST_DEFAULT_BUCKET
        buckets = default_buckets(min(largest, limits.max_running_requests))
    return GraphConfig("off" if flags.disable_cuda_graph else flags.graph_backend, buckets)
