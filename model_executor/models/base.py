"""The config.json fields that every family shares. Defaults are those of transformers."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec.structs import replace

from model_executor.models.rope import Positive, RopeParameters, rope_spec
from model_executor.specs.attention import AttentionSpec
from model_executor.specs.model import LayerSpec, ModelSpec

Count = Annotated[int, msgspec.Meta(gt=0)]
Index = Annotated[int, msgspec.Meta(ge=0)]


class DecoderConfig(msgspec.Struct, kw_only=True):
    """A family adds its own fields and says what each layer is."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    tie_word_embeddings: bool = False
    rope_theta: Positive = 10_000.0
    rope_scaling: RopeParameters | None = None
    rope_parameters: RopeParameters | None = None
    partial_rotary_factor: float | None = None
    eos_token_id: int | list[int] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None

    # Whether the family reads `partial_rotary_factor`. The others refuse one that is not 1.
    partial_rotary: ClassVar[bool] = False

    def layer(self, index: int) -> LayerSpec:
        raise NotImplementedError

    @property
    def rope(self) -> RopeParameters:
        newer = self.rope_parameters or RopeParameters()
        if self.rope_scaling is None:
            return newer
        # A file may have scaling under the older key, and its base under the newer one.
        older = self.rope_scaling
        return replace(
            older,
            rope_theta=older.rope_theta or newer.rope_theta,
            partial_rotary_factor=older.partial_rotary_factor or newer.partial_rotary_factor,
        )

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotary_factor(self) -> float:
        return self.rope.partial_rotary_factor or self.partial_rotary_factor or 1

    @property
    def rotary_dim(self) -> int:
        """How many of each head's first channels are rotated."""
        return int(self.head_size * self.rotary_factor)

    def attention(self, *, window: int | None = None, qk_norm: bool = False) -> AttentionSpec:
        kv_heads = self.num_key_value_heads or self.num_attention_heads
        return AttentionSpec(
            query_heads=self.num_attention_heads,
            kv_heads=kv_heads,
            head_dim=self.head_size,
            scale=self.head_size**-0.5,
            window=window,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
            qk_norm=qk_norm,
        )

    def describe(self) -> ModelSpec:
        rope = self.rope
        if self.rotary_factor != 1 and not self.partial_rotary:
            raise ValueError("partial_rotary_factor is not supported for this architecture")
        if not 0 < self.rotary_factor <= 1:
            raise ValueError(f"partial_rotary_factor must be in (0, 1], not {self.rotary_factor}")
        trained = rope.original_max_position_embeddings or self.max_position_embeddings
        stretched = int(trained * rope.factor) if rope.kind in ("linear", "yarn") else 0
        return ModelSpec(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            norm_eps=self.rms_norm_eps,
            max_context=max(self.max_position_embeddings, stretched),
            rope=rope_spec(rope, rope.rope_theta or self.rope_theta, self.rotary_dim, trained),
            layers=tuple(self.layer(index) for index in range(self.num_hidden_layers)),
            tied_head=self.tie_word_embeddings,
            dtype=self.dtype or self.torch_dtype,
            eos_token_ids=as_token_ids(self.eos_token_id),
        )


def refuse_variants(
    config: Mapping[str, Any], built_values: Mapping[str, tuple[Any, ...]], subject: str
) -> None:
    """Each key of `built_values` must be absent from `config`, null, or one of its values."""
    for key, built in built_values.items():
        if config.get(key) not in (None, *built):
            only = f", except as {' or '.join(map(repr, built))}" if built else ""
            raise ValueError(f"{key} is not supported in {subject}{only}")


def with_stops(model: ModelSpec, token_ids: Iterable[int]) -> ModelSpec:
    """`model`, which also stops on those of `token_ids` that are in its vocabulary."""
    known = (one for one in token_ids if one < model.vocab_size)
    return replace(model, eos_token_ids=tuple(sorted({*model.eos_token_ids, *known})))


def as_token_ids(value: int | list[int] | None) -> tuple[int, ...]:
    return (value,) if isinstance(value, int) else tuple(value or ())
