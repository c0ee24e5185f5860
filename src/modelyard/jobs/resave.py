"""Packages a model with no converter: transformers loads it, merges any adapter, and saves it."""

from pathlib import Path
from typing import Any

import torch
import transformers

from modelyard.client.folders import read_json
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.progress import Progress
from modelyard.jobs.reference import prepare_transformers
from modelyard.jobs.reference.decoder import load_adapter, load_decoder
from modelyard.packaging import to_safetensors
from modelyard.packaging.adapter import no_effect_error
from modelyard.packaging.sources.view import CheckpointView
from modelyard.schemas.artifact import Contents
from modelyard.schemas.layout import CONFIG

_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_WARNING = (
    "It is not converted, so it has no quantization below 16 bits. On the transformers engine it "
    "has no prefix caching, and a running batch is prefilled again when a request joins it."
)


def resave(view: CheckpointView, quant: str, folder: Path, progress: Progress) -> Contents:
    prepare_transformers()
    progress(0, "loading the checkpoint")
    model = load_decoder(view)
    if view.base:
        progress(0.3, "merging the adapter")
        before = _fingerprint(model)
        model = load_adapter(model, view).merge_and_unload()
        if _fingerprint(model) == before:
            raise no_effect_error()
    for name, weight in model.to(_DTYPES[quant]).named_parameters():
        if not weight.isfinite().all():
            message = f"The tensor {name} holds NaN or infinity as {quant}."
            hint = "Use --quant f32, or release a checkpoint from before training diverged."
            raise ModelyardError(Code.INVALID_CHECKPOINT, message, hint)
    progress(0.6, "saving")
    model.generation_config = transformers.GenerationConfig()  # Requests set their own sampling.
    model.save_pretrained(folder, max_shard_size="10TB")
    config, parameters = read_json(folder / CONFIG), model.num_parameters()
    contents = to_safetensors.write_support_files(view, folder, config, quant, parameters)
    return contents.model_copy(update={"format_name": "transformers", "warnings": [_WARNING]})


def _fingerprint(model: Any) -> list[float]:
    """Return each weight's sum, which any merged update changes."""
    return sorted(float(weight.detach().sum(dtype=torch.float64)) for weight in model.parameters())
