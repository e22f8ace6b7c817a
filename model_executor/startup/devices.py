"""Selects this rank's device, checks that it can serve, and joins the other ranks."""

import logging
import os
import uuid
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from distributed.collectives import ProcessGroups, form_groups, join_ranks
from distributed.errors import StartupError
from distributed.network import Rendezvous
from model_executor.kernels import gpu
from model_executor.kernels.interface import Kernels
from model_executor.kernels.reference.invariant import INVARIANT_KERNELS
from model_executor.kernels.reference.suite import REFERENCE_KERNELS
from model_executor.planning.config import ExecutorConfig
from model_executor.planning.slot_counts import fit_slot_state, snapshot_warning
from model_executor.planning.splitting import nearest_workable
from model_executor.specs.attention import LatentAttentionSpec
from model_executor.startup.fused_all_reduce import with_fused_all_reduce
from model_executor.startup.gpu_memory import gpu_bytes, release_stack_reserve
from model_executor.startup.host_memory import host_memory_bytes
from model_executor.startup.phases import phase
from model_executor.updates.regions import Regions

logger = logging.getLogger(__name__)

# What the kernels' smallest tiles need.
LEAST_CAPABILITY = (8, 0)
LEAST_SHARED_KIB = 99
FLOAT32_MLA_SHARED_KIB = 113


class RankContext(NamedTuple):
    """A rank's device, kernels and process groups, before any model is loaded."""

    config: ExecutorConfig  # With every `auto` decided.
    rank: int
    device: torch.device
    sharers: int  # The ranks that use this GPU or, on the CPU, this machine.
    kernels: Kernels
    groups: ProcessGroups
    regions: Regions = Regions()


def open_rank(config: ExecutorConfig, rank: int, rendezvous: Rendezvous) -> RankContext:
    config = config.resolve_auto(has_gpu=torch.cuda.device_count() > 0)
    with phase("Opening the device") as current:
        device = select_device(config, rank)
        host = join_ranks(rank, config.topology.rank_count, rendezvous)
        if len(set(host.share(device.type == "cuda"))) > 1:
            raise StartupError("torch sees a GPU on only some of the nodes; set --device")
        # Ranks compare UUIDs, since two nodes or replicas may number the same GPU differently.
        identities = host.share(_identity(device))
        sharers = identities.count(identities[rank])
        kernels = _activate(config, device, sharers)
        shares_gpus = device.type == "cuda" and len(set(identities)) < len(identities)
        groups = form_groups(host, config.topology, device, shares_gpus, config.deterministic)
        current.status = f"{device}, {config.dtype}"
        if config.target.spec.has_slot_state:
            memory = gpu_bytes() if device.type == "cuda" else host_memory_bytes()
            config = fit_slot_state(config, min(host.share(memory // sharers)))
            counts = config.limits.max_running_requests, config.limits.snapshots
            current.status += ", state for {} requests and {} snapshots".format(*counts)
            if rank == 0 and (warning := snapshot_warning(config)):
                logger.warning(warning)
        groups = with_fused_all_reduce(config, groups, device, kernels)
        regions = Regions()
        if config.releases_memory:
            regions = Regions.releasable(device, config.keeps_released_weights)
    return RankContext(config, rank, device, sharers, kernels, groups, regions)


def select_device(config: ExecutorConfig, rank: int) -> torch.device:
    if config.device == "cpu":
        return torch.device("cpu")
    visible, wanted = torch.cuda.device_count(), config.gpu_ids
    if not visible:
        raise StartupError("--device cuda was asked for, but torch sees no GPU; use --device cpu")
    if wanted[rank] >= visible:
        shared = ",".join(str(gpu_id * visible // (max(wanted) + 1)) for gpu_id in wanted)
        raise StartupError(
            f"the ranks need GPUs {sorted(set(wanted))}, but only {visible} can be seen; "
            f"{nearest_workable(config.models, config.topology, visible)}; "
            f"or keep them, with --gpu-ids {shared}"
        )
    check_gpu(config, wanted[rank])
    return torch.device("cuda", wanted[rank])


def check_gpu(config: ExecutorConfig, gpu_id: int) -> None:
    """Refuse a GPU that the kernels cannot run on, before any weights are loaded."""
    found = gpu.describe_gpu(gpu_id)
    named = f"GPU {gpu_id}, {found.name},"
    capability = "{}.{}".format(*found.capability)
    shared_kib = found.shared_memory // 1024
    if found.capability < LEAST_CAPABILITY or shared_kib < LEAST_SHARED_KIB:
        raise StartupError(
            f"{named} is not supported: it has compute capability {capability} and {shared_kib} "
            f"KiB of shared memory a block, and the kernels need 8.0 and {LEAST_SHARED_KIB} KiB"
        )
    specs = [model.spec for model in config.models]
    has_fp8_weights = any(one.needs_fp8_units for spec in specs for one in spec.quantized_formats)
    if (has_fp8_weights or config.fp8_cache) and not found.has_fp8_units:
        raise StartupError(
            f"{'FP8 weights need' if has_fp8_weights else '--kv-cache-dtype fp8_e4m3 needs'} FP8 "
            f"units, which {named} lacks: its compute capability is {capability}, "
            "and they begin at 8.9"
        )
    mixers = (layer.mixer for spec in specs for layer in spec.layers)
    has_mla = any(isinstance(mixer, LatentAttentionSpec) for mixer in mixers)
    if has_mla and config.dtype == "float32" and shared_kib < FLOAT32_MLA_SHARED_KIB:
        raise StartupError(
            f"MLA in float32 needs {FLOAT32_MLA_SHARED_KIB} KiB of shared memory a block, and "
            f"{named} has {shared_kib}; use --dtype bfloat16"
        )


def _identity(device: torch.device) -> int:
    if device.type == "cuda":
        name = str(torch.cuda.get_device_properties(device).uuid)
    else:
        name = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return uuid.UUID(name).int % 2**63


def _activate(config: ExecutorConfig, device: torch.device, sharers: int) -> Kernels:
    """Make `device` this process's own, and return the kernels that run on it."""
    if device.type == "cpu":
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(torch.get_num_threads() // sharers, 1))
        return INVARIANT_KERNELS if config.deterministic else REFERENCE_KERNELS
    for package in ("triton", "flashinfer"):
        if find_spec(package) is None:
            raise StartupError(
                f"CUDA needs {package}: install the `cuda` extra, or use --device cpu"
            )
    torch.set_num_threads(1)
    torch.cuda.set_device(device)
    # CUDA reserves memory for thread stacks. It is released only without tensor parallelism,
    # since regrowing it stalls the GPU, which NCCL may not survive.
    if config.topology.tp_size == 1:
        release_stack_reserve()
    # The default stream cannot be captured, and a second stream would cost cuBLAS a workspace.
    torch.cuda.set_stream(torch.cuda.Stream(device))
    from model_executor.kernels.triton.invariant import INVARIANT_TRITON_KERNELS
    from model_executor.kernels.triton.suite import TRITON_KERNELS

    return INVARIANT_TRITON_KERNELS if config.deterministic else TRITON_KERNELS
