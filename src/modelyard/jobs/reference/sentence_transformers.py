"""A source checkpoint under sentence-transformers, in float32.

The library reads the checkpoint's configs itself, so a setting that Modelyard misreads shows as
a difference.
"""

from pathlib import Path
from typing import Any

import sentence_transformers
import torch

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.progress import Meter
from modelyard.jobs.reference import prepare_transformers
from modelyard.jobs.specs import EncodeJob
from modelyard.packaging.encoders import count_positions, read_encoding
from modelyard.packaging.sources.local import FolderSource
from modelyard.packaging.weights import open_weights
from modelyard.schemas.layout import CONFIG, is_pickled
from modelyard.schemas.scoring import EncoderOutputs
from modelyard.storage.checksums import Checksums

_TEXTS_FOR_EACH_PROMPT = 2


def encode(folder: Path, job: EncodeJob, checksums: Checksums, meter: Meter) -> EncoderOutputs:
    """Run each text with the default prompt, and the first few with each named prompt."""
    source = FolderSource(folder, None, checksums)
    # The library imports the classes that the configs name. This raises for any unlisted one.
    saved = read_encoding(source)
    # The library truncates at its own limit, unless the model or the release needs a lower one.
    limit = count_positions(source.read_json(CONFIG))
    if saved and job.encoding.max_tokens < saved.max_tokens:
        limit = job.encoding.max_tokens
    for name in filter(is_pickled, source.layout.names):
        open_weights((folder / name).parent)  # This raises for anything but tensors.
    try:
        model = _load(folder, str(job.encoding.library))
        model.max_seq_length = min(model.max_seq_length, limit)
        result = _run(model, job.texts, None, meter)
        first = job.texts[:_TEXTS_FOR_EACH_PROMPT]
        result.by_prompt = {name: _run(model, first, name) for name in model.prompts}
    except (ValueError, RuntimeError, TypeError, ImportError, OSError) as error:
        cause = " ".join(str(error).split()).partition(". ")[0]
        raise ModelyardError(
            Code.INVALID_CHECKPOINT,
            f"sentence-transformers cannot run the checkpoint: {cause:.300}.",
            f"Check that it runs under version {sentence_transformers.__version__}.",
        ) from None
    return result


def _load(folder: Path, library: str) -> Any:
    prepare_transformers()
    model = getattr(sentence_transformers, library)(
        str(folder),
        device="cpu",
        local_files_only=True,
        trust_remote_code=False,
        model_kwargs={"dtype": torch.float32, "weights_only": True, "attn_implementation": "eager"},
    )
    # One text at a time needs no padding, and a tokenizer may have no token for it.
    model[0].processing_kwargs.setdefault("text", {})["padding"] = False
    return model


def _run(
    model: Any, inputs: list[list[str]], prompt_name: str | None, meter: Meter | None = None
) -> EncoderOutputs:
    options = {"prompt_name": prompt_name, "show_progress_bar": False}
    features: dict[str, Any] = {}  # the token ids, and a cross-encoder's logits
    result = EncoderOutputs()
    with model.register_forward_hook(lambda _, __, outputs: features.update(outputs)):
        for texts in inputs:
            if isinstance(model, sentence_transformers.CrossEncoder):
                result.scores += model.predict([tuple(texts)], **options).ravel().tolist()
                result.outputs.append(features["scores"].ravel().tolist())
            else:
                result.outputs.append(model.encode(texts, **options).ravel().tolist())
            result.ids.append(features["input_ids"][0].tolist())
            if meter:
                meter.advance(1)
    return result
