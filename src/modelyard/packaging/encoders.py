"""Detection of encoder checkpoints, and of their task, from their config files."""

from typing import Any

from modelyard.core.errors import Code, ModelyardError
from modelyard.packaging import sentence_transformers
from modelyard.packaging.architectures import ARCHITECTURES
from modelyard.packaging.config import HeadConfig, parse_config
from modelyard.packaging.sources.base import Source
from modelyard.schemas.checkpoint import Shape
from modelyard.schemas.encoding import ENCODING_REVISION, Encoding
from modelyard.schemas.layout import CONFIG
from modelyard.schemas.modules import MODULES

_DEFAULT_MAX_CONTEXT = 2048  # attention memory grows quadratically with the context
_POSITIONS_START_AT_TWO = ("roberta", "xlm-roberta", "camembert", "mpnet")


class _EncoderConfig(HeadConfig):
    model_type: str = ""
    architectures: list[str] | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    pad_token_id: int | None = None
    is_encoder_decoder: bool = False

    @property
    def positions(self) -> int:
        """The number of tokens that the model has position embeddings for."""
        count = self.max_position_embeddings or self.n_positions or 512
        return count - 2 if self.model_type in _POSITIONS_START_AT_TWO else count


def read_encoding(source: Source) -> Encoding | None:
    """Return the encoder's task and settings, or None for a generative model."""
    settings = source.read_json(CONFIG)
    name = str(next(iter(settings.get("architectures") or []), ""))
    has_head = name.endswith(("ForTokenClassification", "ForSequenceClassification"))
    is_base_model = name.endswith("Model") and "LMHead" not in name
    is_decoder = settings.get("model_type") in ARCHITECTURES
    is_for_library = MODULES in source.layout.names or (
        sentence_transformers.is_cross_encoder_without_modules(source, name)
    )
    if not (has_head or is_for_library or (is_base_model and not is_decoder)):
        return None
    config = parse_config(_EncoderConfig, settings, f"config.json in {source.location}")
    if config.is_encoder_decoder:
        raise _unsupported(source, "is an encoder-decoder model")
    if settings.get("auto_map") and not is_decoder:
        raise _unsupported(source, "needs its own Python code")
    if is_for_library:
        fields = sentence_transformers.read_saved_model(source, name, len(config.labels))
        if fields["task"] == "classify":
            fields = _head_settings(name, config, is_decoder) | fields
    else:
        sentence_transformers.refuse_stray_configs(source)
        bare = {"task": "embed", "pooling": ["mean"]}
        fields = _head_settings(name, config, is_decoder) if has_head else bare
    tokenizer_limit = source.optional_json("tokenizer_config.json").get("model_max_length")
    limits = config.positions, fields.get("max_tokens") or tokenizer_limit
    common = {
        "revision": ENCODING_REVISION,
        "max_tokens": min(n for n in limits if isinstance(n, int)),
        "is_decoder": is_decoder,
        "pad_token": config.pad_token_id or 0,
    }
    return parse_config(Encoding, fields | common, source.location)


def count_positions(config: dict[str, Any]) -> int:
    """Return the most tokens that a model with this config can be given."""
    return parse_config(_EncoderConfig, config, CONFIG).positions


def shape_of(source: Source, encoding: Encoding, stored_bytes: int) -> Shape:
    config = source.read_json(CONFIG)
    is_16_bit = "16" in str(config.get("dtype") or config.get("torch_dtype"))
    return Shape(
        architecture=str(config.get("model_type")),
        parameters=stored_bytes // (2 if is_16_bit else 4),
        max_context=encoding.max_tokens,
        usual_context=min(encoding.max_tokens, _DEFAULT_MAX_CONTEXT),
    )


def _head_settings(name: str, config: _EncoderConfig, is_decoder: bool) -> dict[str, Any]:
    labels = config.labels
    if name.endswith("ForTokenClassification"):
        return {"task": "entities", "labels": labels, "activation": "softmax"}
    if len(labels) > 1:
        activations = {"multi_label_classification": "sigmoid", "regression": "none"}
        activation = activations.get(config.problem_type or "", "softmax")
        return {"task": "classify", "labels": config.distinct_labels, "activation": activation}
    # A decoder is a reward model, whose score is its logit.
    return {"task": "rerank", "activation": "none" if is_decoder else "sigmoid"}


def _unsupported(source: Source, reason: str) -> ModelyardError:
    return ModelyardError(
        Code.UNSUPPORTED,
        f"{source.location} {reason}, so it cannot be released as an encoder.",
        "Export it to ONNX and release that file, or wrap it in a flow.",
    )
