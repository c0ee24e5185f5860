"""Verifies that prompts get the source checkpoint's token ids, and that end tokens stop replies."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from pydantic import BaseModel

from modelyard.core.errors import ModelyardError
from modelyard.schemas.generation import Message, Options, Sampling
from modelyard.schemas.scoring import ScoringResult
from modelyard.serving.engine_endpoint import EngineEndpoint
from modelyard.serving.prompter import Prompter


def _chat(*turns: tuple[str, str]) -> list[Message]:
    return [{"role": role, "content": content} for role, content in turns]


CHATS = [
    _chat(("user", "Hello!")),
    _chat(("system", "Be brief."), ("user", " What is 2+2?\n")),
    _chat(("user", "Grüße, 你好 🙂"), ("assistant", "Hi.\n\n- a\n  - b"), ("user", "a  12")),
]
TEXTS = [
    "Hello, world! It's 2048.",
    "a  12",
    "- one\n    - two\n\n\tif x:\n        return 1000000",
    "naïve café 你好 🙂",
]


class TemplateProblems(BaseModel):
    """The cached result of checking a release's own chat template."""

    found: list[str]


class TokenFindings(NamedTuple):
    problems: list[str]  # Each fails the check.
    warnings: list[str]
    notes: list[str]


def chat_problems(prompter: Prompter, reference: ScoringResult) -> list[str]:
    found = []
    for chat, expected in zip(CHATS, reference.chat_ids, strict=False):
        served = None
        with suppress(ModelyardError):  # Many templates refuse a system message.
            served = prompter.encode(chat)
        if served != expected:
            found.append(f"A chat {_difference(served, expected)}.")
    if reference.chat_ids and not any(reference.chat_ids):
        found.append("The chat template renders none of the test chats.")
    return found


async def compare(endpoint: EngineEndpoint, reference: ScoringResult) -> TokenFindings:
    problems, warnings = await _problems(endpoint, reference), []
    others: dict[str, Sequence[list[int] | None]] = {
        "The tokenizer class in transformers": reference.class_ids
    }
    try:
        async with endpoint.pool().replica() as replica:
            others["The GGUF file's own tokenizer"] = [await replica.tokenize(t) for t in TEXTS]
    except ModelyardError as error:
        warnings.append(f"The GGUF file's own tokenizer does not work. {error.message}")
    return TokenFindings(problems, warnings, list(_other_tokenizers(others, reference)))


async def _problems(endpoint: EngineEndpoint, reference: ScoringResult) -> list[str]:
    found = await asyncio.to_thread(chat_problems, endpoint.prompter, reference)
    for text, expected in zip(TEXTS, reference.text_ids, strict=True):
        if (served := endpoint.prompter.tokenize(text)) != expected:
            found.append(f"The text {text!r} {_difference(served, expected)}.")
    for id in reference.end_tokens:
        forced = Options(Sampling(max_tokens=3, temperature=0), logit_bias={id: 1000})
        (reply,) = (await endpoint.complete(TEXTS[0], forced)).replies
        if (reply.finish, reply.count, reply.text) != ("stop", 1, ""):
            found.append(f"Generation does not stop on the end token {id}.")
    return found


def _other_tokenizers(
    others: dict[str, Sequence[list[int] | None]], reference: ScoringResult
) -> Iterator[str]:
    for name, ids in others.items():
        pairs = zip(TEXTS, ids, reference.text_ids, strict=False)
        if differing := [text for text, got, own in pairs if got not in (None, own)]:
            yield (
                f"{name} tokenizes {differing[0]!r:.30} differently from tokenizer.json, "
                "which Modelyard uses. That matters only if you use the files elsewhere."
            )


def _difference(served: list[int] | None, expected: list[int] | None) -> str:
    if served is None or expected is None:
        return f"is refused only by the {'served' if served is None else 'original'} template"
    pairs = enumerate(zip(served, expected, strict=False))
    index = next((at for at, (a, b) in pairs if a != b), min(len(served), len(expected)))
    ours, theirs = served[index : index + 4], expected[index : index + 4]
    return f"has the ids {ours} from token {index} on, where the original has {theirs}"
