"""Process groups and the collectives that run on them: NCCL on CUDA, gloo on the CPU."""

import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from distributed.topology import Topology

# torch 2.13 renamed these two and deprecated the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class RankSet:
    """Ranks that run collectives together. A set of one has no process group."""

    index: int = 0
    size: int = 1
    process_group: dist.ProcessGroup | None = None

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.process_group)
        return tensor

    def all_gather(self, part: Tensor, out: Tensor | None = None) -> Tensor:
        """Every member's rows, in rank order."""
        if self.size == 1:
            return part
        if out is None:
            out = part.new_empty(len(part) * self.size, *part.shape[1:])
        _all_gather(out, part, group=self.process_group)
        return out

    def reduce_scatter(self, whole: Tensor) -> Tensor:
        """This member's rows of the sum."""
        if self.size == 1:
            return whole
        part = whole.new_empty(len(whole) // self.size, *whole.shape[1:])
        _reduce_scatter(part, whole, group=self.process_group)
        return part


@dataclass(frozen=True)
class ProcessGroups:
    world: RankSet = RankSet()
    attention: RankSet = RankSet()
    host: RankSet = RankSet()  # Every rank, over gloo, for start-up decisions.

    def share(self, value: int) -> list[int]:
        """Every rank's `value`. No rank returns before all have called, so it is a barrier too."""
        return self.host.all_gather(torch.tensor([value])).tolist()


def join_process_groups(
    topology: Topology, rank: int, rendezvous: str, device: torch.device, shares_card: bool
) -> ProcessGroups:
    size = topology.tp_size
    if size == 1:
        return ProcessGroups()
    # All ranks are on one node, so nothing needs to listen beyond it.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if shares_card:
        # NCCL refuses two ranks on one card unless they seem to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"lockstep-rank-{rank}"
        os.environ["NCCL_IB_DISABLE"] = "1"
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=size)
    backend = "nccl" if device.type == "cuda" else "gloo"
    world = RankSet(rank, size, dist.new_group(backend=backend))
    if topology.dp_size == 1:
        attention = world
    elif topology.attn_tp_size == 1:
        attention = RankSet()
    else:
        own_group, _ = dist.new_subgroups(topology.attn_tp_size, backend=backend)
        attention = RankSet(*topology.placement(rank).attention, own_group)
    return ProcessGroups(world, attention, RankSet(rank, size, dist.group.WORLD))
