"""A dense decoder as an OpenVINO graph, over a flattened batch of sequences.

RMSNorm and RoPE are written as exactly the op patterns that OpenVINO can fuse.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as op

from modelyard.engines.openvino.architectures import decoder_of
from modelyard.engines.openvino.support import head_size
from modelyard.engines.openvino.weights import ALL_ROWS, GgufWeights, Node, Rows

# For each sequence: how many tokens are in the KV cache, and where its new tokens and blocks begin.
_ATTENTION_METADATA = ("past_lens", "subsequence_begins", "block_indices", "block_indices_begins")
# For steps of 7 to 80 tokens, oneDNN repacks a matrix into a second layout if its rows are a
# multiple of 32, and OpenVINO keeps both. A few unused rows keep the weights in memory once.
_PADDING_ROWS = 8


def _constant(value: Any, type: Any = None) -> Node:
    return op.constant(np.asarray(value, type))


def _as_output(x: Node) -> ov.Output:
    return x if isinstance(x, ov.Output) else x.output(0)


def _scaled(x: Node, factor: float) -> Node:
    return x if factor == 1 else op.multiply(x, _constant(factor, "f"))


class DecoderGraph:
    def __init__(self, weights: GgufWeights) -> None:
        self._weights, self._inputs = weights, dict[str, Node]()
        self._config, self._head_size = weights.header.of_model, head_size(weights.header)
        self._heads = self._config("attention.head_count")
        self._kv_heads = self._config("attention.head_count_kv", self._heads)
        self._decoder = decoder_of(weights.header)

    def build(self) -> ov.Model:
        """Return a model that outputs the logits of the tokens at `logits_indices`."""
        x = self._input("embeddings", [-1, self._config("embedding_length")], ov.Type.f32)
        x, layers = _scaled(x, self._decoder.embedding_scale), self._config("block_count")
        for layer in range(layers):
            name = f"blk.{layer}"
            attended = self._attention(self._input_norm(x, f"{name}.attn_norm"), layer)
            if layer == layers - 1:  # The KV cache is written, so the other rows can be dropped.
                indices = self._input("logits_indices", [-1])
                x, attended = (op.gather(each, indices, _constant(0)) for each in (x, attended))
            attended = self._linear(attended, f"{name}.attn_output")
            x = self._add_residual(x, attended, f"{name}.post_attention_norm")
            transformed = self._mlp(self._input_norm(x, f"{name}.ffn_norm"), name)
            x = self._add_residual(x, transformed, f"{name}.post_ffw_norm")
        lm_head = "output" if "output.weight" in self._weights else "token_embd"
        logits = self._linear(self._rms_norm(x, "output_norm"), lm_head)
        logits = _scaled(logits, 1 / self._decoder.logit_divisor)
        return ov.Model([_as_output(logits)], list(self._inputs.values()))

    def _input(self, name: str, shape: list[int], type: ov.Type = ov.Type.i32) -> Node:
        if name not in self._inputs:
            self._inputs[name] = op.parameter(shape, type, name=name)
            self._inputs[name].output(0).set_names({name})
        return self._inputs[name]

    def _linear(self, x: Node, name: str) -> Node:
        return self._linears(x, {name: ALL_ROWS})[0]

    def _linears(self, x: Node, rows_by_name: dict[str, Rows]) -> list[Node]:
        """Project `x` with several weights, fused into one matrix product for each type."""
        groups, outputs = defaultdict[object, dict[str, Rows]](dict), dict[str, Node]()
        for name, rows in rows_by_name.items():
            has_bias = f"{name}.bias" in self._weights
            groups[self._weights.type_of(f"{name}.weight"), has_bias][name] = rows
        for group in groups.values():
            outputs.update(zip(group, self._fused_linear(x, group), strict=True))
        return [outputs[name] for name in rows_by_name]

    def _fused_linear(self, x: Node, rows_by_name: dict[str, Rows]) -> list[Node]:
        weights, last = self._weights, list(rows_by_name)[-1]
        sizes = [weights.num_rows(f"{name}.weight") for name in rows_by_name]
        padding = 0 if sum(sizes) % 32 else _PADDING_ROWS
        padded = np.pad(np.arange(sizes[-1])[rows_by_name[last]], (0, padding))
        parts = (rows_by_name | {last: padded}).items()
        matrix = weights.matrix({f"{name}.weight": rows for name, rows in parts})
        x = op.matmul(x, matrix, False, True)
        if f"{last}.bias" in weights:
            biases = [weights.vector(f"{name}.bias")[rows] for name, rows in parts]
            x = op.add(x, _constant(np.concatenate(biases)[None]))
        lengths = [*sizes, padding] if padding else sizes
        return list(op.variadic_split(x, _constant(1), _constant(lengths)).outputs()[: len(sizes)])

    def _rms_norm(self, x: Node, name: str) -> Node:
        epsilon = _constant(self._config("attention.layer_norm_rms_epsilon"), "f")
        variance = op.reduce_mean(op.power(x, _constant(2, "f")), _constant([-1]), True)
        rsqrt = op.power(op.sqrt(op.add(variance, epsilon)), _constant(-1, "f"))
        scale = _constant(self._weights.vector(f"{name}.weight"))
        return op.multiply(op.multiply(x, rsqrt), scale)

    def _input_norm(self, x: Node, name: str) -> Node:
        return x if self._decoder.norms_outputs else self._rms_norm(x, name)

    def _add_residual(self, x: Node, output: Node, norm: str) -> Node:
        output = self._rms_norm(output, norm) if self._decoder.norms_outputs else output
        return op.add(x, _scaled(output, self._decoder.residual_scale))

    def _mlp(self, x: Node, name: str) -> Node:
        gate, up = self._linears(x, {f"{name}.ffn_{part}": ALL_ROWS for part in ("gate", "up")})
        return self._linear(op.multiply(op.swish(gate), up), f"{name}.ffn_down")

    def _rope_rows(self, heads: int) -> Rows:
        """Return the order of a query or key weight's rows that has each head in two halves."""
        if not self._decoder.interleaves_rope:
            return ALL_ROWS
        return np.arange(heads * self._head_size).reshape(heads, -1, 2).swapaxes(1, 2).ravel()

    def _norm_and_rope(self, x: Node, name: str, heads: int, layer: int) -> Node:
        size, has_norm = self._head_size, f"{name}_norm.weight" in self._weights
        if has_norm and not self._decoder.norms_each_head:
            x = self._rms_norm(x, f"{name}_norm")
        x = op.reshape(x, _constant([0, heads, 1, size]), True)
        if has_norm and self._decoder.norms_each_head:
            x = self._rms_norm(x, f"{name}_norm")
        if self._decoder.has_rope(layer):
            x = self._rotate(x, "sliding_" if self._decoder.sliding_window(layer) else "")
        return op.reshape(x, _constant([0, heads * size]), True)

    def _rotate(self, x: Node, prefix: str) -> Node:
        size = self._head_size
        first, second = (
            op.slice(x, _constant([start]), _constant([end]), _constant([1]), _constant([3]))
            for start, end in ((0, size // 2), (size // 2, 2**63 - 1))
        )
        rotated = op.concat([op.multiply(second, _constant(-1, "f")), first], -1)
        cos, sin = (
            self._input(prefix + key, [-1, 1, 1, size], ov.Type.f32) for key in ("cos", "sin")
        )
        return op.add(op.multiply(x, cos), op.multiply(rotated, sin))

    def _attention(self, x: Node, layer: int) -> Node:
        size, heads = self._head_size, self._kv_heads
        zero = _constant(0, "i")
        no_ints = _constant([], "i")
        no_floats = _constant([], "f")
        q, k, v = (f"blk.{layer}.attn_{part}" for part in "qkv")
        rows = {q: self._rope_rows(self._heads), k: self._rope_rows(heads), v: ALL_ROWS}
        queries, keys, values = self._linears(x, rows)
        queries = self._norm_and_rope(queries, q, self._heads, layer)
        if self._decoder.temperature_scale:
            queries = op.multiply(queries, self._input("query_scale", [-1, 1], ov.Type.f32))
        # The order and the empty inputs follow OpenVINO's paged_attention_transformation.
        inputs = [
            queries,
            self._norm_and_rope(keys, k, heads, layer),
            values,
            self._input(f"key_cache.{layer}", [-1] * 4, ov.Type.dynamic),
            self._input(f"value_cache.{layer}", [-1] * 4, ov.Type.dynamic),
            *(self._input(name, [-1]) for name in _ATTENTION_METADATA),
            _constant(self._decoder.attention_scale or size**-0.5, "f"),
            _constant(self._decoder.sliding_window(layer), "i"),
            no_floats,  # There is no ALiBi.
            self._input("max_context_len", []),
            # Score output, cache rotation, sparsity, sinks, eviction and biases are all off.
            *(no_ints, no_ints, no_ints, no_floats, no_floats, zero, zero),
            *(_constant(np.zeros([0] * 4), "f"), zero, no_ints, no_ints, no_ints, no_ints),
            *(_constant([], "u1"), no_ints),
        ]
        attention = ov.op._PagedAttentionExtension(list(map(_as_output, inputs)))
        for part in "kv":
            attention.get_rt_info()[f"num_{part}_heads"] = heads
            attention.get_rt_info()[f"{part}_head_size"] = size
        return op.reshape(attention.output(0), _constant([0, self._heads * size]), True)
