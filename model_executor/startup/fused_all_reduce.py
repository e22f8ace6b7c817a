"""Sets up an attention group's fused all-reduce, if it can have one, and checks it against NCCL."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from distributed.collectives import ProcessGroups, RankSet, new_subgroup
from distributed.peer_memory import allocate_peer_memory
from model_executor.kernels.interface import Kernels
from model_executor.layers.norm import RmsNorm
from model_executor.planning.config import ExecutorConfig
from model_executor.specs.model import ModelSpec

if TYPE_CHECKING:
    from model_executor.kernels.triton.peer_all_reduce import PeerAllReduce

logger = logging.getLogger(__name__)

CHECK_CALLS = 3  # Enough to use both halves of the buffer, and one of them again.
CHECK_TIMEOUT = 30.0  # The first call also waits for the peers to compile the kernel.
# A stuck rank should be named by the watchdog, so the kernel's own wait ends this much later.
WATCHDOG_LEAD = 30.0


def with_fused_all_reduce(
    config: ExecutorConfig, groups: ProcessGroups, device: torch.device, kernels: Kernels
) -> ProcessGroups:
    """Every rank must call it. If a group has all-reduces, the log says what runs them, and why."""
    # A model whose rows are scattered over the group uses a reduce-scatter instead.
    specs = [one.spec for one in config.models if not one.gathers(config.topology).attn_tp_gather]
    if device.type != "cuda" or groups.attention.size == 1 or not specs:
        return groups
    specs = [spec for spec in specs if any(one.adds_a_sum_to_the_residual for one in spec.layers)]
    if not specs:
        logger.info("All-reduces use NCCL alone: this model changes each sum before it is added")
        return groups
    from model_executor.kernels.triton import peer_all_reduce as kernel

    size, dtype = groups.attention.size, getattr(torch, config.dtype)
    process_group = new_subgroup(groups.host, size, torch.device("cpu"))
    members = RankSet(groups.attention.index, size, process_group)
    obstacle = _obstacle(config, groups.host.index, kernel.MAX_RANKS)
    if not any(members.share(obstacle is not None)):
        width = max(spec.hidden_size for spec in specs)
        try:
            nbytes = kernel.buffer_bytes(size, width, dtype)
            buffers = allocate_peer_memory(nbytes, device, process_group)
        except RuntimeError as error:
            obstacle = f"torch could not map peer memory: {' '.join(str(error).split())}"
        if not any(members.share(obstacle is not None)):
            fused = kernel.PeerAllReduce(buffers, members.index, width, CHECK_TIMEOUT)
            # Every check runs, since a rank that skipped one would leave its peers waiting.
            agreements = [_agrees(fused, spec, groups.attention, dtype, kernels) for spec in specs]
            if all(members.share(all(agreements))):
                fused.timeout = config.watchdog_timeout + WATCHDOG_LEAD
                logger.info("Small all-reduces are fused with the norm, over peer memory")
                return replace(groups, fused_all_reduce=fused)
            obstacle = "the fused kernel timed out or disagreed with NCCL in its check"
    level = logging.WARNING if config.custom_all_reduce else logging.INFO
    logger.log(level, "All-reduces use NCCL alone: %s", obstacle or "a peer cannot fuse them")
    return groups


def _obstacle(config: ExecutorConfig, rank: int, max_ranks: int) -> str | None:
    members = config.topology.members(rank // config.topology.attn_tp_size)
    if not config.custom_all_reduce:
        return "--disable-custom-all-reduce is set"
    if config.deterministic:
        return "deterministic mode must round alike at every batch size"
    if len(members) > max_ranks or len({config.node_ids[member] for member in members}) > 1:
        return f"the fused kernel needs a group of at most {max_ranks} ranks, on one node"
    own = config.gpu_ids[rank]
    for other in {config.gpu_ids[member] for member in members} - {own}:
        if not torch.cuda.can_device_access_peer(own, other):
            return f"GPU {own} has no peer access to GPU {other}"
    return None


def _agrees(
    fused: "PeerAllReduce", spec: ModelSpec, group: RankSet, dtype: torch.dtype, kernels: Kernels
) -> bool:
    """Small integers sum exactly in any order, so the two residuals must be equal."""
    from model_executor.kernels.triton.peer_all_reduce import max_rows

    shape, is_equal = (max(max_rows(spec.hidden_size, dtype), 1), spec.hidden_size), True
    generator = torch.Generator("cuda").manual_seed(group.index)
    norm = RmsNorm(torch.ones(shape[1], dtype=dtype, device="cuda"), spec, kernels)
    timed_out = torch.zeros(1, dtype=torch.int32, device="cuda")
    for _ in range(CHECK_CALLS):
        x = torch.randint(-8, 8, shape, generator=generator, dtype=dtype, device="cuda")
        residual, expected_residual = torch.zeros_like(x), torch.zeros_like(x)
        normed = fused.reduce_add_norm(x, residual, norm, timed_out)
        expected = norm.add(group.all_reduce(x), expected_residual)
        is_equal &= torch.equal(residual, expected_residual)
        is_equal &= torch.allclose(normed, expected, rtol=0.01)
    return is_equal and not timed_out.item()
