"""Packaging a checkpoint for vLLM: a safetensors folder with no code, loadable by transformers."""

import json
from pathlib import Path
from typing import Any

from modelyard.client.folders import read_json
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.files import copy
from modelyard.core.progress import Meter, Progress
from modelyard.packaging.architectures.base import LM_HEAD
from modelyard.packaging.architectures.multimodal import text_config_of
from modelyard.packaging.config import without_code_references
from modelyard.packaging.dequantize import without_quantization
from modelyard.packaging.experts import unstack_experts
from modelyard.packaging.formats import FORMATS
from modelyard.packaging.safetensors_writer import SafetensorsEntry, write_safetensors
from modelyard.packaging.sources.view import CheckpointView
from modelyard.packaging.tokenizer import load_prompting, load_tokenizer, save_prompting
from modelyard.packaging.weights import CheckedWeights
from modelyard.schemas.artifact import Contents
from modelyard.schemas.checkpoint import Shape
from modelyard.schemas.layout import CONFIG, WEIGHTS

_WEIGHTS_FILE, _INDEX_FILE = WEIGHTS[:2]
_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
# Per-channel weight scales and dynamic per-token activation scales need no calibration data.
_FP8_CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": _FLOAT8 | {"strategy": "channel", "dynamic": False},
            "input_activations": _FLOAT8 | {"strategy": "token", "dynamic": True},
        }
    },
}


def convert(view: CheckpointView, quant: str, folder: Path, progress: Progress) -> Contents:
    weights, config = CheckedWeights(view), read_json(view.folder / CONFIG)
    architecture = weights.architecture
    tensors = {architecture.stored_name(w.source): tensor for w, tensor in weights.tensors.items()}
    if architecture.stores_each_expert:
        tensors = unstack_experts(tensors)
    FORMATS["safetensors"].require_writable(architecture.shape(), quant)
    entries = [
        SafetensorsEntry(
            name if name == LM_HEAD else f"{architecture.prefix}.{name}",
            tensor,
            quant == "fp8" and name.startswith("layers.") and len(tensor.shape) == 2,
        )
        for name, tensor in tensors.items()
    ]
    write_safetensors(folder / _WEIGHTS_FILE, entries, progress)
    config = text_config_of(without_quantization(config)) | {
        "architectures": [architecture.class_name],
        "vocab_size": architecture.vocab_size,
        "tie_word_embeddings": LM_HEAD not in tensors,
        **dict.fromkeys(("dtype", "torch_dtype"), "bfloat16"),
        **({"quantization_config": _FP8_CONFIG} if quant == "fp8" else {}),
    }
    contents = write_support_files(
        view, folder, config, quant, sum(entry.tensor.size for entry in entries)
    )
    return contents.model_copy(update={"warnings": weights.warnings})


def adopt(
    view: CheckpointView, method: str, shape: Shape, folder: Path, progress: Progress
) -> Contents:
    """Package weights that are already quantized, by copying them unchanged."""
    if nested := next(view.folder.glob("*/*.safetensors"), None):
        message = f"The quantized weights {nested.relative_to(view.folder)} are in a subfolder."
        raise ModelyardError(Code.UNSUPPORTED, message, f"Save them beside {CONFIG}.")
    files = [*view.folder.glob("*.safetensors"), *view.folder.glob(_INDEX_FILE)]
    meter = Meter(progress, sum(file.stat().st_size for file in files), "copying")
    for file in files:
        copy(file, folder / file.name, meter.advance)
    return write_support_files(
        view, folder, read_json(view.folder / CONFIG), method, shape.parameters
    )


def write_support_files(
    view: CheckpointView, folder: Path, config: dict[str, Any], quant: str, parameters: int
) -> Contents:
    tokenizer = load_tokenizer(view.folder)
    text_config = config.get("text_config") or config
    vocab_size = text_config.get("vocab_size") or tokenizer.get_vocab_size()
    prompting = load_prompting(view.folder, tokenizer, vocab_size)
    end_tokens = [tokenizer.id_to_token(id) for id in prompting.end_tokens]
    save_prompting(folder, tokenizer, prompting)
    settings = {
        CONFIG: without_code_references(config),
        # From the tokenizer, vLLM needs only the EOS token, to end structured outputs.
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": prompting.special_tokens.get("eos_token") or next(iter(end_tokens), None),
        },
    }
    for name, values in settings.items():
        (folder / name).write_text(json.dumps(values, indent=2), encoding="utf-8")
    weights = sorted(folder.glob("*.safetensors"))
    weight_bytes = sum(file.stat().st_size for file in weights)
    return Contents(
        task="chat" if prompting.chat_template else "completion",
        weights=weights[0].name,
        quant=quant,
        bytes=weight_bytes,
        bits_per_weight=round(8 * weight_bytes / parameters, 2),
    )
