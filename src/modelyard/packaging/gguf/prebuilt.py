"""The shape, quantization and prompting of a prebuilt GGUF file, read from its header."""

import math
from typing import Annotated, Any

import gguf
from pydantic import Field, NonNegativeInt, TypeAdapter, ValidationError

from modelyard.core.errors import Code, ModelyardError
from modelyard.packaging.gguf.header import Header, TensorInfo
from modelyard.packaging.gguf.pre_tokenizers import find_pre_tokenizer
from modelyard.schemas.artifact import Prompting
from modelyard.schemas.checkpoint import Shape

_REQUIRED_FIELDS = ("context_length", "embedding_length", "block_count")
_SPECIAL_TOKENS = {
    "bos": "bos_token",
    "eos": "eos_token",
    "unknown": "unk_token",
    "padding": "pad_token",
}
_COUNTS = (
    *_REQUIRED_FIELDS,
    *("attention.key_length", "attention.value_length", "attention.sliding_window"),
    *("rope.scaling.original_context_length", "full_attention_interval"),
    *("ssm.inner_size", "ssm.state_size"),
)
# The type of each field that is read here. A key that starts with a dot is the architecture's.
_FIELD_TYPES: dict[str, Any] = {
    **dict.fromkeys(("general.architecture", "tokenizer.ggml.model", "tokenizer.ggml.pre"), str),
    **dict.fromkeys(("tokenizer.chat_template", "tokenizer.chat_template.tool_use"), str),
    **{f".{key}": NonNegativeInt for key in _COUNTS},
    ".attention.head_count": NonNegativeInt | Annotated[list[NonNegativeInt], Field(min_length=1)],
    ".attention.head_count_kv": NonNegativeInt | list[NonNegativeInt],
    "tokenizer.ggml.tokens": list[str],
}
_ADAPTERS = {key: TypeAdapter(kind) for key, kind in _FIELD_TYPES.items()}


def shape_of(headers: list[Header], location: str) -> Shape:
    header = headers[0]
    _require_field_types(header, location)
    tokens = header.fields.get("tokenizer.ggml.tokens")
    is_encoder = header.of_model("pooling_type") or not header.of_model("attention.causal", True)
    if header.of_model("decoder_start_token_id") is not None:
        raise ModelyardError(
            Code.UNSUPPORTED,
            f"The GGUF file in {location} is an encoder-decoder model, which no engine here runs.",
            "Release its source checkpoint as a flow: see Other models in docs/checkpoints.md.",
        )
    if is_encoder or not tokens or not all(map(header.of_model, _REQUIRED_FIELDS)):
        kind = header.fields.get("general.type", "model")
        raise ModelyardError(
            Code.UNSUPPORTED,
            f"The GGUF file in {location} is not a complete generative language model: "
            f"it is a {header.fields.get('general.architecture')} {kind}.",
            "Release the model's main GGUF file.",
        )
    if header.fields.get("split.count", 0) not in (0, len(headers)):
        raise ModelyardError(
            Code.INVALID_CHECKPOINT,
            f"The GGUF model in {location} has {header.fields['split.count']} parts, "
            f"but the file names indicate {len(headers)}.",
            "Name the parts as llama-gguf-split did: NAME-00001-of-0000N.gguf.",
        )
    heads = _max_over_layers(header.of_model("attention.head_count", 0))
    head_size = header.of_model("embedding_length") // max(heads, 1)
    kv_size = sum(
        header.of_model(f"attention.{part}_length", head_size) for part in ("key", "value")
    )
    kv_heads = _total_kv_heads(header, heads)
    context = header.of_model("context_length")
    tensors = [info for part in headers for info in part.tensors]
    long_rope = any(info.name.startswith("rope_factors") for info in tensors)
    unscaled = header.of_model("rope.scaling.original_context_length") if long_rope else None
    return Shape(
        architecture=header.fields["general.architecture"],
        parameters=sum(info.numel for info in tensors),
        vocabulary=len(tokens),
        width=header.of_model("embedding_length"),
        tied=all(info.name != "output.weight" for info in tensors),
        max_context=context,
        usual_context=unscaled or context,
        sliding_window=header.of_model("attention.sliding_window") or None,
        cache_bytes_per_token=max(kv_heads * kv_size * 2, 1),
        state_bytes_per_slot=_recurrent_state_size(header, tensors) * 4,
    )


def quant_of(header: Header) -> str:
    try:
        name = gguf.LlamaFileType(header.fields.get("general.file_type")).name  # type: ignore[arg-type]
    except ValueError:
        return "unknown"
    return name.partition("_")[2].removesuffix("_MOE").lower()


def read_prompting(header: Header) -> Prompting:
    tokens = header.fields["tokenizer.ggml.tokens"]

    def token_id(role: str) -> int | None:
        id = header.fields.get(f"tokenizer.ggml.{role}_token_id")
        return id if isinstance(id, int) and 0 <= id < len(tokens) else None

    special_ids = {name: token_id(role) for role, name in _SPECIAL_TOKENS.items()}
    return Prompting(
        chat_template=header.fields.get("tokenizer.chat_template"),
        tool_chat_template=header.fields.get("tokenizer.chat_template.tool_use"),
        special_tokens={name: tokens[id] for name, id in special_ids.items() if id is not None},
        end_tokens=sorted(
            {id for role in ("eos", "eot", "eom") if (id := token_id(role)) is not None}
        ),
    )


def require_known_tokenizer(header: Header) -> None:
    """Raise unless the tokenizer can be rebuilt exactly from the GGUF file alone."""
    model = header.fields.get("tokenizer.ggml.model")
    pre = header.fields.get("tokenizer.ggml.pre", "default")
    if model != "llama" and not (model == "gpt2" and find_pre_tokenizer(pre)):
        raise ModelyardError(
            Code.UNSUPPORTED,
            f"The GGUF file's tokenizer ({model}, {pre}) cannot be rebuilt from the file.",
            "Pass the source checkpoint with --original, so that its tokenizer is used.",
        )


def _require_field_types(header: Header, location: str) -> None:
    architecture = header.fields.get("general.architecture")
    for pattern, adapter in _ADAPTERS.items():
        key = f"{architecture}{pattern}" if pattern.startswith(".") else pattern
        try:
            if key in header.fields or key == "general.architecture":
                adapter.validate_python(header.fields.get(key), strict=True)
        except ValidationError:
            raise ModelyardError(
                Code.INVALID_CHECKPOINT,
                f"The GGUF file in {location} has no valid {key:.100}.",
                "Download it again, or release the checkpoint that it was made from.",
            ) from None


def _total_kv_heads(header: Header, default: int) -> int:
    """Return the sum of every layer's KV heads, of which a recurrent layer has none."""
    counts = header.of_model("attention.head_count_kv", default)
    if isinstance(counts, list):
        return int(sum(counts))
    # In Qwen3.5, only the last layer of each interval has attention.
    interval = header.of_model("full_attention_interval") or 1
    return int(counts * (header.of_model("block_count") // interval))


def _recurrent_state_size(header: Header, tensors: list[TensorInfo]) -> int:
    """Return the elements that a sequence keeps: each convolution's last inputs, and any SSM."""
    ssm = header.of_model("ssm.inner_size", 0) * header.of_model("ssm.state_size", 0)
    kernels = (
        t for t in tensors if t.name.endswith(("ssm_conv1d.weight", "shortconv.conv.weight"))
    )
    return sum(t.numel - math.prod(t.shape[1:]) + ssm for t in kernels)


def _max_over_layers(value: Any) -> int:
    """Return the maximum of a count that some models give per layer."""
    return int(max(value) if isinstance(value, list) else value)
