"""The models that this engine supports, and its precision settings (tunings).

Anything that the graph does not implement is rejected, because silently ignoring a tensor or a
metadata key would produce plausible but wrong text.
"""

import re
from importlib.util import find_spec
from pathlib import Path

from gguf import GGMLQuantizationType as Type

from modelyard.core import machine
from modelyard.core.errors import Code, ModelyardError
from modelyard.engines.openvino.architectures import ARCHITECTURES, decoder_of
from modelyard.packaging.gguf.header import Header, read_header
from modelyard.schemas.calibration import MIXED_QUANTS

# By default, OpenVINO uses bfloat16 where it can, with 8-bit activations and an 8-bit KV cache.
# On AMD's Zen 4 that combination produces wrong tokens, so every tuning sets all three.
_BASE_CONFIG = {
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "32",
    "KV_CACHE_PRECISION": "f16",
}
TUNINGS = {
    "": _BASE_CONFIG,
    "8-bit-cache": _BASE_CONFIG | {"KV_CACHE_PRECISION": "u8"},
    # This one computes reference logits, and is not a candidate in the engine benchmark.
    "exact": _BASE_CONFIG | {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"},
    "bfloat16": {
        "INFERENCE_PRECISION_HINT": "bf16",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
        "KV_CACHE_PRECISION": "bf16",
    },
}

_WEIGHT_TYPES = (Type.F32, Type.F16, Type.BF16, Type.Q8_0, Type.Q5_0, Type.Q4_0)
# What a block of 32 weights gains when it is loaded: a float32 scale, and a byte for a 5-bit code.
_ADDED_BYTES_PER_BLOCK = {Type.Q8_0: 2, Type.Q5_0: 14, Type.Q4_0: 2}
_TENSOR_NAMES = re.compile(
    r"(token_embd|output|output_norm|rope_freqs)\.weight"
    r"|blk\.\d+\.attn_(q|k)_norm\.weight"
    r"|blk\.\d+\.(attn_(q|k|v|output)|ffn_(gate|up|down))\.(weight|bias)"
)
_INPUT_NORMS = re.compile(r"blk\.\d+\.(attn|ffn)_norm\.weight")
_OUTPUT_NORMS = re.compile(r"blk\.\d+\.post_(attention|ffw)_norm\.weight")
_MODEL_KEYS = re.compile(
    r"(context|embedding|feed_forward)_length|block_count|vocab_size"
    r"|attention\.(head_count|head_count_kv|key_length|value_length|layer_norm_rms_epsilon)"
    r"|rope\.(freq_base|dimension_count)"
    r"|rope\.scaling\.(type|factor|original_context_length|attn_factor|finetuned)"
)


def tunings() -> list[str]:
    """Return the tunings worth benchmarking on this CPU. bfloat16 beats int8 only with AMX."""
    has_amx = "amx_bf16" in machine.cpu_flags()
    return ["", "8-bit-cache", "bfloat16"] if has_amx else ["", "8-bit-cache"]


def require_runnable(file: Path) -> None:
    with file.open("rb") as stream:
        require_supported(read_header(stream, file.name))


def require_supported(header: Header) -> None:
    """Raise UNSUPPORTED, with the reason, unless this engine can run the GGUF model here."""
    if not find_spec("openvino"):
        raise _unsupported("is installed only on x86-64")
    if reason := _unsupported_reason(header):
        raise _unsupported(reason)


def require_quant(quant: str) -> None:
    quants = [type.name.lower() for type in _WEIGHT_TYPES]
    if quant not in (*quants, *MIXED_QUANTS):
        raise _unsupported(f"does not run {quant} weights, but only {', '.join(quants)}")


def _unsupported(reason: str) -> ModelyardError:
    message = f"The openvino engine {reason}."
    return ModelyardError(Code.UNSUPPORTED, message, "Use --engine auto or llamacpp.")


def added_bytes(header: Header) -> int:
    """Return how much larger the weights are in a replica's memory than in their file."""
    return sum(_ADDED_BYTES_PER_BLOCK.get(t.type, 0) * t.numel // 32 for t in header.tensors)


def head_size(header: Header) -> int:
    default = header.of_model("embedding_length") // header.of_model("attention.head_count")
    return int(header.of_model("attention.key_length", default))


def _unsupported_reason(header: Header) -> str | None:
    if (architecture := header.fields.get("general.architecture")) not in ARCHITECTURES:
        return f"does not run {architecture} models"
    if header.fields.get("split.count", 1) > 1:
        return "does not support split GGUF files"
    decoder = decoder_of(header)
    for key in header.fields:
        namespace, _, name = key.partition(".")
        if namespace == architecture and not (
            _MODEL_KEYS.fullmatch(name) or name in decoder.own_keys
        ):
            return f"does not support the metadata key {key}"
    norms = _OUTPUT_NORMS if decoder.norms_outputs else _INPUT_NORMS
    for tensor in header.tensors:
        if not (_TENSOR_NAMES.fullmatch(tensor.name) or norms.fullmatch(tensor.name)):
            return f"does not support the tensor {tensor.name}"
        if tensor.type not in _WEIGHT_TYPES:
            return f"does not run {tensor.type.name.lower()} weights"
    if (scaling := header.of_model("rope.scaling.type", "none")) not in ("none", "linear", "yarn"):
        return f"does not support {scaling} RoPE scaling"
    if not isinstance(header.of_model("attention.head_count"), int):
        return "needs the same number of attention heads in every layer"
    size = head_size(header)
    sizes = {header.of_model(k, size) for k in ("rope.dimension_count", "attention.value_length")}
    if sizes != {size} or size % 16:
        return "needs equal key, value and rotary sizes that are a multiple of 16"
    return decoder.unsupported_reason()
