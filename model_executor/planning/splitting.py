"""Whether models can be split over a topology, checked before any weight loads."""

from collections.abc import Sequence
from itertools import islice
from math import log

from msgspec.structs import replace

from distributed.errors import StartupError
from distributed.topology import Topology
from model_executor.planning.runners import ModelConfig
from model_executor.specs.block import BlockSpec


def check_split(models: Sequence[ModelConfig], topology: Topology) -> None:
    if obstacle := _obstacle(models, topology):
        raise StartupError(
            f"{obstacle}; {nearest_workable(models, topology, 2 * topology.tp_size)}"
        )


def nearest_workable(models: Sequence[ModelConfig], wanted: Topology, most_ranks: int) -> str:
    """Advice that names the two working topologies nearest to `wanted`."""

    def distance(other: Topology) -> float:
        ranks, groups, experts = (
            abs(log(getattr(other, name) / getattr(wanted, name)))
            for name in ("tp_size", "dp_size", "ep_size")
        )
        return 4 * ranks + groups + experts  # The rank count weighs most, as the hardware fixes it.

    candidates = [
        Topology(ranks, groups, experts, wanted.replicate_dense_mlp)
        for ranks in range(1, most_ranks + 1)
        for divisors in [[size for size in range(1, ranks + 1) if ranks % size == 0]]
        for groups in divisors
        for experts in divisors
    ]
    if wanted.tp_size <= most_ranks and not wanted.replicate_dense_mlp:
        candidates.append(replace(wanted, replicate_dense_mlp=True))
    workable = (other for other in sorted(candidates, key=distance) if not _obstacle(models, other))
    flags = [
        f"'--tp-size {other.tp_size} --attn-dp-size {other.dp_size} --ep-size {other.ep_size}"
        + " --moe-dense-tp-size 1" * (other.replicate_dense_mlp > wanted.replicate_dense_mlp)
        + "'"
        for other in islice(workable, 2)
    ]
    if not flags:
        return f"no other sizes of up to {most_ranks} ranks work either"
    return f"in place of these sizes, use {' or '.join(flags)}"


def _obstacle(models: Sequence[ModelConfig], topology: Topology) -> str | None:
    if topology.tp_size % topology.dp_size:
        return f"{topology.tp_size} ranks cannot form {topology.dp_size} equal attention groups"
    if topology.tp_size % topology.ep_size:
        return f"--ep-size {topology.ep_size} does not divide --tp-size {topology.tp_size}"
    if topology.ep_size > 1 and not any(model.spec.has_experts for model in models):
        return f"--ep-size {topology.ep_size} needs a model with experts"
    for model in models:
        if obstacle := _layer_obstacle(model, topology):
            return f"the draft's {obstacle}" if model.is_draft else obstacle
    return None


def _layer_obstacle(model: ModelConfig, topology: Topology) -> str | None:
    placement = model.placement(topology, 0)
    for layer in dict.fromkeys(model.spec.layers):
        for block in layer.blocks:
            if problem := block.split_problem(placement):
                return problem
        for block in layer.blocks:
            if block.formats and (problem := _alignment_obstacle(block, model, topology)):
                return problem
    return None


def _alignment_obstacle(block: BlockSpec, model: ModelConfig, topology: Topology) -> str | None:
    """A block may be cut, say between heads, where its weights' format cannot be."""
    for rank in range(topology.tp_size):
        for parameter in block.parameters(model.spec.hidden_size, model.placement(topology, rank)):
            rows, columns = parameter.format.output_alignment, parameter.format.split_alignment
            if any(span.start % rows or len(span) % rows for span in parameter.row_spans):
                return f"the heads of {parameter.module} would cut {parameter.format.split_unit}"
            cuts = zip(parameter.own, (rows, columns), strict=False)
            if any(span and span.start % alignment for span, alignment in cuts):
                return (
                    f"splitting {parameter.module} over an attention group of "
                    f"{topology.attn_tp_size} ranks would cut {parameter.format.split_unit}"
                )
    return None
