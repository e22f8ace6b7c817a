"""GLM-4.5 to 4.7, GLM-4.7-Flash and GLM-5. All have DeepSeek-V3's experts and MTP layer."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta
from msgspec.structs import asdict, replace

from model_executor.models.base import Count
from model_executor.models.deepseek import IndexedConfig, ListedMlpsConfig, SharedExpertsConfig
from model_executor.models.mtp import with_mtp_layers
from model_executor.models.rope import Positive
from model_executor.specs.attention import LatentAttentionSpec
from model_executor.specs.model import LayerSpec, ModelSpec
from model_executor.specs.sparse_attention import INDEXER, SharedChoiceSpec


class Glm4MoeConfig(SharedExpertsConfig, kw_only=True):
    rms_norm_eps: Positive = 1e-5
    partial_rotary_factor: float | None = 0.5
    use_qk_norm: bool = False
    num_nextn_predict_layers: int | None = None
    num_mtp_layers: int = 1

    partial_rotary: ClassVar[bool] = True

    def layer(self, index: int) -> LayerSpec:
        attention = replace(self.attention(qk_norm=self.use_qk_norm), out_bias=False)
        return LayerSpec(attention, self.mlp(index))

    def describe(self) -> ModelSpec:
        layer, released = self.layer(self.num_hidden_layers), self.num_nextn_predict_layers
        return with_mtp_layers(super().describe(), layer, released, self.num_mtp_layers)


class Glm4MoeLiteConfig(ListedMlpsConfig, kw_only=True):
    rms_norm_eps: Positive = 1e-5
    first_k_dense_replace: int = 1


IndexerType = Literal["full", "shared"]


class Glm5Config(IndexedConfig, kw_only=True):
    """Like DeepSeek-V3.2, but a "shared" layer has no indexer, and reuses the last choice."""

    rms_norm_eps: Positive = 1e-5
    index_n_heads: Count = 32
    indexer_rope_interleave: bool = True
    # The first of these that is given says which layers are shared.
    indexer_types: list[IndexerType] | None = None
    index_topk_pattern: Annotated[str, Meta(pattern="^[FS]+$")] | list[IndexerType] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    def describe(self) -> ModelSpec:
        """An override may share a layer whose indexer the checkpoint stores, so that is skipped."""
        model = super().describe()
        shared = (index for index in range(self.num_hidden_layers) if not self._has_indexer(index))
        unused = (f"{model.layer_prefix(index)}{INDEXER}." for index in shared)
        naming = replace(model.naming, unused_prefixes=(*model.naming.unused_prefixes, *unused))
        return replace(model, naming=naming)

    def latent_attention(self, index: int) -> LatentAttentionSpec:
        attention = super().latent_attention(index)
        if index == self.num_hidden_layers or self._has_indexer(index):  # The MTP layer has one.
            return attention
        if index == 0:
            raise ValueError("the first layer must have an indexer, but its type is 'shared'")
        return SharedChoiceSpec(**asdict(attention))

    def _has_indexer(self, index: int) -> bool:
        for key in ("indexer_types", "index_topk_pattern"):
            if (kinds := getattr(self, key)) is not None:
                if len(kinds) != self.num_hidden_layers:
                    raise ValueError(f"{key} does not have num_hidden_layers entries")
                return kinds[index] in ("full", "F")
        return max(index - self.index_skip_topk_offset + 1, 0) % max(self.index_topk_freq, 1) == 0
