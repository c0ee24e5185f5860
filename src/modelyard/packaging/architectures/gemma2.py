"""Gemma 2: four norms per layer, logit soft-capping, and a sliding window on alternate layers."""

import math
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from gguf import GGUFWriter
from pydantic import Field, PositiveFloat, PositiveInt

from modelyard.packaging.architectures.base import WeightMapping, unsupported
from modelyard.packaging.architectures.decoder import Decoder
from modelyard.packaging.architectures.layers import SLIDING_ATTENTION

_NO_CAP = 1e5  # the engine always soft-caps, and a cap this large has no effect


class Gemma2(Decoder, frozen=True):
    gguf_name = "gemma2"
    supports_untied_head = False
    activations = ("gelu_pytorch_tanh",)
    num_layers_27b: ClassVar[int] = 46
    scaled_weight: ClassVar[str] = "attn_q.weight"

    tie_word_embeddings: bool = True
    hidden_act: str = Field("gelu_pytorch_tanh", alias="hidden_activation")
    head_dim: PositiveInt | None = 256
    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 8192
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: PositiveInt = 4096
    layer_types: list[str] | None = None
    attn_logit_softcapping: PositiveFloat | None = 50
    final_logit_softcapping: PositiveFloat | None = 30
    attention_bias: bool = False
    use_bidirectional_attention: bool | None = None

    def applied_window(self) -> int | None:
        return self.sliding_window

    def norm(self, name: str, source: str, size: int | None = None) -> WeightMapping:
        return super().norm(name, source, size).offset_from_one()

    def norms(self) -> Iterator[WeightMapping]:
        yield self.norm("attn_norm", "input_layernorm")
        yield self.norm("post_attention_norm", "post_attention_layernorm")
        yield self.norm("ffn_norm", "pre_feedforward_layernorm")
        yield self.norm("post_ffw_norm", "post_feedforward_layernorm")

    def weights(self) -> Iterator[WeightMapping]:
        for weight in super().weights():
            yield self._rescaled(weight) if weight.name.endswith(self.scaled_weight) else weight

    def _rescaled(self, weight: WeightMapping) -> WeightMapping:
        """Fold any difference in the attention scale into the query weights.

        GGUF has no key for the scale: llama.cpp infers it from the number of layers.
        """
        is_27b = self.num_hidden_layers == self.num_layers_27b
        assumed = self.hidden_size // self.num_attention_heads if is_27b else self.head_size
        factor = np.float32(math.sqrt(assumed / self.query_pre_attn_scalar))
        return weight._replace(
            to_gguf=lambda tensor: weight.to_gguf(tensor).map(lambda rows: rows * factor),
            from_gguf=lambda values: weight.from_gguf(values / factor),
        )

    def require_supported(self) -> None:
        if self.attention_bias:
            raise unsupported("attention_bias")
        if self.use_bidirectional_attention:
            raise unsupported("use_bidirectional_attention")

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        writer.add_sliding_window(self.sliding_window)
        writer.add_sliding_window_pattern(self.window_pattern())
        self.write_extra_metadata(writer)

    def write_extra_metadata(self, writer: GGUFWriter) -> None:
        writer.add_attn_logit_softcapping(self.attn_logit_softcapping or _NO_CAP)
        writer.add_final_logit_softcapping(self.final_logit_softcapping or _NO_CAP)

    def default_window_period(self) -> int:
        return 2

    def window_pattern(self) -> int | list[bool]:
        """Return the period of full-attention layers or, if irregular, which layers slide."""
        period = self.default_window_period()
        regular = [(index + 1) % period != 0 for index in range(self.num_hidden_layers)]
        sliding = [kind == SLIDING_ATTENTION for kind in self.layer_types or []]
        return sliding if sliding and sliding != regular else period
