"""An encoder release. Its replica maps token ids to raw outputs, and the rest happens here.

A request takes three steps. A `prepare_` method tokenizes it, `execute` runs the rows on a
replica, and the request's class renders the results.
"""

import base64
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.lanes import run_in_lane
from modelyard.schemas.encoding import ENCODING_FILE, MAX_CHARACTERS, EncoderRow, Encoding
from modelyard.schemas.generation import Message
from modelyard.schemas.launch import Launch
from modelyard.serving.entities import Entity, extract_entities
from modelyard.serving.pool import ReplicaPool
from modelyard.serving.rows import EncoderTokenizer, FittedRow
from modelyard.storage.artifacts import read_part

T = TypeVar("T")
Floats = NDArray[np.float32]

# Larger requests are processed off the event loop.
_MAX_INLINE_CHARACTERS, _MAX_INLINE_TEXTS = 4_000, 64


class Results(NamedTuple, Generic[T]):
    items: list[T]  # one for each text
    tokens: int
    cut: list[bool]  # whether each text was truncated


class PreparedRows(NamedTuple, Generic[T]):
    """A preprocessed request: the rows to run, and the function from their outputs to results."""

    rows: list[Any]  # empty if the results need no model
    postprocess: Callable[[list[Floats]], Awaitable[Results[T]]]


class BaseEncoderEndpoint(ABC):
    """What encoders of text and of images share. Every input is a string."""

    def __init__(self, launch: Launch, pool: Callable[[], ReplicaPool], folder: Path) -> None:
        self.launch, self.pool = launch, pool
        self.encoding = Encoding.model_validate_json(read_part(folder, ENCODING_FILE))

    @abstractmethod
    async def prepare_inputs(self, inputs: Sequence[str], /) -> PreparedRows[Floats]:
        """Turn each input into a row, without calling a replica. Raise if one is unusable."""

    @abstractmethod
    async def run(self, rows: Sequence[Any]) -> list[Floats]:
        """Return each row's raw output, flattened."""

    async def read(self, inputs: Sequence[str]) -> Results[Floats]:
        """Return each input's embedding, or its score for each label."""
        return await self.execute(await self.prepare_inputs(inputs))

    async def execute(self, prepared: PreparedRows[T]) -> Results[T]:
        return await prepared.postprocess(await self.run(prepared.rows) if prepared.rows else [])

    def activated(self, output: Floats) -> Floats:
        """Apply the model's activation function, and raise if the output is not finite."""
        if not np.isfinite(output).all():
            message = "The model's output for one of these inputs is not a number."
            raise ModelyardError(Code.INVALID_REQUEST, message, "Leave that input out.")
        if self.encoding.activation == "softmax":
            weights: Floats = np.exp(output - output.max(-1, keepdims=True))
            return np.asarray(weights / weights.sum(-1, keepdims=True))
        if self.encoding.activation == "sigmoid":
            return np.asarray(np.exp(-np.logaddexp(0, -output)))
        return np.tanh(output) if self.encoding.activation == "tanh" else output

    async def _predict(self, rows: Sequence[Any], tokens: int) -> list[Floats]:
        """Call a replica, and retry once if it dies. `tokens` extends the stall timeout."""
        predict = partial(self.pool().predict, rows, tokens, may_retry=False)
        try:
            return decode_outputs(await predict())
        except ModelyardError as error:
            if not error.is_a(Code.ENGINE_FAILED):
                raise
        return decode_outputs(await predict())


class EncoderEndpoint(BaseEncoderEndpoint):
    def __init__(self, launch: Launch, pool: Callable[[], ReplicaPool], folder: Path) -> None:
        super().__init__(launch, pool, folder)
        self.rows = EncoderTokenizer(folder, self.encoding, launch.context)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.rows.tokenizer

    async def score(self, chat: list[Message], replies: Sequence[str]) -> Results[Floats]:
        """Return how well each reply, or document, answers the chat."""
        return await self.execute(await self.prepare_replies(chat, replies))

    async def entities(self, texts: Sequence[str]) -> Results[list[Entity]]:
        """Return the named entities in each text."""
        return await self.execute(await self.prepare_entities(texts))

    async def prepare_inputs(
        self, texts: Sequence[str], prompt: str | None = None
    ) -> PreparedRows[Floats]:
        work = partial(list[FittedRow], (self.rows.text(text, prompt) for text in texts))
        template = self.rows.template if self.encoding.chat else ""
        counted = [*texts, *self._repeat_prompt(prompt, len(texts))]
        return self._prepared(await _offload(counted, work, template=template))

    async def prepare_replies(
        self, chat: list[Message], replies: Sequence[str], prompt: str | None = None
    ) -> PreparedRows[Floats]:
        # The last message is tokenized again with every reply, so it counts once for each.
        texts = [*replies, *(message["content"] for message in chat[-1:] * len(replies))]
        texts += self._repeat_prompt(prompt, len(replies))
        work = partial(list[FittedRow], (self.rows.reply(chat, each, prompt) for each in replies))
        return self._prepared(await _offload(texts, work, template=self.rows.template))

    async def prepare_entities(self, texts: Sequence[str]) -> PreparedRows[list[Entity]]:
        splits = await _offload(texts, lambda: list(map(self.rows.split, texts)))
        rows = [window.row for split in splits if split.words for window in split.windows]
        labels = self.encoding.labels

        def extract(outputs: list[Floats]) -> list[list[Entity]]:
            remaining, found = iter(outputs), list[list[Entity]]()
            for text, split in zip(texts, splits, strict=True):
                if not split.words:
                    found.append([])
                    continue
                logits = [next(remaining).reshape(-1, len(labels))[w.owned] for w in split.windows]
                scores = self.activated(np.concatenate(logits))
                found.append(extract_entities(text, split, scores, labels))
            return found

        async def postprocess(outputs: list[Floats]) -> Results[list[Entity]]:
            entities = await _offload(texts, partial(extract, outputs))
            return Results(entities, _count_tokens(rows), [False] * len(texts))

        return PreparedRows(rows, postprocess)

    async def run(self, rows: Sequence[EncoderRow]) -> list[Floats]:
        return await self._predict(rows, _count_tokens(rows))

    def _repeat_prompt(self, prompt: str | None, count: int) -> list[str]:
        """Return the prompt once for each text, since it counts toward a request's size."""
        prompt = self.encoding.prefix if prompt is None else prompt
        return [prompt] * count if prompt and self.encoding.revision else []

    def _prepared(self, fitted: list[FittedRow]) -> PreparedRows[Floats]:
        rows = [each.row for each in fitted]

        async def postprocess(outputs: list[Floats]) -> Results[Floats]:
            truncated = [each.is_truncated for each in fitted]
            return Results(list(map(self.activated, outputs)), _count_tokens(rows), truncated)

        return PreparedRows(rows, postprocess)


def decode_outputs(outputs: Iterable[str]) -> list[Floats]:
    """Decode an engine's outputs, which are little-endian float32 in base64."""
    return [np.frombuffer(base64.b64decode(output), "<f4") for output in outputs]


def characters_in(texts: Sequence[str]) -> int:
    """Return the total length of `texts`, and raise if it is over the limit for one request."""
    if (count := sum(map(len, texts))) > MAX_CHARACTERS:
        message = f"The request has {count:,} characters, and the limit is {MAX_CHARACTERS:,}."
        raise ModelyardError(Code.TOO_LARGE, message, "Split it into several requests.")
    return count


def _count_tokens(rows: Sequence[EncoderRow]) -> int:
    return sum(len(row.ids) for row in rows)


async def _offload(texts: Sequence[str], work: Callable[[], T], *, template: str = "") -> T:
    """Run `work`, on a thread if long texts or a template could make it block the event loop."""
    is_long = characters_in(texts) > _MAX_INLINE_CHARACTERS or len(texts) > _MAX_INLINE_TEXTS
    if is_long or template:
        return await run_in_lane(template, work, is_small=not is_long)
    return work()
