"""GPT-2: learned position embeddings, LayerNorm, and Conv1D weights that are stored transposed."""

from collections.abc import Iterator

from gguf import GGUFWriter
from pydantic import Field, PositiveFloat, PositiveInt

from modelyard.packaging.architectures.base import LM_HEAD, Architecture, WeightMapping, unsupported
from modelyard.packaging.tensor import transposed
from modelyard.schemas.checkpoint import Shape


class GPT2(Architecture, frozen=True):
    gguf_name = "gpt2"
    prefix = "transformer"
    embeddings = "wte.weight"
    stores_transposed = True
    supports_fp8 = False

    vocab_size: PositiveInt = 50_257
    tie_word_embeddings: bool = True
    n_embd: PositiveInt = 768
    n_inner: PositiveInt | None = None
    n_layer: int = Field(12, gt=0, le=512)
    n_head: PositiveInt = 12
    n_positions: PositiveInt = 1024
    layer_norm_epsilon: PositiveFloat = 1e-5
    activation_function: str = "gelu_new"
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False

    @property
    def intermediate_size(self) -> int:
        return self.n_inner or 4 * self.n_embd

    @property
    def class_name(self) -> str:
        return "GPT2LMHeadModel"

    def weights(self) -> Iterator[WeightMapping]:
        width = self.n_embd
        yield WeightMapping("token_embd.weight", self.embeddings, (self.vocab_size, width))
        yield WeightMapping("position_embd.weight", "wpe.weight", (self.n_positions, width))
        for index in range(self.n_layer):
            block, layer = f"blk.{index}", f"h.{index}"
            yield from self._norm(f"{block}.attn_norm", f"{layer}.ln_1")
            yield from _linear(f"{block}.attn_qkv", f"{layer}.attn.c_attn", width, 3 * width)
            yield from _linear(f"{block}.attn_output", f"{layer}.attn.c_proj", width, width)
            yield from self._norm(f"{block}.ffn_norm", f"{layer}.ln_2")
            yield from _linear(
                f"{block}.ffn_up", f"{layer}.mlp.c_fc", width, self.intermediate_size
            )
            yield from _linear(
                f"{block}.ffn_down", f"{layer}.mlp.c_proj", self.intermediate_size, width
            )
        yield from self._norm("output_norm", "ln_f")
        yield WeightMapping("output.weight", LM_HEAD, (self.vocab_size, width))

    def write_metadata(self, writer: GGUFWriter) -> None:
        writer.add_context_length(self.n_positions)
        writer.add_embedding_length(self.n_embd)
        writer.add_feed_forward_length(self.intermediate_size)
        writer.add_block_count(self.n_layer)
        writer.add_head_count(self.n_head)
        writer.add_layer_norm_eps(self.layer_norm_epsilon)

    def shape(self) -> Shape:
        if not self.activation_function.startswith("gelu"):
            raise unsupported(f"the activation {self.activation_function}")
        if self.scale_attn_by_inverse_layer_idx or not self.scale_attn_weights:
            raise unsupported("a non-standard attention scale")
        return Shape(
            architecture="gpt2",
            parameters=self.parameters(),
            vocabulary=self.vocab_size,
            width=self.n_embd,
            tied=self.tie_word_embeddings,
            max_context=self.n_positions,
            usual_context=self.n_positions,
            cache_bytes_per_token=self.n_layer * self.n_embd * 4,
            supports_fp8=self.supports_fp8,
            attention_heads=self.n_head,
            kv_heads=self.n_head,
        )

    def _norm(self, name: str, source: str) -> Iterator[WeightMapping]:
        for part in ("weight", "bias"):
            yield WeightMapping(f"{name}.{part}", f"{source}.{part}", (self.n_embd,))


def _linear(name: str, source: str, inputs: int, outputs: int) -> Iterator[WeightMapping]:
    yield WeightMapping(
        f"{name}.weight", f"{source}.weight", (inputs, outputs), transposed, lambda values: values.T
    )
    yield WeightMapping(f"{name}.bias", f"{source}.bias", (outputs,))
