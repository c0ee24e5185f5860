"""LFM2: gated short convolutions in most layers, and attention in the others."""

import math
from collections.abc import Iterator

from gguf import GGUFWriter
from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from modelyard.packaging.architectures import layers
from modelyard.packaging.architectures.base import WeightMapping, unsupported
from modelyard.packaging.architectures.decoder import Decoder
from modelyard.packaging.architectures.layers import FULL_ATTENTION

_CONVOLUTION = "conv"


class Lfm2(Decoder, frozen=True):
    gguf_name = "lfm2"
    supports_fp8 = False

    # The published configs use the first name of each pair, which transformers prefers.
    tie_word_embeddings: bool = Field(
        True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings")
    )
    intermediate_size: PositiveInt = Field(
        12_288, validation_alias=AliasChoices("block_ff_dim", "intermediate_size")
    )
    rms_norm_eps: PositiveFloat = Field(1e-5, alias="norm_eps")
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 128_000
    rope_theta: PositiveFloat | None = 1_000_000
    conv_bias: bool = False
    kernel_size: int = Field(3, gt=1, alias="conv_L_cache")
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: PositiveFloat | None = 1
    block_multiple_of: PositiveInt = 256
    full_attn_idxs: list[int] | None = None
    layer_types: list[str] | None = None

    def layer(self, index: int) -> Iterator[WeightMapping]:
        hidden, width = self.hidden_size, self.feed_forward_sizes()
        yield self.norm("attn_norm", "operator_norm")
        yield self.norm("ffn_norm", "ffn_norm")
        if self._layer_types()[index] == FULL_ATTENTION:
            yield self.norm("attn_q_norm", "self_attn.q_layernorm", self.head_size)
            yield self.norm("attn_k_norm", "self_attn.k_layernorm", self.head_size)
            for weight in self.attention():
                yield weight._replace(source=weight.source.replace(".o_proj.", ".out_proj."))
        else:
            yield layers.convolution("shortconv.conv", "conv.conv", hidden, self.kernel_size)
            yield from self.linear("shortconv.in_proj", "conv.in_proj", 3 * hidden, hidden)
            yield from self.linear("shortconv.out_proj", "conv.out_proj", hidden, hidden)
        yield from self.linear("ffn_gate", "feed_forward.w1", width, hidden)
        yield from self.linear("ffn_up", "feed_forward.w3", width, hidden)
        yield from self.linear("ffn_down", "feed_forward.w2", hidden, width)

    def outside_layers(self) -> Iterator[WeightMapping]:
        yield self.norm("token_embd_norm", "embedding_norm")  # the final norm, despite its names

    def feed_forward_sizes(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        width = 2 * self.intermediate_size // 3
        if self.block_ffn_dim_multiplier is None:
            return width
        multiples = math.ceil(int(self.block_ffn_dim_multiplier * width) / self.block_multiple_of)
        return multiples * self.block_multiple_of

    def kv_head_counts(self) -> list[int]:
        """Return each layer's KV heads. llama.cpp takes a layer with none for a convolution."""
        return [self.kv_heads if kind == FULL_ATTENTION else 0 for kind in self._layer_types()]

    def cached_keys_per_token(self) -> int:
        return sum(self.kv_head_counts()) * self.head_size

    def recurrent_state_size(self) -> int:
        return self._layer_types().count(_CONVOLUTION) * (self.kernel_size - 1) * self.hidden_size

    def require_supported(self) -> None:
        types = self._layer_types()
        layers.require_layer_types(types, self.num_hidden_layers, FULL_ATTENTION, _CONVOLUTION)
        if len(set(types)) == 1:
            raise unsupported(f"only {types[0]} layers")
        if self.conv_bias:
            raise unsupported("conv_bias")

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        writer.add_shortconv_l_cache(self.kernel_size)

    def _layer_types(self) -> list[str]:
        indices = range(self.num_hidden_layers)
        attending = indices if self.full_attn_idxs is None else self.full_attn_idxs
        derived = [FULL_ATTENTION if index in attending else _CONVOLUTION for index in indices]
        return self.layer_types or derived
