"""Reads a model's config on standard input, and writes its `Shape` or an error as JSON."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from modelyard.core.errors import Code, ModelyardError
from modelyard.engines.transformers.loading import auto_class_for, first_position
from modelyard.schemas.checkpoint import Shape
from modelyard.schemas.layout import CONFIG

_UNSTATED_CONTEXT = 8192  # Recurrent and ALiBi models have no limit of their own.
_NO_KV_CACHE = ("linear_attention", "mamba", "conv", "recurrent", "mlp", "moe")  # Layer types.
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "context_length")


def shape_of(settings: dict[str, Any]) -> Shape:
    """Build the model with no weights, which also shows that transformers accepts its config."""
    model_type = str(settings.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        raise ModelyardError(
            Code.UNSUPPORTED,
            f"transformers {transformers.__version__} has no architecture {model_type:.80}, "
            "and a checkpoint's own code is never run.",
            "Release a GGUF file of the model, or wrap it in a flow.",
        )
    try:
        with TemporaryDirectory() as folder:  # Only a file's encoding of infinity is decoded.
            Path(folder, CONFIG).write_text(json.dumps(settings), encoding="utf-8")
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            model = auto_class_for(config).from_config(config, trust_remote_code=False)
    except ModelyardError:
        raise
    except Exception as error:
        message = (
            f"transformers cannot build this {model_type}: {' '.join(str(error).split()):.300}"
        )
        hint = "Check its config.json, and install any package that it names."
        raise ModelyardError(Code.INVALID_CHECKPOINT, message, hint) from None
    text = config.get_text_config(decoder=True)
    width, heads = _size(text, "hidden_size"), _size(text, "num_attention_heads")
    kv_heads = _size(text, "num_key_value_heads") or heads
    kv_width = kv_heads * (_size(text, "head_dim") or width // (heads or 1))
    context = (_size(text, *_CONTEXT_KEYS) or _UNSTATED_CONTEXT) - first_position(model)
    return Shape(
        architecture=model_type,
        parameters=sum(weight.numel() for weight in model.parameters()),
        vocabulary=_size(text, "vocab_size"),
        width=width,
        attention_heads=heads,
        kv_heads=kv_heads,
        max_context=context,
        usual_context=context,
        sliding_window=_size(text, "sliding_window") or None,
        # This counts every window as full attention, with a key and a value of 2 bytes each.
        cache_bytes_per_token=max(4 * _attention_layers(text) * kv_width, 1),
        state_bytes_per_slot=4 * sum(map(_recurrent_state_size, model.modules())),
    )


def _attention_layers(config: Any) -> int:
    types = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    return max(_size(config, "num_hidden_layers") - sum(t in _NO_KV_CACHE for t in types), 0)


def _recurrent_state_size(module: Any) -> int:
    """Return the elements that a sequence keeps in a Mamba, DeltaNet or convolution layer."""
    convolutions = [child for child in module.children() if isinstance(child, torch.nn.Conv1d)]
    inputs = sum(int(c.weight.numel()) for c in convolutions if c.groups == c.in_channels)
    if not inputs:
        return 0
    mamba = _size(module, "intermediate_size") * _size(module, "ssm_state_size")
    heads, head_size = _size(module, "num_v_heads", "num_heads"), _size(module, "head_dim")
    keys, values = (_size(module, name) or head_size for name in ("head_k_dim", "head_v_dim"))
    return inputs + (mamba or heads * keys * values)


def _size(config: Any, *keys: str) -> int:
    """Return the first of these keys that is a positive integer, or else 0.

    A key that varies by layer gives its largest value.
    """
    layers = list(config.per_layer_config) if getattr(config, "is_heterogeneous", 0) else [config]
    for key in keys:
        values = (getattr(layer, key, None) for layer in layers)
        if sizes := [value for value in values if isinstance(value, int) and value > 0]:
            return max(sizes)
    return 0


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    try:
        print(json.dumps({"shape": shape_of(json.load(sys.stdin)).model_dump()}))
    except ModelyardError as error:
        print(json.dumps({"error": error.to_json()}))
