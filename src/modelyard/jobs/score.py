"""Score the engine's replies with the source checkpoint, running under transformers."""

from typing import Any

import torch
from jinja2 import TemplateError

from modelyard.core.progress import Progress, keep_alive, subrange
from modelyard.jobs.reference import prepare_transformers
from modelyard.jobs.reference.decoder import ReferenceDecoder
from modelyard.jobs.reference.tokenizers import load_tokenizers
from modelyard.jobs.specs import JobPaths, ScoreJob
from modelyard.packaging.sources.view import CheckpointView, fetch
from modelyard.schemas.generation import Message
from modelyard.schemas.scoring import ScoringRequest, ScoringResult


def run(job: ScoreJob, paths: JobPaths, progress: Progress) -> ScoringResult:
    prepare_transformers()
    view = fetch(job.original, paths.work, paths.open_store(), keep_alive(progress))
    request = job.question
    progress(0, "loading the source checkpoint")
    auto_tokenizer, tokenizer = load_tokenizers(view.folder)
    result = ScoringResult(
        logprobs=[],
        chat_ids=[_chat_ids(tokenizer, chat, request.chat_template) for chat in request.chats],
        text_ids=[tokenizer.encode(text, add_special_tokens=False) for text in request.texts],
        class_ids=[auto_tokenizer.encode(text, add_special_tokens=False) for text in request.texts],
    )
    if not request.samples:
        return result
    eos_id = tokenizer.eos_token_id
    if job.on_gpu and torch.cuda.is_available():
        try:
            _score(ReferenceDecoder(view, "cuda"), view, request, eos_id, result, progress)
            return result.model_copy(update={"device": torch.cuda.get_device_name()})
        except RuntimeError as error:  # such as running out of GPU memory
            print(f"Scoring failed on the GPU; falling back to the CPU: {error!s:.300}", flush=True)
    _score(ReferenceDecoder(view), view, request, eos_id, result, progress)
    return result


def _score(
    reference: ReferenceDecoder,
    view: CheckpointView,
    request: ScoringRequest,
    eos_token_id: int | None,
    result: ScoringResult,
    progress: Progress,
) -> None:
    split = 0.75 if view.base else 1
    result.end_tokens = reference.end_tokens(eos_token_id)
    result.logprobs = reference.score(request.samples, subrange(progress, 0, split))
    if view.base:
        with reference.without_adapter():
            result.base_logprobs = reference.score(request.samples, subrange(progress, split, 1))


def _chat_ids(tokenizer: Any, chat: list[Message], template: str | None) -> list[int] | None:
    try:
        return list(
            tokenizer.apply_chat_template(
                chat, chat_template=template, add_generation_prompt=True, return_dict=False
            )
        )
    except (TemplateError, ValueError, TypeError):
        return None
