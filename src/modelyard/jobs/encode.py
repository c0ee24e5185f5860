"""Compute reference outputs with the source encoder, one text at a time.

A sentence-transformers model runs under that library, and any other under transformers.
"""

from typing import Any

import numpy as np
import torch

from modelyard.core.progress import Meter, Progress, keep_alive
from modelyard.jobs.reference.encoder import load_encoder, uses_token_types
from modelyard.jobs.reference.tokenizers import load_tokenizers
from modelyard.jobs.specs import EncodeJob, JobPaths
from modelyard.packaging.sources.view import fetch
from modelyard.schemas.encoding import Encoding
from modelyard.schemas.scoring import EncoderOutputs

# Implemented independently of the exported graph's pooling, so that a bug in either one shows.
_POOLINGS: dict[str, Any] = {
    "cls": lambda tokens: tokens[0],
    "last": lambda tokens: tokens[-1],
    "max": lambda tokens: tokens.max(0),
    "mean": lambda tokens: tokens.mean(0),
    "mean_sqrt_len": lambda tokens: tokens.sum(0) / np.sqrt(len(tokens)),
}


def run(job: EncodeJob, paths: JobPaths, progress: Progress) -> EncoderOutputs:
    view = fetch(job.original, paths.work, paths.open_store(), keep_alive(progress))
    meter = Meter(progress, len(job.texts), "running the source checkpoint")
    if job.encoding.library:
        from modelyard.jobs.reference import sentence_transformers  # slow to import

        return sentence_transformers.encode(view.folder, job, paths.open_store().checksums, meter)
    model = load_encoder(view.folder, job.encoding)
    _, tokenizer = load_tokenizers(view.folder)
    if job.encoding.is_decoder:
        model.config.pad_token_id = None  # a single text has no padding, even if it ends with pad
    result = EncoderOutputs()
    for texts in job.texts:
        inputs = _tokenize(tokenizer, texts, job.encoding, token_types=uses_token_types(model))
        with torch.inference_mode():
            output = model(**{name: torch.tensor([ids]) for name, ids in inputs.items()})[0][0]
        result.ids.append(inputs["input_ids"])
        result.outputs.append(_pool_and_normalize(output.numpy(), job.encoding).ravel().tolist())
        meter.advance(1)
    return result


def _tokenize(tokenizer: Any, texts: list[str], encoding: Encoding, *, token_types: bool) -> Any:
    if encoding.task == "rerank" and encoding.is_decoder and tokenizer.chat_template:
        roles = zip(("user", "assistant"), texts, strict=True)
        chat = [{"role": role, "content": text} for role, text in roles]
        return {"input_ids": tokenizer.apply_chat_template(chat, return_dict=False)}
    texts = [encoding.prefix + text for text in texts]
    texts = [text.lower() if encoding.lower_case else text for text in texts]
    return tokenizer(*texts, return_token_type_ids=token_types)


def _pool_and_normalize(output: Any, encoding: Encoding) -> Any:
    if encoding.pooling:
        output = np.concatenate([_POOLINGS[mode](output) for mode in encoding.pooling])
    return output / np.linalg.norm(output) if encoding.normalize else output
