"""Refusal of the checkpoints that no model kind serves, from config.json alone."""

import re
from typing import Any

from modelyard.core.errors import Code, ModelyardError

_GENERATIVE_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_AUDIO_KEYS = ("num_mel_bins", "conv_dim", "sampling_rate", "input_feat_per_channel")
_IMAGE_KEYS = ("image_size", "num_channels", "backbone", "backbone_config", "pretrained_cfg")


def require_text_model(config: dict[str, Any], location: str, *, has_tokenizer: bool) -> None:
    """Raise if the model works on audio, images or other data, and is not an image classifier."""
    saved_as, text_config = _saved_class(config), config.get("text_config")
    if saved_as.endswith("ForCausalLM") or "ForImageClassification" in saved_as:
        return
    if any(key in config for key in _AUDIO_KEYS):
        raise _cannot_serve(config, location, "an audio model")
    if not (has_tokenizer or text_config or "vocab_size" in config):
        is_vision = any(key in config for key in _IMAGE_KEYS)
        raise _cannot_serve(config, location, "a vision model" if is_vision else "not a text model")
    # transformers gives this suffix to the text towers of CLIP, SigLIP, CLAP and the like.
    text_type = text_config.get("model_type") if isinstance(text_config, dict) else None
    if str(text_type).endswith("_text_model") and not saved_as.endswith(_GENERATIVE_SUFFIXES):
        raise _cannot_serve(config, location, "a model that matches text with images or audio")


def require_generative(config: dict[str, Any], location: str) -> None:
    """Raise if the checkpoint was saved as something other than a causal language model."""
    if config.get("is_encoder_decoder"):
        raise _cannot_serve(config, location, "an encoder-decoder model")
    saved_as = _saved_class(config)
    if re.search("For[A-Z]", saved_as) and not saved_as.endswith(_GENERATIVE_SUFFIXES):
        what = "a model that does not generate text, and has no classification head"
        raise _cannot_serve(config, location, what)


def _saved_class(config: dict[str, Any]) -> str:
    classes = config.get("architectures")
    return str(classes[0]) if classes and isinstance(classes, list) else ""


def _cannot_serve(config: dict[str, Any], location: str, what: str) -> ModelyardError:
    name = _saved_class(config) or config.get("model_type")
    subject = f"{location} ({name!s:.100})" if name else location
    return ModelyardError(
        Code.UNSUPPORTED,
        f"{subject} is {what}, so it cannot be released as a checkpoint.",
        "Release it as a flow: a Python file whose predict(requests) calls the model. "
        "docs/checkpoints.md has an example, under Other models.",
    )
