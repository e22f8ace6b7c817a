"""A matrix on the device. Layers call these methods, and never ask which format it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from model_executor.kernels.interface import Kernels
from model_executor.specs.parameters import WeightFormat
from model_executor.weights.formats.expert_bank import ExpertBank, ExpertChoice
from model_executor.weights.stored_tensors import StoredTensor

# per_head(x, out): `x` is [tokens, heads, inputs], and `out` is [tokens, heads, outputs].
PerHeadGemm = Callable[[Tensor, Tensor], None]


class Weight(ABC):
    """[..., outputs, inputs]. It is filled in place, since graphs hold its address."""

    operand: Any  # The tensors, as this format's kernels take them.
    kernels: Kernels

    @classmethod
    @abstractmethod
    def allocate(
        cls,
        weight_format: WeightFormat,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        kernels: Kernels,
    ) -> Self:
        """`dtype` is the model's."""

    @property
    def nbytes(self) -> int:
        return int(self.operand.nbytes)

    @abstractmethod
    def select(self, index: int | tuple[int | slice, ...]) -> Self:
        """A view, by the leading dimensions."""

    @abstractmethod
    def rows(self, own: slice) -> Self:
        """A view of some outputs, which start at a multiple of the format's `output_alignment`."""

    @abstractmethod
    def load(self, stored: Mapping[str, StoredTensor], name: str, spans: Sequence[range]) -> None:
        """Fill it with `spans` of the leading dimensions of the checkpoint's matrix `name`."""

    @abstractmethod
    def randomize(self, std: float, generator: torch.Generator) -> None: ...

    @abstractmethod
    def linear(self, x: Tensor, out: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        """[rows, inputs] to [rows, outputs]."""

    @abstractmethod
    def linear_partials(self, x: Tensor) -> Tensor:
        """As `linear`, or split-K partials [rows, partials, outputs] that the next norm sums."""

    def per_head(self, heads: int, rows: range, rows_are_inputs: bool) -> PerHeadGemm:
        """A GEMM with the same `rows` of each head's share of this matrix. It makes no copy.

        A format that lacks it has such a matrix `Widened`.
        """
        raise NotImplementedError

    @abstractmethod
    def experts(self, down: "Weight", choice: ExpertChoice) -> ExpertBank:
        """This is [experts, 2, width, hidden], and `down` is [experts, hidden, width]."""

    def gated(self, x: Tensor) -> Tensor:
        """The first half of the outputs, activated, times the second half."""
        return self.kernels.silu_and_mul(self.linear(x))

    def mlp(
        self, down: "Weight", x: Tensor, out: Tensor | None = None, partials: bool = False
    ) -> Tensor:
        """`gated`, and then `down`'s `linear` or `linear_partials`. A format may fuse the two."""
        activated = self.gated(x)
        return down.linear_partials(activated) if partials else down.linear(activated, out)
