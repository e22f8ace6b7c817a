"""Kimi K2.5's text side. Like Kimi K2, it is a DeepSeek-V3."""

from msgspec.structs import replace

from model_executor.models.deepseek import DeepseekV3Config
from model_executor.models.multimodal import MultimodalConfig
from model_executor.specs.model import ModelSpec

LAYERS = "language_model.model.layers"
RENAMES = (
    (r"^(language_model\.model|model\.language_model)\.", "model."),
    (r"^language_model\.lm_head\.", "lm_head."),
)
VISION = ("vision_tower.", "mm_projector.", "model.vision_tower.", "model.mm_projector.")


class KimiK25Config(MultimodalConfig, kw_only=True):
    text_config: DeepseekV3Config

    def describe(self) -> ModelSpec:
        text = self.text_config.describe()
        unused = (*text.naming.unused_prefixes, *VISION)
        naming = replace(text.naming, renames=RENAMES, unused_prefixes=unused)
        return self.wrap(replace(text, naming=naming, mtp=None), LAYERS)
