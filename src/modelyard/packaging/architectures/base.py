"""The interface that every architecture implements, using only its config.json."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar, NamedTuple

from gguf import GGUFWriter
from pydantic import BaseModel, PositiveInt

from modelyard.core.errors import Code, ModelyardError
from modelyard.packaging.tensor import Floats, LazyTensor
from modelyard.schemas.checkpoint import Shape

LM_HEAD = "lm_head.weight"


class WeightMapping(NamedTuple):
    """The mapping of one checkpoint tensor to its GGUF counterpart.

    A tensor that GGUF splits has a mapping for each part. Each part's `from_gguf` then returns
    the whole tensor with zeros outside that part, so the parts add up to it.
    """

    name: str  # in the GGUF file
    source: str  # the name in the checkpoint
    shape: tuple[int, ...]  # in the checkpoint
    to_gguf: Callable[[LazyTensor], LazyTensor] = lambda tensor: tensor
    from_gguf: Callable[[Floats], Floats] = lambda values: values

    def offset_from_one(self) -> "WeightMapping":
        """Map a norm's weight that the checkpoint stores as an offset from 1."""
        return self._replace(
            to_gguf=lambda tensor: tensor.map(lambda rows: rows + 1),
            from_gguf=lambda values: values - 1,
        )


class Architecture(BaseModel, frozen=True):
    """A model's config. Fields are config.json's keys, with transformers' defaults."""

    gguf_name: ClassVar[str]
    prefix: ClassVar[str] = "model"  # of its tensor names in transformers
    embeddings: ClassVar[str] = "embed_tokens.weight"
    stores_transposed: ClassVar[bool] = False
    supports_untied_head: ClassVar[bool] = True  # whether llama.cpp loads a separate LM head
    supports_tied_head: ClassVar[bool] = True  # whether llama.cpp loads a file with no LM head
    supports_fp8: ClassVar[bool] = True  # whether its layers are only Linear attention and MLPs
    transposes_experts: ClassVar[bool] = False  # whether their shape is (experts, inputs, outputs)
    stores_each_expert: ClassVar[bool] = False  # whether save_pretrained unstacks the experts
    # The ends of tensor names in a checkpoint, each with the name that transformers computes with.
    renamed_on_load: ClassVar[tuple[tuple[str, str], ...]] = ()

    vocab_size: PositiveInt
    tie_word_embeddings: bool = False

    @property
    def class_name(self) -> str:
        """Return the model's class name in transformers and vLLM."""
        return f"{type(self).__name__}ForCausalLM"

    @property
    def gguf_architecture(self) -> str:
        """Return `general.architecture`, which is `gguf_name` unless it depends on the config."""
        return self.gguf_name

    @abstractmethod
    def weights(self) -> Iterator[WeightMapping]:
        """Yield every checkpoint tensor, with the embeddings first and the LM head last."""

    @abstractmethod
    def write_metadata(self, writer: GGUFWriter) -> None:
        """Write the hyperparameters that an engine needs to the GGUF metadata."""

    @abstractmethod
    def shape(self) -> Shape:
        """Return the model's sizes and context limits. Raise if its config is unsupported."""

    def derived_tensors(self) -> dict[str, LazyTensor]:
        """Return the GGUF tensors that are computed from the config, such as RoPE factors."""
        return {}

    def gguf_warnings(self) -> list[str]:
        """Return the known ways in which llama.cpp only approximates this model."""
        return []

    def loaded_name(self, name: str) -> str:
        """Return transformers' name for a tensor in a checkpoint."""
        for stored, loaded in self.renamed_on_load:
            name = name.replace(stored, loaded)
        return name

    def stored_name(self, name: str) -> str:
        """Undo `loaded_name`."""
        for stored, loaded in self.renamed_on_load:
            name = name.replace(loaded, stored)
        return name

    def stored_weights(self) -> list[WeightMapping]:
        """Return the tensors that a checkpoint stores, which excludes a tied LM head."""
        weights = {weight.source: weight for weight in self.weights()}.values()
        return [w for w in weights if w.source != LM_HEAD or not self.tie_word_embeddings]

    def parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.stored_weights())

    def expert_parameters(self) -> int:
        """Return the size of the stacked experts' matrices."""
        experts = (w for w in self.stored_weights() if w.name.endswith("_exps.weight"))
        return sum(math.prod(weight.shape) for weight in experts)


def unsupported(feature: str) -> ModelyardError:
    return ModelyardError(
        Code.UNSUPPORTED,
        f"The checkpoint uses {feature}, which the converter does not support.",
        "Release a GGUF file of the model, with --original to verify it.",
    )
