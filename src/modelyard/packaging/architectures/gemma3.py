"""Gemma 3's text model, alone or in a multimodal checkpoint, whose vision tower is dropped."""

from collections.abc import Iterator
from typing import Any

from gguf import GGUFWriter
from pydantic import Field, PositiveFloat, PositiveInt

from modelyard.packaging.architectures.base import WeightMapping
from modelyard.packaging.architectures.gemma2 import Gemma2
from modelyard.packaging.architectures.layers import FULL_ATTENTION, SLIDING_ATTENTION


class Gemma3(Gemma2, frozen=True):
    gguf_name = "gemma3"
    supports_untied_head = True
    num_layers_27b = 62
    scaled_weight = "attn_q_norm.weight"  # the norm would cancel a scale applied before it

    # The published multimodal configs omit every value that equals its default.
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

    def rope_settings(self) -> dict[str, Any]:
        return {**self.layer_rope_settings(FULL_ATTENTION), **(self.rope_scaling or {})}

    def default_window_period(self) -> int:
        return self.sliding_window_pattern

    def norms(self) -> Iterator[WeightMapping]:
        yield from super().norms()
        yield from self.query_key_norms()

    def write_extra_metadata(self, writer: GGUFWriter) -> None:
        local = self.layer_rope_settings(SLIDING_ATTENTION).get(
            "rope_theta", self.rope_local_base_freq
        )
        writer.add_rope_freq_base_swa(float(local))
        if self.final_logit_softcapping:
            writer.add_final_logit_softcapping(self.final_logit_softcapping)
