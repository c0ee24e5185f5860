"""Granite 4: Granite with a fused MLP, and optional Mamba-2 layers and routed experts."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gguf import GGUFWriter
from pydantic import NonNegativeInt, PositiveInt

from modelyard.packaging.architectures import layers
from modelyard.packaging.architectures.base import WeightMapping, unsupported
from modelyard.packaging.architectures.granite import Granite
from modelyard.packaging.architectures.layers import FULL_ATTENTION
from modelyard.packaging.tensor import constant

# The published configs use the first name of each pair, and transformers saves the second.
_MAMBA, _ATTENTION = ("mamba", "linear_attention"), ("attention", FULL_ATTENTION)
_NO_TIME_STEP_LIMIT = (None, [0, float("inf")], [0, {"__float__": "Infinity"}])


class GraniteMoeHybrid(Granite, frozen=True):
    gguf_name = "granitehybrid"
    supports_fp8 = False
    renamed_on_load = (
        ("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
        ("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
        ("block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"),
    )

    num_local_experts: NonNegativeInt = 8
    num_experts_per_tok: NonNegativeInt = 2
    shared_intermediate_size: PositiveInt = 1024
    position_embedding_type: str | None = None
    layer_types: list[str] | None = None
    mamba_n_heads: PositiveInt = 128
    mamba_n_groups: PositiveInt = 1
    mamba_d_state: PositiveInt = 256
    mamba_d_conv: PositiveInt = 4
    mamba_expand: PositiveInt = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: list[Any] | None = None

    @property
    def gguf_architecture(self) -> str:
        if any(self._is_mamba()):
            return self.gguf_name
        return "granitemoe" if self.num_local_experts else Granite.gguf_name

    def has_bias(self, name: str) -> bool:
        return self.attention_bias and name.startswith("attn")

    def layer(self, index: int) -> Iterator[WeightMapping]:
        yield from self.norms()
        yield from self._mamba() if self._is_mamba()[index] else self.attention()
        yield from self.feed_forward()

    def feed_forward(self) -> Iterator[WeightMapping]:
        count, hidden, shared = (
            self.num_local_experts,
            self.hidden_size,
            self.shared_intermediate_size,
        )
        suffix = "_shexp" if count else ""
        fused, shape = "shared_mlp.input_linear.weight", (2 * shared, hidden)
        yield layers.rows_of(f"ffn_gate{suffix}.weight", fused, shape, range(shared))
        yield layers.rows_of(f"ffn_up{suffix}.weight", fused, shape, range(shared, 2 * shared))
        yield from self.linear(f"ffn_down{suffix}", "shared_mlp.output_linear", hidden, shared)
        if count:
            yield from self.linear("ffn_gate_inp", "block_sparse_moe.router", count, hidden)
            width = self.intermediate_size
            yield from layers.experts("block_sparse_moe.experts", count, width, hidden)

    def _mamba(self) -> Iterator[WeightMapping]:
        hidden, heads, groups = self.hidden_size, self.mamba_n_heads, self.mamba_n_groups
        inner = self.mamba_expand * hidden
        channels = inner + 2 * groups * self.mamba_d_state
        yield from self.linear("ssm_in", "mamba.in_proj", inner + channels + heads, hidden)
        yield layers.convolution("ssm_conv1d", "mamba.conv1d", channels, self.mamba_d_conv)
        yield WeightMapping("ssm_conv1d.bias", "mamba.conv1d.bias", (channels,))
        yield WeightMapping("ssm_dt.bias", "mamba.dt_bias", (heads,))
        yield _as_matrix(layers.decay_rates("mamba.A_log", heads), heads)
        yield _as_matrix(WeightMapping("ssm_d", "mamba.D", (heads,)), heads)
        yield _as_matrix(self.norm("ssm_norm", "mamba.norm", inner), groups)
        yield from self.linear("ssm_out", "mamba.out_proj", hidden, inner)

    def feed_forward_sizes(self) -> int:
        return self.intermediate_size if self.num_local_experts else self.shared_intermediate_size

    def kv_head_counts(self) -> int | list[int]:
        """Return each layer's KV heads. llama.cpp takes a layer with none for a Mamba layer."""
        counts = [0 if is_mamba else self.kv_heads for is_mamba in self._is_mamba()]
        return self.kv_heads if all(counts) else counts

    def cached_keys_per_token(self) -> int:
        return self._is_mamba().count(False) * self.kv_heads * self.head_size

    def recurrent_state_size(self) -> int:
        inner, state = self.mamba_expand * self.hidden_size, self.mamba_d_state
        convolution = (self.mamba_d_conv - 1) * (inner + 2 * self.mamba_n_groups * state)
        return self._is_mamba().count(True) * (convolution + inner * state)

    def require_supported(self) -> None:
        if self.layer_types:
            layers.require_layer_types(
                self.layer_types, self.num_hidden_layers, *_MAMBA, *_ATTENTION
            )
        if all(self._is_mamba()):
            raise unsupported("only Mamba layers")
        if not any(self._is_mamba()):
            return
        if self.mamba_expand != 2:
            raise unsupported(f"mamba_expand = {self.mamba_expand}")
        if self.mamba_proj_bias:
            raise unsupported("mamba_proj_bias")
        if not self.mamba_conv_bias:
            raise unsupported("mamba_conv_bias = false")
        if self.time_step_limit not in _NO_TIME_STEP_LIMIT:
            raise unsupported("a time_step_limit")

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        # In Granite models, llama.cpp reads this key as whether there is RoPE at all.
        writer.add_rope_scaling_finetuned(self.position_embedding_type == "rope")
        if self.num_local_experts:
            writer.add_expert_count(self.num_local_experts)
            writer.add_expert_used_count(self.num_experts_per_tok)
            writer.add_expert_shared_feed_forward_length(self.shared_intermediate_size)
        if any(self._is_mamba()):
            writer.add_ssm_conv_kernel(self.mamba_d_conv)
            writer.add_ssm_state_size(self.mamba_d_state)
            writer.add_ssm_group_count(self.mamba_n_groups)
            writer.add_ssm_time_step_rank(self.mamba_n_heads)
            writer.add_ssm_inner_size(self.mamba_expand * self.hidden_size)

    def _is_mamba(self) -> list[bool]:
        return [kind in _MAMBA for kind in self.layer_types or _MAMBA[:1] * self.num_hidden_layers]


def _as_matrix(weight: WeightMapping, rows: int) -> WeightMapping:
    """Adapt a vector's mapping to a GGUF tensor with this many rows."""
    return weight._replace(
        to_gguf=lambda tensor: constant(weight.to_gguf(tensor).read_all().reshape(rows, -1)),
        from_gguf=lambda values: weight.from_gguf(np.ravel(values)),
    )
