"""Gemma 3's text model, alone or inside the multimodal checkpoint, whose images are left out."""

from collections.abc import Iterator
from typing import Any

from gguf import GGUFWriter
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from modelyard.packaging.architectures.base import Weight
from modelyard.packaging.architectures.gemma2 import Gemma2


class Gemma3(Gemma2, frozen=True):
    gguf_name = "gemma3"
    may_untie = True
    layers_of_27b = 62
    scaled_weight = "attn_q_norm.weight"  # a scale before the norm would be undone by it

    # The published multimodal configs leave out whatever equals a default.
    vocab_size: PositiveInt = 262_208
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: int = Field(26, gt=0, le=512)
    num_attention_heads: PositiveInt = 8
    max_position_embeddings: PositiveInt = 131_072
    rope_theta: PositiveFloat | None = 1_000_000
    rope_local_base_freq: PositiveFloat = 10_000
    sliding_window_pattern: PositiveInt = 6
    final_logit_softcapping: PositiveFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _text_part(cls, config: dict[str, Any]) -> dict[str, Any]:
        return {"model_type": config.get("model_type"), **(config.get("text_config") or config)}

    def rope_settings(self) -> dict[str, Any]:
        return {**self._rope_of("full_attention"), **(self.rope_scaling or {})}

    def usual_period(self) -> int:
        return self.sliding_window_pattern

    def norms(self) -> Iterator[Weight]:
        yield from super().norms()
        yield self.norm("attn_q_norm", "self_attn.q_norm", self.head_size)
        yield self.norm("attn_k_norm", "self_attn.k_norm", self.head_size)

    def describe_extras(self, writer: GGUFWriter) -> None:
        local = self._rope_of("sliding_attention").get("rope_theta", self.rope_local_base_freq)
        writer.add_rope_freq_base_swa(float(local))
        if self.final_logit_softcapping:
            writer.add_final_logit_softcapping(self.final_logit_softcapping)

    def _rope_of(self, layer_type: str) -> dict[str, Any]:
        return dict((self.rope_parameters or {}).get(layer_type) or {})
