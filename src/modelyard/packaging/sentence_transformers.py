"""Reads the configs that sentence-transformers saves, as that library would, without importing it.

Each setting that changes outputs is either put into the `Encoding` or refused by name. Classes
are matched against the fixed lists here, so a checkpoint that passes can be given to the library.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from modelyard.core.errors import Code, ModelyardError
from modelyard.packaging.config import parse_config
from modelyard.packaging.sources.base import Source
from modelyard.packaging.tokenizer_config import read_chat_template
from modelyard.schemas.encoding import (
    BUILT_IN_PROMPTS,
    ChatInput,
    DenseActivation,
    OutputLayer,
    Pooling,
)
from modelyard.schemas.generation import is_reserved_variable
from modelyard.schemas.layout import CONFIG
from modelyard.schemas.modules import (
    MODEL_CONFIG,
    MODULE_WEIGHTS,
    MODULES,
    TRANSFORMER_CONFIGS,
    ListedModule,
    parse_modules,
)

M = TypeVar("M", bound=BaseModel)

_MAX_PROMPTS = 256  # The fidelity check runs each one.
_EMBEDDING, _SCORES = "sentence_embedding", "scores"
# A module's class, in any of the packages that have held it.
_MODULE_CLASS = re.compile(
    r"sentence_transformers\.(?:models|(?:base|sentence_transformer|cross_encoder)\.modules)"
    r"(?:\.\w+)?\.(Transformer|Pooling|Dense|LayerNorm|Dropout|Normalize|LogitScore)"
)
_ACTIVATION_CLASS = re.compile(r"torch\.nn\.(?:modules\.(?:activation\.|linear\.)?)?(\w+)")
_SCORE_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid", "Tanh": "tanh"}
# For each of the Transformer module's tasks: the output that it reads, and its name for it.
_TRANSFORMER_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", _SCORES),
    "text-generation": ("logits", "causal_logits"),
}
# These are in the order in which older configs concatenate them.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_POOLINGS: dict[str, Pooling] = {
    "cls": "cls",
    "max": "max",
    "mean": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len",
    "lasttoken": "last",
}
_READS_CONTENT_PARTS = re.compile(r"""content\[0\]|\.type|["']type["']|message\.content\[""")
_TOKENIZER_ARGUMENTS = ("padding", "truncation", "max_length", "return_tensors", "restore_suffix")


class _ModelConfig(BaseModel):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = Field({}, max_length=_MAX_PROMPTS)
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None


class _OlderCrossEncoderConfig(BaseModel):
    """The keys that cross-encoders have in config.json: since version 4, and before it."""

    sentence_transformers: dict[str, str | None] = {}
    sbert_ce_default_activation_function: str | None = None


class _Modality(BaseModel):
    method: str
    method_output_name: Any
    format: str = "auto"


class _TransformerConfig(BaseModel):
    transformer_task: str = "feature-extraction"
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    modality_config: dict[str, _Modality] = {}
    module_output_name: str | None = None
    processing_kwargs: dict[str, dict[str, Any]] = {}
    unpad_inputs: bool | None = None  # This changes only the speed.


class _PoolingConfig(BaseModel):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True
    embedding_dimension: int | None = None
    word_embedding_dimension: int | None = None


class _LayerConfig(BaseModel):
    """The config of a module that follows pooling. Each has only some of these keys."""

    module_input_name: str = _EMBEDDING
    module_output_name: str | None = None
    in_features: PositiveInt | None = None
    out_features: PositiveInt | None = None
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    dimension: PositiveInt | None = None
    dropout: float = 0


class _LogitScoreConfig(BaseModel):
    true_token_id: NonNegativeInt
    false_token_id: NonNegativeInt | None = None
    module_input_name: str = "causal_logits"


def is_cross_encoder_without_modules(source: Source, architecture: str) -> bool:
    """Return whether a checkpoint is meant for `CrossEncoder`, although it lists no modules."""
    if architecture.endswith("ForSequenceClassification"):
        is_marked = source.read_json(CONFIG).keys() & _OlderCrossEncoderConfig.model_fields
        return bool(is_marked) or _template_roles(source) >= {"query", "document"}
    # A chat model's template may read these roles as well as the user's.
    return architecture.endswith("ForCausalLM") and _template_roles(source) == {"query", "document"}


def refuse_stray_configs(source: Source) -> None:
    """Raise if a checkpoint without modules.json has configs that only take effect with it."""
    for name in (MODEL_CONFIG, *TRANSFORMER_CONFIGS, "1_Pooling/config.json"):
        if name in source.layout.names:
            raise ModelyardError(
                Code.INVALID_CHECKPOINT,
                f"{source.location} has no {MODULES}, so its {name} would be ignored.",
                f"Restore {MODULES}, or save the model again with sentence-transformers.",
            )


def read_saved_model(source: Source, architecture: str, labels: int) -> dict[str, Any]:
    """Return the fields of the model's `Encoding`. `labels` is the size of its head, if any."""
    if MODULES in source.layout.names:
        model = parse_config(_ModelConfig, source.optional_json(MODEL_CONFIG), MODEL_CONFIG)
        if model.model_type not in ("SentenceTransformer", "CrossEncoder"):
            raise _unsupported(source, f"is a {model.model_type:.80} model")
        transformer, fields = _read_modules(source, model.model_type)
    else:
        refuse_stray_configs(source)
        model = _ModelConfig(model_type="CrossEncoder")
        transformer, fields = _default_modules(source, architecture)
    fields |= _read_input_settings(source, transformer) | _read_prompts(source, model)
    fields["library"] = model.model_type
    if model.model_type == "SentenceTransformer":
        return fields | {"task": "embed", "truncate_dim": model.truncate_dim}
    activation = _score_activation(source, model)
    if transformer.transformer_task != "sequence-classification" or labels == 1:
        return fields | {"task": "rerank", "activation": activation or "sigmoid"}
    # The library scores only pairs, and a classifier takes single texts, so transformers runs it.
    if fields.get("chat") or any(fields["prompts"].values()) or activation == "tanh":
        raise _unsupported(source, "has several labels, and a chat template, a prompt or a Tanh")
    fields |= {"task": "classify", "library": None, "prompts": {}}
    return fields | ({"activation": activation} if activation == "sigmoid" else {})


def _default_modules(
    source: Source, architecture: str
) -> tuple[_TransformerConfig, dict[str, Any]]:
    """Return what `CrossEncoder` assumes of a checkpoint that lists no modules."""
    is_causal = architecture.endswith("ForCausalLM")
    config = _TransformerConfig(
        transformer_task="text-generation" if is_causal else "sequence-classification"
    )
    if read_chat_template(source):
        config.modality_config = {
            "message": _Modality(method="forward", method_output_name="logits")
        }
    return config, {"score_tokens": ["yes", "no"]} if is_causal else {}


def _read_modules(source: Source, model_type: str) -> tuple[_TransformerConfig, dict[str, Any]]:
    modules = parse_modules(source.read(MODULES), source.location)
    classes = [_class_of(source, module) for module in modules]
    if classes[0] != "Transformer" or modules[0].path:
        raise _unsupported(source, "does not start with a Transformer module in its top folder")
    name = next((name for name in TRANSFORMER_CONFIGS if source.optional_json(name)), None)
    transformer = _read_config(source, _TransformerConfig, name) if name else _TransformerConfig()
    _require_usual_outputs(source, transformer)
    match transformer.transformer_task, classes[1:], model_type:
        case "sequence-classification", [], "CrossEncoder":
            return transformer, {}
        case "text-generation", ["LogitScore"], "CrossEncoder":
            score = _read_config(source, _LogitScoreConfig, modules[1].file(CONFIG))
            if score.module_input_name != "causal_logits":
                raise _unsupported(source, "sets module_input_name in its LogitScore module")
            tokens = (score.true_token_id, score.false_token_id)
            return transformer, {"score_tokens": [id for id in tokens if id is not None]}
        case "feature-extraction", ["Pooling", *rest], _ if set(rest).isdisjoint(
            ("Transformer", "Pooling", "LogitScore")
        ):
            output = _SCORES if model_type == "CrossEncoder" else _EMBEDDING
            layers = _read_layers(source, list(zip(rest, modules[2:], strict=True)), output)
            return transformer, _read_pooling(source, modules[1]) | layers
    task = transformer.transformer_task
    raise _unsupported(
        source, f"is a {model_type} for {task} with the modules {', '.join(classes)}"
    )


def _class_of(source: Source, module: ListedModule) -> str:
    if not (known := _MODULE_CLASS.fullmatch(module.type)):
        raise _unsupported(source, f"has a module of the class {module.type:.200}")
    return known[1]


def _require_usual_outputs(source: Source, config: _TransformerConfig) -> None:
    if config.transformer_task not in _TRANSFORMER_OUTPUTS:
        raise _unsupported(source, f"has the transformer_task {config.transformer_task:.80}")
    output, name = _TRANSFORMER_OUTPUTS[config.transformer_task]
    if config.module_output_name not in (None, name):
        raise _unsupported(source, f"has the module_output_name {config.module_output_name:.80}")
    for modality, call in config.modality_config.items():
        is_usual = call.method == "forward" and call.method_output_name in (output, [output])
        if modality not in ("text", "message") or not is_usual:
            raise _unsupported(source, f"has an unsupported modality_config for {modality:.80}")


def _read_input_settings(source: Source, config: _TransformerConfig) -> dict[str, Any]:
    tokenizer = source.optional_json("tokenizer_config.json")
    if tokenizer.get("truncation_side") == "left":
        raise _unsupported(source, "sets truncation_side to left")
    processing = {group: dict(keys) for group, keys in config.processing_kwargs.items()}
    max_tokens = processing.get("text", {}).pop("max_length", None) or config.max_seq_length
    variables = processing.pop("chat_template", {})
    add_generation_prompt = bool(variables.pop("add_generation_prompt", False))
    unknown = [f"{group}.{key}" for group, keys in processing.items() for key in keys]
    unknown += [
        f"chat_template.{key}"
        for key in variables
        if key in _TOKENIZER_ARGUMENTS or is_reserved_variable(key)
    ]
    if unknown:
        raise _unsupported(source, f"sets processing_kwargs.{unknown[0]:.80}")
    fields = {"lower_case": config.do_lower_case, "max_tokens": max_tokens}
    if not (message := config.modality_config.get("message")):
        return fields
    chat = ChatInput(
        content_as_parts=message.format == "structured"
        or (
            message.format == "auto"
            and bool(_READS_CONTENT_PARTS.search(read_chat_template(source)))
        ),
        add_generation_prompt=add_generation_prompt,
        variables=variables,
    )
    return fields | {"chat": chat}


def _read_prompts(source: Source, model: _ModelConfig) -> dict[str, Any]:
    built_in = BUILT_IN_PROMPTS if model.model_type == "SentenceTransformer" else {}
    prompts = {name: text or "" for name, text in model.prompts.items()}
    default = model.default_prompt_name
    if default is not None and default not in built_in | prompts:
        raise ModelyardError(
            Code.INVALID_CHECKPOINT,
            f"The default_prompt_name of {source.location}, {default!r:.80}, names no prompt.",
            f"Correct it in {MODEL_CONFIG}.",
        )
    return {
        "prompts": {name: text for name, text in prompts.items() if text or name not in built_in},
        "prefix": "" if default is None else prompts.get(default, ""),
    }


def _read_pooling(source: Source, module: ListedModule) -> dict[str, Any]:
    name = module.file(CONFIG)
    config, flags = (
        _read_config(source, _PoolingConfig, name, _POOLING_FLAGS),
        source.read_json(name),
    )
    modes = config.pooling_mode or [mode for key, mode in _POOLING_FLAGS.items() if flags.get(key)]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if unknown := [mode for mode in modes if mode not in _POOLINGS]:
        raise _unsupported(source, f"has the pooling mode {unknown[0]:.80}")
    return {"pooling": [_POOLINGS[mode] for mode in modes], "pool_prompt": config.include_prompt}


def _read_layers(
    source: Source, modules: list[tuple[str, ListedModule]], output: str
) -> dict[str, Any]:
    """Read the modules after pooling. They must form one chain, which ends in `output`."""
    layers, feature, width = list[OutputLayer](), _EMBEDDING, None
    for kind, module in modules:
        name = module.file(CONFIG)
        has_config = kind in ("Dense", "LayerNorm") or (module.path and name in source.layout.names)
        config = _read_config(source, _LayerConfig, name) if has_config else _LayerConfig()
        if config.module_input_name != feature:
            raise _unsupported(source, f"has a module_input_name other than {feature} in {name}")
        feature, width = config.module_output_name or feature, config.out_features or width
        if kind in ("Dense", "LayerNorm"):
            layers.append(_layer_with_weights(source, kind, module, config))
        elif kind == "Normalize":
            layers.append(OutputLayer(kind="Normalize"))
    if feature != output:
        raise _unsupported(source, f"ends with the module_output_name {feature:.80}, not {output}")
    if output == _SCORES and width != 1:
        raise _unsupported(source, "gives several scores from a Dense module")
    normalize = bool(layers) and layers[-1].kind == "Normalize"
    return {"layers": layers[:-1] if normalize else layers, "normalize": normalize}


def _layer_with_weights(
    source: Source, kind: str, module: ListedModule, config: _LayerConfig
) -> OutputLayer:
    if not any(module.file(name) in source.layout.names for name in MODULE_WEIGHTS):
        raise _missing(source, module.file(MODULE_WEIGHTS[0]))
    fields: dict[str, Any] = {"kind": kind, "folder": module.path}
    if kind == "Dense":
        known = get_args(DenseActivation)
        fields |= {
            "activation": _activation(
                source, "activation_function", config.activation_function, known
            ),
            "in_features": config.in_features,
            "out_features": config.out_features,
            "bias": config.bias,
            "residual": config.use_residual,
        }
    else:
        fields |= {"in_features": config.dimension, "out_features": config.dimension}
    return parse_config(OutputLayer, fields, module.file(CONFIG))


def _score_activation(source: Source, model: _ModelConfig) -> str | None:
    """Return a cross-encoder's activation, from the newest of the places where it is saved."""
    older = parse_config(_OlderCrossEncoderConfig, source.read_json(CONFIG), CONFIG)
    name = model.activation_fn or older.sentence_transformers.get(
        "activation_fn", older.sbert_ce_default_activation_function
    )
    if name is None:
        return None
    return _SCORE_ACTIVATIONS[_activation(source, "activation_fn", name, _SCORE_ACTIVATIONS)]


def _activation(source: Source, key: str, name: str, known: Collection[str]) -> str:
    match = _ACTIVATION_CLASS.fullmatch(name)
    if not match or match[1] not in known:
        raise _unsupported(source, f"has the {key} {name:.200} (not torch's {', '.join(known)})")
    return match[1]


def _read_config(source: Source, model: type[M], name: str, also: Collection[str] = ()) -> M:
    """Read a module's config, and refuse any key with a value that `model` has no field for."""
    if name not in source.layout.names:
        raise _missing(source, name)
    config: Mapping[str, Any] = source.read_json(name)
    for key, value in config.items():
        if key not in model.model_fields and key not in also and value not in (None, {}):
            raise _unsupported(source, f"sets {key:.80} in {name}")
    return parse_config(model, dict(config), f"{name} in {source.location}")


def _template_roles(source: Source) -> set[str]:
    """Return which of the roles query, document and user the chat template names."""
    return set(re.findall(r"""["'](query|document|user)["']""", read_chat_template(source)))


def _missing(source: Source, name: str) -> ModelyardError:
    return ModelyardError(
        Code.INVALID_CHECKPOINT,
        f"{source.location} lacks {name}, which a module in {MODULES} needs.",
        "Copy or download the missing file, and release it again.",
    )


def _unsupported(source: Source, reason: str) -> ModelyardError:
    return ModelyardError(
        Code.UNSUPPORTED,
        f"{source.location} {reason}, so it cannot be served as sentence-transformers runs it.",
        "Save it without that, or export it to ONNX and release that file, or wrap it in a flow.",
    )
