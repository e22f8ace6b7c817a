"""The layer, and any attention backend, for each kind of block in `specs/model.py`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from model_executor.attention.backend import Backend, BackendContext
from model_executor.attention.compressed_backend import CompressedBackend
from model_executor.attention.delta_backend import DeltaBackend
from model_executor.attention.latent_backend import LatentBackend
from model_executor.attention.paged_backend import PagedBackend
from model_executor.attention.sparse_backend import SparseBackend
from model_executor.layers.attention import Attention
from model_executor.layers.block_draft import DraftAttention, DraftBackend
from model_executor.layers.context import Block, BlockContext
from model_executor.layers.deepseek_v4 import CompressedAttention, SoftplusExperts
from model_executor.layers.delta_net import DeltaNet
from model_executor.layers.experts import Experts
from model_executor.layers.gemma import (
    GemmaAttention,
    GemmaExperts,
    LayerEnd,
    LayerInputs,
    OutputNorm,
)
from model_executor.layers.inkling import InklingAttention, OutputConvolution
from model_executor.layers.latent_attention import LatentAttention
from model_executor.layers.minimax import JointNormAttention
from model_executor.layers.mlp import Mlp
from model_executor.layers.qwen_next import GatedAttention, GatedSharedExperts
from model_executor.layers.sparse_attention import SharedChoiceAttention, SparseAttention
from model_executor.specs.attention import AttentionSpec, LatentAttentionSpec
from model_executor.specs.block import BlockSpec
from model_executor.specs.block_draft import DraftAttentionSpec
from model_executor.specs.deepseek_v4 import CompressedAttentionSpec, SoftplusExpertsSpec
from model_executor.specs.delta_net import DeltaNetSpec
from model_executor.specs.eagle3 import Eagle3AttentionSpec
from model_executor.specs.experts import ExpertsSpec
from model_executor.specs.gemma import (
    GemmaAttentionSpec,
    GemmaExpertsSpec,
    LayerEndSpec,
    LayerInputsSpec,
    OutputNormSpec,
)
from model_executor.specs.inkling import InklingAttentionSpec, OutputConvolutionSpec
from model_executor.specs.minimax import JointNormAttentionSpec
from model_executor.specs.mlp import MlpSpec
from model_executor.specs.qwen_next import GatedAttentionSpec, GatedSharedExpertsSpec
from model_executor.specs.sparse_attention import SharedChoiceSpec, SparseAttentionSpec


class BlockKind(NamedTuple):
    """Both are called with a spec of that kind."""

    layer: Callable[[Any, BlockContext], Block]
    backend: Callable[[Any, BackendContext], Backend] | None = None


BLOCK_KINDS: dict[type[BlockSpec], BlockKind] = {
    AttentionSpec: BlockKind(Attention, PagedBackend),
    LatentAttentionSpec: BlockKind(LatentAttention, LatentBackend),
    SparseAttentionSpec: BlockKind(SparseAttention, SparseBackend),
    SharedChoiceSpec: BlockKind(SharedChoiceAttention),
    CompressedAttentionSpec: BlockKind(CompressedAttention, CompressedBackend),
    SoftplusExpertsSpec: BlockKind(SoftplusExperts),
    InklingAttentionSpec: BlockKind(InklingAttention, PagedBackend),
    JointNormAttentionSpec: BlockKind(JointNormAttention, PagedBackend),
    GatedAttentionSpec: BlockKind(GatedAttention, PagedBackend),
    DeltaNetSpec: BlockKind(DeltaNet, DeltaBackend),
    DraftAttentionSpec: BlockKind(DraftAttention, DraftBackend),
    Eagle3AttentionSpec: BlockKind(Attention, PagedBackend),
    MlpSpec: BlockKind(Mlp),
    ExpertsSpec: BlockKind(Experts),
    GatedSharedExpertsSpec: BlockKind(GatedSharedExperts),
    OutputConvolutionSpec: BlockKind(OutputConvolution),
    GemmaAttentionSpec: BlockKind(GemmaAttention, PagedBackend),
    GemmaExpertsSpec: BlockKind(GemmaExperts),
    OutputNormSpec: BlockKind(OutputNorm),
    LayerEndSpec: BlockKind(LayerEnd),
    LayerInputsSpec: BlockKind(LayerInputs),
}
