"""Loading a checkpoint's tensors by name, and validating a decoder's against its config."""

import re
from collections import Counter
from pathlib import Path

from modelyard.client.folders import read_json
from modelyard.core.errors import Code, ModelyardError
from modelyard.packaging import lora
from modelyard.packaging.adapter import Adapter
from modelyard.packaging.architectures import architecture_of
from modelyard.packaging.architectures.base import LM_HEAD, WeightMapping, unsupported
from modelyard.packaging.architectures.multimodal import tower_of
from modelyard.packaging.dequantize import dequantize
from modelyard.packaging.experts import stack_experts
from modelyard.packaging.safetensors import non_float_error, open_safetensors
from modelyard.packaging.sources.view import CheckpointView
from modelyard.packaging.tensor import MXFP4, LazyTensor
from modelyard.schemas.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, WEIGHTS, is_pickled

_WRAPPERS = re.compile(r"^((module|base_model|language_model|model|transformer)\.)+")
# These wrap single layers too, so they can appear anywhere in a name.
_LAYER_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def open_weights(folder: Path) -> dict[str, LazyTensor]:
    """Return the tensors by name. fp8 and MXFP4 ones are dequantized as they are read."""
    tensors = {strip_wrappers(name): tensor for name, tensor in _open_as_stored(folder).items()}
    return dequantize(tensors, read_json(folder / CONFIG) if (folder / CONFIG).exists() else {})


def is_saved_from_multimodal(folder: Path) -> bool:
    """Return whether the tensors are named as parts of a multimodal model's text model."""
    return any("language_model." in name for name in _open_as_stored(folder))


def _open_as_stored(folder: Path) -> dict[str, LazyTensor]:
    entry = next(folder / name for name in (*WEIGHTS, *ADAPTER_WEIGHTS) if (folder / name).exists())
    if entry.suffix != ".json":
        return _open_file(entry)
    # Follow the index, because a shard can contain a stale copy of another shard's tensor.
    index = read_json(entry)["weight_map"]
    return {
        name: tensor
        for shard in sorted(set(index.values()))
        for name, tensor in _open_file(folder / shard).items()
        if index.get(name, shard) == shard
    }


def strip_wrappers(name: str) -> str:
    """Strip the prefixes that wrappers such as DDP, PEFT and torch.compile add to a name."""
    return _WRAPPERS.sub("", _LAYER_WRAPPERS.sub("", name))


def _open_file(file: Path) -> dict[str, LazyTensor]:
    if not is_pickled(file.name):
        return open_safetensors(file)
    from modelyard.packaging.pickled import open_pickled  # imports torch

    return open_pickled(file)


class CheckedWeights:
    """A decoder's tensors, with any adapter merged, validated against its config.

    Values are read lazily. An LM head that equals the embeddings is omitted.
    """

    def __init__(self, view: CheckpointView) -> None:
        architecture = architecture_of(read_json(view.folder / CONFIG), "the checkpoint")
        self.warnings: list[str] = []
        stored = open_weights(view.base or view.folder)
        tensors = {architecture.loaded_name(name): tensor for name, tensor in stored.items()}
        embedding = tensors.get(architecture.embeddings) or tensors.get(LM_HEAD)
        if architecture.tie_word_embeddings and embedding:
            tensors = {architecture.embeddings: embedding, LM_HEAD: embedding, **tensors}
        if view.base and embedding:
            adapter = Adapter.parse(read_json(view.folder / ADAPTER_CONFIG), "the checkpoint")
            tensors = lora.merge(tensors, self._text_part(view.folder), adapter, architecture)
            vocab_size = tensors[architecture.embeddings].shape[0]  # grows if tokens were added
            architecture = architecture.model_copy(update={"vocab_size": vocab_size})
        self.architecture, tensors = architecture, stack_experts(tensors)
        self.tensors = {
            weight: _require_tensor(weight, tensors) for weight in architecture.weights()
        }
        embeddings, *_, output = self.tensors
        if architecture.supports_tied_head and self.tensors[output].equals(
            self.tensors[embeddings]
        ):
            del self.tensors[output]
        elif not architecture.supports_untied_head:
            raise unsupported("an LM head that is not tied to its embeddings")

    def _text_part(self, folder: Path) -> dict[str, LazyTensor]:
        """Return an adapter's tensors, without those for a vision or audio tower."""
        tensors = open_weights(folder)
        text = {name: tensor for name, tensor in tensors.items() if not tower_of(name)}
        if towers := sorted({tower for name in tensors if (tower := tower_of(name))}):
            self.warnings.append(
                f"The adapter's changes to {' and '.join(towers)} were left out, "
                "because only the text model is released."
            )
        return text

    @property
    def lossless_quant(self) -> str:
        """Return the most common stored dtype, as a quantization name."""
        dtypes = Counter(tensor.dtype for tensor in self.tensors.values() if tensor.dtype != MXFP4)
        dtype = dtypes.most_common(1)[0][0].lower()
        return dtype if dtype in ("f16", "bf16") else "f32"


def _require_tensor(weight: WeightMapping, tensors: dict[str, LazyTensor]) -> LazyTensor:
    tensor = tensors.get(weight.source)
    if tensor is None or tensor.shape != weight.shape:
        found = f"has the shape {tensor.shape}" if tensor else "is missing"
        raise ModelyardError(
            Code.INVALID_CHECKPOINT,
            f"The tensor {weight.source} {found}, but {CONFIG} requires the shape {weight.shape}.",
            "Check that the config and the weights belong to the same model and are complete.",
        )
    if tensor.dtype == "U8":  # Bytes can be read, but only as scales or packed blocks.
        raise non_float_error(weight.source, tensor.dtype)
    return tensor
