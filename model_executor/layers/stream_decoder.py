"""A decoder whose layers pass on several residual streams, which a gate mixes around each block."""

import torch
from torch import Tensor

from distributed.row_exchange import ReduceOver
from model_executor.batch import ForwardBatch
from model_executor.kernels.compressed import StreamGate
from model_executor.kernels.interface import Kernels
from model_executor.layers.decoder import Decoder
from model_executor.layers.norm import RmsNorm
from model_executor.specs.model import ModelSpec
from model_executor.specs.streams import GATES
from model_executor.state.aux_states import AuxStates
from model_executor.weights.loader import ParameterSet


class _GatedNorm(RmsNorm):
    def __init__(
        self, parameters: ParameterSet, module: str, model: ModelSpec, kernels: Kernels
    ) -> None:
        super().__init__(parameters.tensor(f"{module}.weight"), model, kernels)
        streams = model.streams
        assert streams is not None
        matrix, bias, scales = (
            parameters.tensor(f"{GATES[module]}_{part}") for part in ("fn", "base", "scale")
        )
        self.gate = StreamGate(
            matrix, bias, scales, streams.eps, streams.iterations, self.weight, self.eps
        )


class StreamDecoder(Decoder):
    def forward(self, batch: ForwardBatch, aux: AuxStates | None = None) -> Tensor:
        assert aux is None and self.spec.streams is not None
        count, exchange = self.spec.streams.count, batch.exchange
        streams = self.embed(batch)[:, None].repeat(1, count, 1)
        mixing = streams.new_empty(len(streams), 1 + count, count, dtype=torch.float32)

        def mix(output: Tensor | None, norm: RmsNorm) -> Tensor:
            assert isinstance(norm, _GatedNorm)
            return self.kernels.mix_streams(output, streams, mixing, norm.gate)

        x = mix(None, self._first_norm)
        for branch, next_norm in self._running:
            output = branch(x, batch)
            is_whole = output.reduce_over is ReduceOver.NONE  # The kernel sums any partials.
            x = mix(output.tensor if is_whole else exchange.reduce(output), next_norm)
        return exchange.gather_group(x)

    def _norm(self, parameters: ParameterSet, module: str) -> RmsNorm:
        return _GatedNorm(parameters, module, self.spec, self.kernels)


def decoder_class(spec: ModelSpec) -> type[Decoder]:
    return StreamDecoder if spec.streams else Decoder
