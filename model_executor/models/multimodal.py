"""A multimodal release, of which only the text side is served."""

import msgspec
from msgspec.structs import replace

from model_executor.models.base import as_token_ids
from model_executor.specs.model import ModelSpec

# transformers may save a text model's tensors with the multimodal wrapper's prefix, or without.
UNWRAP = (r"^model\.language_model\.", "model.")
WRAPPED_LAYERS = "model.language_model.layers"


class MultimodalConfig(msgspec.Struct, kw_only=True):
    """The keys beside `text_config`, which a family adds."""

    tie_word_embeddings: bool = False
    eos_token_id: int | list[int] | None = None
    dtype: str | None = None

    def wrap(self, text: ModelSpec, layers_name: str = WRAPPED_LAYERS) -> ModelSpec:
        """The layers keep the wrapper's names, which a `quantization_config` lists them by."""
        rewrap = (r"^model\.layers\.", f"{layers_name}.")
        unused = (one.replace("model.layers", layers_name) for one in text.naming.unused_prefixes)
        naming = replace(
            text.naming, renames=(*text.naming.renames, rewrap), unused_prefixes=tuple(unused)
        )
        return replace(
            text,
            layers_name=layers_name,
            naming=naming,
            tied_head=self.tie_word_embeddings or text.tied_head,
            eos_token_ids=tuple(sorted({*text.eos_token_ids, *as_token_ids(self.eos_token_id)})),
            dtype=text.dtype or self.dtype,
        )
