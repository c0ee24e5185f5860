"""A source encoder under transformers, in float32."""

from pathlib import Path
from typing import Any

import torch
import transformers

from modelyard.core.errors import Code, ModelyardError
from modelyard.jobs.reference import prepare_transformers
from modelyard.schemas.encoding import Encoding

_AUTO_CLASSES = {
    "entities": "AutoModelForTokenClassification",
    "classify_image": "AutoModelForImageClassification",
}


def load_encoder(folder: Path, encoding: Encoding) -> Any:
    prepare_transformers()
    auto_class = getattr(transformers, _auto_class(encoding))
    try:
        model, report = auto_class.from_pretrained(
            folder,
            dtype=torch.float32,
            trust_remote_code=False,
            weights_only=True,
            attn_implementation="eager",
            output_loading_info=True,
        )
    except (ValueError, RuntimeError) as error:
        raise ModelyardError(
            Code.INVALID_CHECKPOINT,
            f"transformers cannot load the checkpoint: {str(error).partition('. ')[0]:.300}.",
            "Check that the config and the weights belong to the same model.",
        ) from None
    # Embedding models are often saved without the pooler, which they never use.
    unused = ("pooler.",) if encoding.pooling else ()
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
        message = (
            f"The checkpoint has no {missing[0]}, so transformers would initialize it randomly."
        )
        raise ModelyardError(Code.INVALID_CHECKPOINT, message, "Save it again, with its head.")
    for name, weight in model.named_parameters():
        if not weight.isfinite().all():
            message = f"The tensor {name} contains NaN or infinity."
            raise ModelyardError(Code.INVALID_CHECKPOINT, message, "Release an earlier checkpoint.")
    model.config.use_cache = False
    return model.eval()


def _auto_class(encoding: Encoding) -> str:
    if encoding.pooling:
        return "AutoModel"
    if encoding.score_tokens:
        return "AutoModelForCausalLM"
    return _AUTO_CLASSES.get(encoding.task, "AutoModelForSequenceClassification")


def uses_token_types(model: Any) -> bool:
    return bool(getattr(model.config, "type_vocab_size", 0) > 1)
