"""A block draft's model: a decoder whose cached keys come from the target's hidden states."""

from collections.abc import Sequence

from torch import Tensor

from distributed.topology import Placement
from model_executor.batch import ForwardBatch
from model_executor.kernels.interface import LayerCache, Tokens
from model_executor.layers.block_draft import DraftAttention
from model_executor.layers.decoder import Decoder
from model_executor.layers.norm import RmsNorm
from model_executor.models.block_draft import FC, HIDDEN_NORM, MARKOV_IN, MARKOV_OUT
from model_executor.speculative.block_spec import BlockDraft
from model_executor.weights.loader import ParameterSet, Weights
from scheduler.config import SchedulerConfig


class MarkovHead:
    """DSpark's low-rank bias on a proposal's logits, which depends on the token before it."""

    def __init__(self, parameters: ParameterSet, vocab_size: int) -> None:
        self._embedding = parameters.tensor(MARKOV_IN)
        self._projection = parameters.matrix(MARKOV_OUT).rows(slice(vocab_size))

    def bias(self, previous_ids: Tensor) -> Tensor:
        return self._projection.linear(self._embedding.index_select(0, previous_ids))


class BlockDecoder(Decoder):
    def __init__(
        self,
        draft: BlockDraft,
        limits: SchedulerConfig,
        placement: Placement,
        weights: Weights,
        target: Decoder,
    ) -> None:
        spec = draft.model.spec
        super().__init__(spec, limits, placement, weights, target.vocabulary.lend_to(spec))
        self._draft = draft
        outer = self.outer_parameters
        self._fc = outer.matrix(FC)
        self._hidden_norm = RmsNorm(outer.tensor(HIDDEN_NORM), spec, self.kernels)
        self._attentions = [block for block in self.blocks if isinstance(block, DraftAttention)]
        self.markov_head = MarkovHead(outer, spec.vocab_size) if MARKOV_IN in outer else None

    def embed(self, batch: ForwardBatch) -> Tensor:
        """The batch is whole blocks. After each anchor it has old proposals, which become masks."""
        batch.tokens.ids.view(-1, self._draft.block_rows)[:, 1:].fill_(self._draft.mask_id)
        return super().embed(batch)

    def store(
        self, hidden: Tensor, table_tokens: Sequence[Tokens], caches: Sequence[LayerCache]
    ) -> None:
        """Cache every layer's keys and values for tokens that the target has just read."""
        features = self._hidden_norm(self._fc.linear(hidden))
        for attention in self._attentions:
            attention.store(features, table_tokens, caches)
