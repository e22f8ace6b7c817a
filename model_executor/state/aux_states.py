"""The target's hidden states that a draft reads, kept at one address for the draft's graphs."""

from typing import NamedTuple

import torch
from torch import Tensor

from model_executor.kernels.interface import Tokens


class AuxStates(NamedTuple):
    """A row for each token of the target's latest forward. Any rows after those are stale."""

    layers: tuple[int, ...]
    hidden: Tensor  # [rows, layers * hidden size]: those layers' outputs, side by side.
    tokens: Tokens
    request_indices: Tensor  # Kept only with layer tables, whose KV slots follow from them.

    @classmethod
    def allocate(
        cls,
        layers: tuple[int, ...],
        rows: int,
        hidden_size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> "AuxStates":
        hidden = torch.zeros(rows, len(layers) * hidden_size, dtype=dtype, device=device)
        indices = torch.zeros(rows, dtype=torch.int32, device=device)
        return cls(layers, hidden, Tokens(*(indices.clone() for _ in Tokens._fields)), indices)

    def first(self, rows: int) -> "AuxStates":
        tokens, request_indices = self.tokens.first(rows), self.request_indices[:rows]
        return AuxStates(self.layers, self.hidden[:rows], tokens, request_indices)

    def keep_tokens(self, tokens: Tokens) -> None:
        for kept, column in zip(self.tokens, tokens, strict=True):
            kept[: len(column)].copy_(column)

    def keep_output(self, layer: int, output: Tensor) -> None:
        parts = self.hidden[: len(output)].chunk(len(self.layers), dim=1)
        for wanted, part in zip(self.layers, parts, strict=True):
            if wanted == layer:
                part.copy_(output)
