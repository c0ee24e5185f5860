"""Loads a generative checkpoint with transformers' own classes. A checkpoint's code never runs."""

from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from modelyard.core.errors import Code, ModelyardError
from modelyard.packaging.dequantize import quantized_with
from modelyard.schemas.quant import DEQUANTIZABLE

# What torch.compile and DistributedDataParallel add to the names of a model's tensors.
_WRAPPERS = r"^(?:(?:_orig_mod|module)\.)+"
# What compiling, activation checkpointing and FSDP add where they wrap a single layer.
_LAYER_WRAPPERS = r"(?<=\.)(?:_(?:orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)\.)+"
_CAUSAL_CLASSES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_UNUSED_TOWERS = ("vision", "visual", "multi_modal", "audio")


def auto_class_for(config: Any) -> Any:
    """Return the class that loads a causal language model, or a multimodal model that has one."""
    if getattr(config, "is_encoder_decoder", False):
        raise _cannot_load(f"{config.model_type} is an encoder-decoder model")
    if config.model_type in _CAUSAL_CLASSES:
        return transformers.AutoModelForCausalLM
    if config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    # The auto classes reach some text models, such as mllama's, only through their parent's config.
    for name in set(config.architectures or ()) & set(_CAUSAL_CLASSES.values()):
        if (model_class := getattr(transformers, name)).config_class is type(config):
            transformers.AutoModelForCausalLM.register(type(config), model_class, exist_ok=True)
            return transformers.AutoModelForCausalLM
    raise _cannot_load(f"{config.model_type} is not a causal language model")


def first_position(model: Any) -> int:
    """RoBERTa's family counts positions from after its padding id, but `generate` counts from 0."""
    embeddings = getattr(model.base_model, "embeddings", None)
    is_offset = hasattr(embeddings, "create_position_ids_from_input_ids")
    return int(model.config.pad_token_id) + 1 if is_offset else 0


def attention_for(config: Any) -> str | None:
    """Fused attention omits the soft-capping of attention logits, as in Gemma 2."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def load_model(folder: Path, dtype: Any, *, with_towers: bool = False) -> Any:
    """Return the model in eval mode. Raise if it has a weight that the checkpoint lacks.

    `with_towers` loads a multimodal model whole, even if its text model can be loaded alone.
    fp8 and MXFP4 weights are dequantized, so no kernel is needed or fetched.
    """
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        auto_class, renamings = auto_class_for(config), {_WRAPPERS: "", _LAYER_WRAPPERS: ""}
        if (method := quantized_with(config.to_dict())) in DEQUANTIZABLE:
            settings = {"quant_method": method, "dequantize": True}
            config.quantization_config = config.get_text_config().quantization_config = settings
            # Under the name that other tools give them, transformers would ignore the scales.
            renamings[r"\.weight_scale$"] = ".weight_scale_inv"
        if (
            with_towers
            and config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        ):
            auto_class = transformers.AutoModelForImageTextToText
        model, report = auto_class.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            trust_remote_code=False,
            weights_only=True,
            attn_implementation=attention_for(config),
            output_loading_info=True,
            key_mapping=renamings,
        )
    except (ValueError, ImportError) as error:
        raise _cannot_load(" ".join(str(error).split()).partition(". ")[0]) from None
    if missing := sorted(
        name for name in report["missing_keys"] if not any(t in name for t in _UNUSED_TOWERS)
    ):
        raise ModelyardError(
            Code.INVALID_CHECKPOINT,
            f"The source checkpoint has no {missing[0]}, "
            "so transformers would initialize it randomly.",
            "Save the model again with save_pretrained.",
        )
    # `save_pretrained` would reverse these renamings, and write the patterns into the names.
    if getattr(model, "_weight_conversions", None):  # Dequantizing removes them all.
        model._weight_conversions = [
            each
            for each in model._weight_conversions
            if not any("_orig_mod" in name or "fsdp" in name for name in each.source_patterns)
        ]
    return model.eval()


def _cannot_load(reason: str) -> ModelyardError:
    return ModelyardError(
        Code.UNSUPPORTED,
        f"transformers cannot load the source checkpoint to generate text: {reason:.300}.",
        "A checkpoint's own code is never run. Wrap the model in a flow, or release a GGUF or an "
        "ONNX file of it without --original.",
    )
