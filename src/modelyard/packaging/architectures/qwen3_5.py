"""Qwen3.5: Gated DeltaNet (linear attention) in most layers, and gated attention in the others."""

from collections.abc import Iterator

import numpy as np
from gguf import GGUFWriter
from numpy.typing import NDArray
from pydantic import PositiveFloat, PositiveInt

from modelyard.packaging.architectures import layers
from modelyard.packaging.architectures.base import WeightMapping, unsupported
from modelyard.packaging.architectures.decoder import Decoder
from modelyard.packaging.architectures.layers import FULL_ATTENTION
from modelyard.packaging.tensor import permuted

_LINEAR_ATTENTION = "linear_attention"


class Qwen3_5(Decoder, frozen=True):
    gguf_name = "qwen35"
    supports_fp8 = False

    head_dim: PositiveInt | None = 256
    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32_768
    partial_rotary_factor: PositiveFloat | None = 0.25
    attention_bias: bool = False
    linear_conv_kernel_dim: PositiveInt = 4
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    full_attention_interval: PositiveInt = 4
    layer_types: list[str] | None = None

    def norm(self, name: str, source: str, size: int | None = None) -> WeightMapping:
        return super().norm(name, source, size).offset_from_one()

    def layer(self, index: int) -> Iterator[WeightMapping]:
        yield self.norm("attn_norm", "input_layernorm")
        yield self.norm("post_attention_norm", "post_attention_layernorm")
        is_full = self._layer_types()[index] == FULL_ATTENTION
        yield from self.attention() if is_full else self._linear_attention()
        yield from self.feed_forward()

    def attention(self) -> Iterator[WeightMapping]:
        yield from self.query_key_norms()
        queries, *others = super().attention()
        rows, columns = queries.shape
        yield queries._replace(shape=(2 * rows, columns))  # each head has an output gate too
        yield from others

    def _linear_attention(self) -> Iterator[WeightMapping]:
        hidden, size = self.hidden_size, self.linear_value_head_dim
        heads, values = self._value_order(1), self._value_order(size)
        query_key_rows = 2 * self.linear_num_key_heads * self.linear_key_head_dim
        mixed = np.concatenate([np.arange(query_key_rows), query_key_rows + values])
        for name, source, order in (
            ("attn_qkv", "in_proj_qkv", mixed),
            ("attn_gate", "in_proj_z", values),
            ("ssm_alpha", "in_proj_a", heads),
            ("ssm_beta", "in_proj_b", heads),
        ):
            (weight,) = self.linear(name, f"linear_attn.{source}", len(order), hidden)
            yield _reordered(weight, order)
        kernel = self.linear_conv_kernel_dim
        convolution = layers.convolution("ssm_conv1d", "linear_attn.conv1d", len(mixed), kernel)
        yield _reordered(convolution, mixed)
        yield _reordered(WeightMapping("ssm_dt.bias", "linear_attn.dt_bias", heads.shape), heads)
        yield _reordered(layers.decay_rates("linear_attn.A_log", len(heads)), heads)
        yield WeightMapping("ssm_norm.weight", "linear_attn.norm.weight", (size,))  # no offset
        yield WeightMapping(
            "ssm_out.weight",
            "linear_attn.out_proj.weight",
            (hidden, len(values)),
            lambda tensor: tensor.map(lambda rows: rows.take(values, axis=1)),
            lambda rows: rows.take(np.argsort(values), axis=1),
        )

    def _value_order(self, head_size: int) -> NDArray[np.intp]:
        """Return the checkpoint's index for each of llama.cpp's value channels.

        Value heads that share a key head are adjacent in transformers. llama.cpp instead cycles
        through the key heads.
        """
        channels = np.arange(self.linear_num_value_heads * head_size)
        return channels.reshape(self.linear_num_key_heads, -1, head_size).swapaxes(0, 1).ravel()

    def cached_keys_per_token(self) -> int:
        return self._layer_types().count(FULL_ATTENTION) * self.kv_heads * self.head_size

    def recurrent_state_size(self) -> int:
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        values = self.linear_num_value_heads * self.linear_value_head_dim
        convolution = (self.linear_conv_kernel_dim - 1) * (2 * keys + values)
        per_layer = convolution + values * self.linear_key_head_dim
        return self._layer_types().count(_LINEAR_ATTENTION) * per_layer

    def require_supported(self) -> None:
        types = self._layer_types()
        layers.require_layer_types(types, self.num_hidden_layers, FULL_ATTENTION, _LINEAR_ATTENTION)
        layers.period_of(types, _LINEAR_ATTENTION)
        if len(set(types)) == 1:
            raise unsupported(f"only {types[0]} layers")
        if self.attention_bias:
            raise unsupported("attention_bias")
        if self.linear_key_head_dim != self.linear_value_head_dim:
            raise unsupported("a linear_key_head_dim that differs from linear_value_head_dim")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise unsupported("linear_num_key_heads that do not divide linear_num_value_heads")

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        # Multimodal RoPE deals the frequencies out to three axes, which are all equal for text.
        frequencies = int(self.head_size * self.rope().partial_rotary_factor) // 2
        sections = [len(range(axis, frequencies, 3)) for axis in range(3)]
        writer.add_rope_dimension_sections([*sections, 0])
        writer.add_full_attention_interval(layers.period_of(self._layer_types(), _LINEAR_ATTENTION))
        writer.add_ssm_conv_kernel(self.linear_conv_kernel_dim)
        writer.add_ssm_state_size(self.linear_key_head_dim)
        writer.add_ssm_group_count(self.linear_num_key_heads)
        writer.add_ssm_time_step_rank(self.linear_num_value_heads)
        writer.add_ssm_inner_size(self.linear_num_value_heads * self.linear_value_head_dim)

    def _layer_types(self) -> list[str]:
        count, interval = self.num_hidden_layers, self.full_attention_interval
        return self.layer_types or layers.periodic(count, interval, _LINEAR_ATTENTION)


def _reordered(weight: WeightMapping, order: NDArray[np.intp]) -> WeightMapping:
    return weight._replace(
        to_gguf=lambda tensor: permuted(weight.to_gguf(tensor), order),
        from_gguf=lambda values: weight.from_gguf(values[np.argsort(order)]),
    )
