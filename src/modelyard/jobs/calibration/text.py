"""The calibration text: prompts, each continued by the source model to one common length."""

from typing import Any, NamedTuple

import torch
from jinja2 import TemplateError

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.progress import Progress
from modelyard.schemas.generation import Prompt

_MAX_TOKEN_NORM = 2  # times the median
# Some chat templates state today's date, which would change the weights from day to day.
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format | replace('%Y', '2026') | replace('%m', '01')"
    " | replace('%d', '15') | replace('%B', 'January') | replace('%b', 'Jan') }}{% endmacro %}"
)


class CalibrationText(NamedTuple):
    ids: torch.Tensor  # (sequences, length), with no padding
    is_sampled: torch.Tensor  # False for the tokens of a prompt


def encode_prompts(
    tokenizer: Any, prompts: list[Prompt], count: int, length: int
) -> list[list[int]]:
    """Return the first tokens of `count` sequences, chosen evenly from the prompts.

    A prompt of more than `length` tokens is split, and too few prompts are repeated.
    """
    pieces = []
    for prompt in _spread(prompts, count):
        ids = _encode(tokenizer, prompt)
        start = ids[:1] if ids[:1] == [tokenizer.bos_token_id] else []  # Every piece needs it.
        step = length - len(start)
        pieces += [(*start, *ids[at : at + step]) for at in range(len(start), len(ids), step)]
    if not pieces:
        raise ModelyardError(
            Code.INVALID_SPEC, "The calibration prompts are empty.", "Give some text, or none."
        )
    pieces = _spread(list(dict.fromkeys(pieces)), count)  # A long system prompt would repeat.
    return [list(pieces[index % len(pieces)]) for index in range(count)]


def continue_prompts(
    model: Any, starts: list[list[int]], length: int, device: str, progress: Progress
) -> CalibrationText:
    """Sample at temperature 1, with a fixed seed, and go on past end tokens.

    All sequences advance together, and one that is still inside its prompt ignores its sample.
    So there is no padding, which recurrent layers would read.
    """
    ids = torch.tensor([start + [-1] * (length - len(start)) for start in starts], device=device)
    is_sampled, generator = ids < 0, torch.Generator(device).manual_seed(0)
    cached, kv_cache = 0, None
    for position in range(min(map(len, starts)), length):
        new = ids[:, cached:position]
        output = model(input_ids=new, cache=kv_cache, use_cache=True, logits_to_keep=1)
        cached, kv_cache = position, output.cache
        cumulative = require_finite(output.logits[:, -1]).softmax(-1).cumsum(-1)
        draws = torch.rand(len(ids), 1, generator=generator, device=device) * cumulative[:, -1:]
        sampled = torch.searchsorted(cumulative, draws)[:, 0]
        ids[:, position] = sampled.where(is_sampled[:, position], ids[:, position])
        progress(position / length, "generating calibration text")
    return CalibrationText(ids, is_sampled)


def token_weights(tokens: torch.Tensor) -> torch.Tensor:
    """Return a factor for each row of activations, which limits its norm.

    A sequence's first token has massive activations. It must count, but not drown out the others.
    """
    norms = tokens.norm(dim=1, keepdim=True)
    return (_MAX_TOKEN_NORM * norms.median() / norms).nan_to_num_(1).clamp_(max=1)


def require_finite(values: torch.Tensor) -> torch.Tensor:
    if not values.isfinite().all():
        raise ModelyardError(
            Code.INVALID_CHECKPOINT,
            "The source checkpoint produces NaN or infinity on the calibration text.",
            "Training diverged or overflowed; release an earlier checkpoint.",
        )
    return values


def _encode(tokenizer: Any, prompt: Prompt) -> list[int]:
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    try:
        template = _FIXED_DATE + tokenizer.get_chat_template()
        ids = tokenizer.apply_chat_template(
            chat, chat_template=template, add_generation_prompt=True, return_dict=False
        )
    except (TemplateError, ValueError, TypeError):  # There is no template, or it refuses the chat.
        ids = tokenizer.encode("\n".join(message["content"] for message in chat))
    return list(ids)


def _spread(items: list[Any], count: int) -> list[Any]:
    """Return at most `count` items, evenly spaced."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
