"""The base of most architectures: a decoder with RMSNorm, RoPE attention and a gated MLP."""

from collections.abc import Iterator
from typing import Any, ClassVar

from gguf import GGUFWriter
from pydantic import Field, PositiveFloat, PositiveInt

from modelyard.packaging.architectures.base import LM_HEAD, Architecture, WeightMapping, unsupported
from modelyard.packaging.architectures.rope import RopeConfig
from modelyard.packaging.tensor import LazyTensor
from modelyard.schemas.checkpoint import Shape


class Decoder(Architecture, frozen=True):
    activations: ClassVar[tuple[str, ...]] = ("silu", "swish")
    # llama.cpp reads per-frequency factors only in some of its architectures.
    rope_types: ClassVar[tuple[str, ...]] = ("default", "dynamic", "linear", "yarn")

    model_type: str
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: int = Field(gt=0, le=512)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: str = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    max_position_embeddings: PositiveInt = 2048
    original_max_position_embeddings: PositiveInt | None = None
    rope_theta: PositiveFloat | None = 10_000
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: PositiveFloat | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    def rope_settings(self) -> dict[str, Any]:
        return self.rope_scaling or self.rope_parameters or {}

    def layer_rope_settings(self, layer_type: str) -> dict[str, Any]:
        """Return the RoPE settings of one layer type, in a config that has them for each."""
        return dict((self.rope_parameters or {}).get(layer_type) or {})

    def rope(self) -> RopeConfig:
        settings = dict(self.rope_settings())
        if self.original_max_position_embeddings:
            settings["original_max_position_embeddings"] = self.original_max_position_embeddings
        rope = RopeConfig.parse(
            settings,
            rope_theta=self.rope_theta or 10_000,
            context=self.max_position_embeddings,
            original_max_position_embeddings=self.max_position_embeddings,
            partial_rotary_factor=self.partial_rotary_factor or 1,
        )
        if rope.rope_type not in self.rope_types:
            raise unsupported(f"{rope.rope_type} RoPE scaling in a {self.model_type} model")
        return rope

    def ignored_window(self) -> int | None:
        """Return a sliding window that the engine ignores. The context is limited to it."""
        return None

    def applied_window(self) -> int | None:
        """Return a sliding window that the engine applies."""
        return None

    def weights(self) -> Iterator[WeightMapping]:
        embedding_shape = (self.vocab_size, self.hidden_size)
        yield WeightMapping("token_embd.weight", self.embeddings, embedding_shape)
        for index in range(self.num_hidden_layers):
            for weight in self.layer(index):
                yield weight._replace(
                    name=f"blk.{index}.{weight.name}", source=f"layers.{index}.{weight.source}"
                )
        yield from self.outside_layers()
        yield WeightMapping("output.weight", LM_HEAD, embedding_shape)

    def layer(self, index: int) -> Iterator[WeightMapping]:
        """Yield one layer's tensors, with names that are relative to the layer."""
        yield from (*self.norms(), *self.attention(), *self.feed_forward())

    def outside_layers(self) -> Iterator[WeightMapping]:
        """Yield the tensors that belong to no layer, except the embeddings and the LM head."""
        yield self.norm("output_norm", "norm")

    def norm(self, name: str, source: str, size: int | None = None) -> WeightMapping:
        return WeightMapping(f"{name}.weight", f"{source}.weight", (size or self.hidden_size,))

    def norms(self) -> Iterator[WeightMapping]:
        yield self.norm("attn_norm", "input_layernorm")
        yield self.norm("ffn_norm", "post_attention_layernorm")

    def query_key_norms(self) -> Iterator[WeightMapping]:
        yield self.norm("attn_q_norm", "self_attn.q_norm", self.head_size)
        yield self.norm("attn_k_norm", "self_attn.k_norm", self.head_size)

    def attention(self) -> Iterator[WeightMapping]:
        q_size, kv_size = self.num_attention_heads * self.head_size, self.kv_heads * self.head_size
        yield from self.linear("attn_q", "self_attn.q_proj", q_size, self.hidden_size)
        yield from self.linear("attn_k", "self_attn.k_proj", kv_size, self.hidden_size)
        yield from self.linear("attn_v", "self_attn.v_proj", kv_size, self.hidden_size)
        yield from self.linear("attn_output", "self_attn.o_proj", self.hidden_size, q_size)

    def feed_forward(self) -> Iterator[WeightMapping]:
        intermediate, hidden = self.intermediate_size, self.hidden_size
        yield from self.linear("ffn_gate", "mlp.gate_proj", intermediate, hidden)
        yield from self.linear("ffn_up", "mlp.up_proj", intermediate, hidden)
        yield from self.linear("ffn_down", "mlp.down_proj", hidden, intermediate)

    def linear(self, name: str, source: str, outputs: int, inputs: int) -> Iterator[WeightMapping]:
        yield WeightMapping(f"{name}.weight", f"{source}.weight", (outputs, inputs))
        if self.has_bias(name):
            yield WeightMapping(f"{name}.bias", f"{source}.bias", (outputs,))

    def has_bias(self, name: str) -> bool:
        return False

    def derived_tensors(self) -> dict[str, LazyTensor]:
        return self.rope().tensors(self.head_size)

    def feed_forward_sizes(self) -> int | list[int]:
        """Return the MLP's width, or each layer's if they differ."""
        return self.intermediate_size

    def kv_head_counts(self) -> int | list[int]:
        """Return the number of KV heads, or each layer's if they differ."""
        return self.kv_heads

    def cached_keys_per_token(self) -> int:
        """Return the number of key elements that a token adds to the KV cache, over all layers."""
        return self.num_hidden_layers * self.kv_heads * self.head_size

    def recurrent_state_size(self) -> int:
        """Return the number of elements that a sequence keeps in all of the recurrent layers."""
        return 0

    def require_supported(self) -> None:
        """Raise UNSUPPORTED if the config asks for something that llama.cpp would not compute."""

    def write_metadata(self, writer: GGUFWriter) -> None:
        writer.add_context_length(self.shape().max_context)
        writer.add_embedding_length(self.hidden_size)
        writer.add_feed_forward_length(self.feed_forward_sizes())
        writer.add_block_count(self.num_hidden_layers)
        writer.add_head_count(self.num_attention_heads)
        writer.add_head_count_kv(self.kv_head_counts())
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(self.rms_norm_eps)
        self.rope().write_metadata(writer, self.head_size)

    def shape(self) -> Shape:
        if self.hidden_act not in self.activations:
            raise unsupported(f"the activation {self.hidden_act}")
        if not (self.tie_word_embeddings or self.supports_untied_head):
            raise unsupported("tie_word_embeddings = false")
        self.require_supported()
        rope, window = self.rope(), self.ignored_window()
        max_context = min(rope.max_context, window or rope.max_context)
        # The engine picks LongRoPE factors by context size, but transformers by prompt length.
        is_longrope = rope.rope_type == "longrope"
        default_context = rope.original_max_position_embeddings if is_longrope else max_context
        note = "limited to the sliding window, which the engine does not apply"
        return Shape(
            architecture=self.model_type,
            parameters=self.parameters(),
            vocabulary=self.vocab_size,
            width=self.hidden_size,
            tied=self.tie_word_embeddings,
            max_context=max_context,
            usual_context=min(default_context, max_context),
            context_note=note if max_context < rope.max_context else "",
            sliding_window=self.applied_window(),
            # The KV cache stores a key and a value, at 2 bytes each.
            cache_bytes_per_token=self.cached_keys_per_token() * 4,
            # Engines keep the state in float32, at most.
            state_bytes_per_slot=self.recurrent_state_size() * 4,
            supports_fp8=self.supports_fp8,
            attention_heads=self.num_attention_heads,
            kv_heads=self.kv_heads,
            windowed_context=rope.max_context if max_context < rope.max_context else 0,
        )
