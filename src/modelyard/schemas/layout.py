"""Selecting the files that a checkpoint needs, for both the client and the server."""

import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.text import json_object
from modelyard.schemas.checkpoint import Form
from modelyard.schemas.modules import (
    MODEL_CONFIG,
    MODULE_WEIGHTS,
    MODULES,
    TRANSFORMER_CONFIGS,
    parse_modules,
)

CONFIG = "config.json"
PREPROCESSOR_CONFIG, PROCESSOR_CONFIG = "preprocessor_config.json", "processor_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# These are in transformers' order of preference.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_TOKENIZER_FILES = (
    ("tokenizer.json",),
    ("tokenizer.model",),
    ("vocab.json", "merges.txt"),
    ("vocab.txt",),
    ("spm.model",),
    ("sentencepiece.bpe.model",),
)
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_OPTIONAL_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    TOOL_TEMPLATE,
    "generation_config.json",
    # The rest belong to sentence-transformers.
    MODULES,
    *TRANSFORMER_CONFIGS,
    MODEL_CONFIG,
    "1_Pooling/config.json",
)
_GGUF_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


class Layout(NamedTuple):
    form: Form
    names: list[str]


def find_layout(
    where: str,
    names: Collection[str],
    read: Callable[[str], bytes],
    *,
    file: str | None = None,
    quant: str | None = None,
) -> Layout:
    """Return the form of the checkpoint whose files are `names`, and the files that it needs.

    `where` names the checkpoint in errors. `file` is a single file that the user named, and
    `quant` selects among several GGUF files.
    """

    def read_json(name: str) -> dict[str, Any]:
        return json_object(read(name), f"{name} in {where}")

    if file and is_flow(file):
        return Layout("flow", [file])
    if file and is_onnx(file):
        return _onnx_layout(where, names, file)
    if file:
        return Layout("gguf", _gguf_files(where, names, file))
    has_weights = CONFIG in names and any(name in names for name in WEIGHTS)
    if ADAPTER_CONFIG in names and not (has_weights and set(ADAPTER_WEIGHTS).isdisjoint(names)):
        return Layout("adapter", _adapter_files(where, names, read_json) + _support_files(names))
    if has_weights:
        needed = [CONFIG, *_weight_files(where, names, read_json), *_support_files(names)]
        needed += _image_processor_files(names, read_json)
        return Layout("weights", list(dict.fromkeys(needed + _module_files(where, names, read))))
    if any(is_gguf(name) for name in names):
        return Layout("gguf", _gguf_files(where, names, _pick_gguf(where, names, quant)))
    if len(graphs := sorted(filter(is_onnx, names))) == 1:
        return _onnx_layout(where, names, graphs[0])
    if graphs:
        message = f"{where} contains these ONNX models: {', '.join(graphs):.300}."
        raise ModelyardError(Code.INVALID_SPEC, message, f"Select one as {where}/{graphs[0]}.")
    if MODULES in names and (first := parse_modules(read(MODULES), where)[0]).path:
        raise ModelyardError(
            Code.UNSUPPORTED,
            f"{where} keeps its first module, {first.type:.200}, in the folder {first.path}.",
            "If it is a Transformer, load and save the model with a current sentence-transformers.",
        )
    if CONFIG in names:
        raise ModelyardError(
            Code.INVALID_CHECKPOINT,
            f"{where} has no weights: none of {', '.join(WEIGHTS)}.",
            "Save the model with save_pretrained; shards need their index file.",
        )
    raise ModelyardError(
        Code.INVALID_CHECKPOINT,
        f"{where} holds no checkpoint: no {CONFIG}, {ADAPTER_CONFIG}, GGUF or ONNX file.",
        "Give the folder that save_pretrained wrote.",
    )


def is_image_classifier(config: dict[str, Any]) -> bool:
    return "ForImageClassification" in str(config.get("architectures"))


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_onnx(name: str) -> bool:
    return name.lower().endswith(".onnx")


def is_flow(name: str) -> bool:
    return name.lower().endswith(".py")


def is_single_file_model(name: str) -> bool:
    return is_gguf(name) or is_onnx(name) or is_flow(name)


def is_pickled(name: str) -> bool:
    return name.endswith((".bin", ".pt", ".pth"))


def is_weights(name: str) -> bool:
    """Return whether a checkpoint's file contains tensors, and so may be large."""
    return not name.endswith((".json", ".jinja", ".txt", ".model"))


def is_tokenizer(name: str) -> bool:
    return any(name in files for files in _TOKENIZER_FILES)


def has_tokenizer(names: Collection[str]) -> bool:
    return bool(_tokenizer_files(names))


def latest_trainer_checkpoint(names: Collection[str]) -> str | None:
    """Return a Trainer output folder's latest `checkpoint-N`, unless it has a final model."""
    if any(name in names for name in (*WEIGHTS, *ADAPTER_WEIGHTS)):
        return None
    steps = [name for name in names if re.fullmatch(r"checkpoint-\d+", name)]
    return max(steps, key=lambda name: int(name.partition("-")[2]), default=None)


def _tokenizer_files(names: Collection[str]) -> tuple[str, ...]:
    return next((files for files in _TOKENIZER_FILES if all(name in names for name in files)), ())


def _support_files(names: Collection[str]) -> list[str]:
    return [*_tokenizer_files(names), *(name for name in _OPTIONAL_FILES if name in names)]


def _module_files(where: str, names: Collection[str], read: Callable[[str], bytes]) -> list[str]:
    """Return the config and the weights of each sentence-transformers module that has a folder."""
    modules = parse_modules(read(MODULES), where) if MODULES in names else []
    found = []
    for module in modules:
        for choices in ((CONFIG,), MODULE_WEIGHTS) if module.path else ():
            found += [file for file in map(module.file, choices) if file in names][:1]
    return found


def _image_processor_files(
    names: Collection[str], read_json: Callable[[str], dict[str, Any]]
) -> list[str]:
    """A multimodal model has these files too, but its text model does not need them."""
    found = [name for name in (PREPROCESSOR_CONFIG, PROCESSOR_CONFIG) if name in names]
    return found if found and is_image_classifier(read_json(CONFIG)) else []


def _weight_files(
    where: str, names: Collection[str], read_json: Callable[[str], dict[str, Any]]
) -> list[str]:
    entry = next(name for name in WEIGHTS if name in names)
    if not entry.endswith(".json"):
        return [entry]
    weight_map = read_json(entry).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelyardError(
            Code.INVALID_CHECKPOINT, f"{entry} in {where} has no weight_map.", "Save it again."
        )
    shards = sorted({str(shard) for shard in weight_map.values()})
    _require_files(where, names, shards, f"{entry} lists")
    return [entry, *shards]


def _adapter_files(
    where: str, names: Collection[str], read_json: Callable[[str], dict[str, Any]]
) -> list[str]:
    if "adapters.safetensors" in names or "lora_parameters" in read_json(ADAPTER_CONFIG):
        raise ModelyardError(
            Code.UNSUPPORTED,
            f"{where} is an MLX adapter, and only PEFT adapters are supported.",
            "Merge it with `mlx_lm.fuse --dequantize`, and release the resulting folder.",
        )
    weights = next((name for name in ADAPTER_WEIGHTS if name in names), ADAPTER_WEIGHTS[0])
    _require_files(where, names, [weights], "an adapter needs")
    return [ADAPTER_CONFIG, weights]


def _onnx_layout(where: str, names: Collection[str], file: str) -> Layout:
    """Return an ONNX model's layout, with its external data under either usual name."""
    _require_files(where, names, [file], "the source names")
    return Layout("onnx", [file, *(n for n in (f"{file}.data", f"{file}_data") if n in names)])


def _pick_gguf(where: str, names: Collection[str], quant: str | None) -> str:
    models = sorted(
        {_gguf_shards(name)[0] for name in names if is_gguf(name) and "mmproj" not in name.lower()}
    )
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(quant or '')}(?![a-z0-9_])", re.IGNORECASE)
    chosen = (
        [name for name in models if pattern.search(name)] if quant and len(models) > 1 else models
    )
    if len(chosen) != 1:
        raise ModelyardError(
            Code.INVALID_SPEC,
            f"{where} contains these GGUF models: {', '.join(models) or 'none'}.",
            f"Pick one with --quant, or give it as {where}/FILE.gguf.",
        )
    return chosen[0]


def _gguf_shards(file: str) -> list[str]:
    """Return the names of all shards of the GGUF model that `file` belongs to."""
    if not (split := _GGUF_SHARD.fullmatch(file)):
        return [file]
    stem, _, total, suffix = split.groups()
    return [f"{stem}-{part:05}-of-{total}{suffix}" for part in range(1, max(int(total), 1) + 1)]


def _gguf_files(where: str, names: Collection[str], file: str) -> list[str]:
    shards = _gguf_shards(file)
    _require_files(where, names, shards, "the GGUF model needs")
    return shards


def _require_files(where: str, names: Collection[str], needed: list[str], needed_by: str) -> None:
    if missing := [name for name in needed if name not in names]:
        raise ModelyardError(
            Code.INVALID_CHECKPOINT,
            f"{where} lacks {', '.join(missing[:5])}, which {needed_by}.",
            "Copy or download the missing files, and release it again.",
        )
