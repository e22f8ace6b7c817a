"""`python -m runtime.tune`: measure the experts' tile sizes on this GPU, for a server's flags."""

import sys

import msgspec
import torch

from distributed.errors import StartupError
from model_executor.kernels.gpu import current_gpu
from model_executor.kernels.triton.expert_tilings import ExpertShape, own_file, read_measured
from model_executor.planning.config import ExecutorConfig
from model_executor.specs.experts import ExpertsSpec
from model_executor.startup.devices import check_gpu
from model_executor.weights.formats.four_bit_spec import FourBit
from model_executor.weights.formats.fp8_spec import Fp8
from runtime.flags.config import read_config
from runtime.flags.parser import build_parser, parse_flags
from runtime.logs import configure_logging


def expert_shapes(config: ExecutorConfig) -> set[ExpertShape]:
    """Every distinct shape of experts that one of this server's ranks would run."""
    return {
        ExpertShape(
            experts=mlp.scored,
            own_experts=len(placement.experts.span(mlp.count)),
            top_k=mlp.routing.top_k,
            hidden=model.spec.hidden_size,
            width=len(mlp.own_width(mlp.names, mlp.width, placement.expert_width)),
            fp8=isinstance(mlp.format_of(mlp.names.gate), Fp8),
        )
        for placement in map(config.topology.placement, range(config.topology.tp_size))
        for model in config.models
        for layer in set(model.spec.layers)
        if isinstance(mlp := layer.mlp, ExpertsSpec)
        and not isinstance(mlp.format_of(mlp.names.gate), FourBit)
    }


def _run() -> None:
    parser = build_parser("runtime.tune", "Measure the experts' tile sizes on one GPU.")
    flags = parse_flags(sys.argv[1:], parser)
    configure_logging(flags.log_level, "tune")
    config, path = read_config(flags), own_file()
    measured = read_measured(path)
    if not (shapes := expert_shapes(config)):
        raise StartupError(
            "this model has no experts, or only 4-bit ones, so there is nothing to tune"
        )
    if not torch.cuda.is_available():
        raise StartupError("tuning needs a GPU, and torch sees none")
    check_gpu(config, torch.cuda.current_device())
    from model_executor.kernels.triton.expert_tuning import tune

    by_shape = measured.cards.setdefault(current_gpu().name, {})
    path.parent.mkdir(parents=True, exist_ok=True)
    for shape in sorted(shapes):
        by_shape[shape.key] = tune(shape)
        path.with_suffix(".new").write_bytes(msgspec.json.encode(measured))
        path.with_suffix(".new").replace(path)
        print(f"Wrote {shape.key} to {path}")


def main() -> None:
    try:
        _run()
    except (OSError, StartupError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
