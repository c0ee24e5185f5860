"""The requests and responses of encoders: embeddings, classification, reranking and entities."""

import base64
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.encoding import MAX_TEXTS, Encoding
from modelyard.schemas.tasks import Task
from modelyard.serving.encoder import EncoderEndpoint, Floats, PreparedRows, Results
from modelyard.serving.encoder_prompts import choose_prompt
from modelyard.serving.protocol import field_tables
from modelyard.serving.protocol.base import ApiRequest, Json
from modelyard.serving.protocol.fields import FieldTable, WireModel


def _as_list(value: Any) -> Any:
    """Accept a single string in place of a list."""
    value = [value] if isinstance(value, str) else value
    if isinstance(value, list) and value and isinstance(value[0], int | list):
        raise ValueError(
            "Send text, because token ids from another tokenizer mean nothing here. "
            "With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
        )
    return value


def _normalize_texts(value: Any) -> Any:
    """Also accept `{"text": ...}` in place of a string."""
    if not isinstance(value := _as_list(value), list):
        return value
    return [item.get("text", item) if isinstance(item, dict) else item for item in value]


Texts = Annotated[
    list[str], Field(min_length=1, max_length=MAX_TEXTS), BeforeValidator(_normalize_texts)
]


class EncoderRequest(ApiRequest):
    """A request to an encoder release whose task is `task`."""

    task: ClassVar[Task]
    other_fields: ClassVar[FieldTable] = field_tables.ENCODER

    @property
    @abstractmethod
    def texts(self) -> list[str]:
        """The texts that each get a result."""

    async def prepare(self, encoder: Any) -> PreparedRows[Any]:
        """Preprocess the request for an endpoint of its task, without calling a replica."""
        prepared: PreparedRows[Floats] = await encoder.prepare_inputs(self.texts)
        return prepared

    @abstractmethod
    def render(self, results: Results[Any], encoding: Encoding) -> Json:
        """Return the body of the response."""

    def _response(self, results: Results[Any], /, **content: Any) -> Json:
        usage = {"prompt_tokens": results.tokens, "total_tokens": results.tokens}
        return {"object": "list", "model": self.model, **content, "usage": usage}


class _InputRequest(EncoderRequest):
    input: Texts

    @property
    def texts(self) -> list[str]:
        return self.input


class EntitiesRequest(_InputRequest):
    task, operation = "entities", "find_entities"

    async def prepare(self, encoder: EncoderEndpoint) -> PreparedRows[Any]:
        return await encoder.prepare_entities(self.input)

    def render(self, results: Results[Any], encoding: Encoding) -> Json:
        items = [{"entities": entities} for entities in results.items]
        return self._response(results, data=_indexed(results, items))


class ClassifyRequest(_InputRequest):
    task, operation = "classify", "classify"

    def render(self, results: Results[Floats], encoding: Encoding) -> Json:
        items = [
            {
                "label": encoding.labels[scores.argmax()],
                "scores": dict(zip(encoding.labels, scores.tolist(), strict=True)),
            }
            for scores in results.items
        ]
        return self._response(results, data=_indexed(results, items))


class RerankDocument(WireModel):
    text: str


class RerankRequest(EncoderRequest):
    task, operation = "rerank", "rerank"
    other_fields: ClassVar[FieldTable] = field_tables.RERANK

    query: str
    documents: Annotated[
        list[str | RerankDocument],
        Field(min_length=1, max_length=MAX_TEXTS),
        BeforeValidator(_as_list),
    ]
    top_n: int | None = Field(None, ge=0)  # As in vLLM, 0 returns them all.
    return_documents: bool | None = None
    prompt_name: str | None = None

    @property
    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    async def prepare(self, encoder: EncoderEndpoint) -> PreparedRows[Any]:
        chat = [{"role": "user", "content": self.query}]
        prompt = choose_prompt(encoder.encoding, self.prompt_name)
        return await encoder.prepare_replies(chat, self.texts, prompt)

    def render(self, results: Results[Floats], encoding: Encoding) -> Json:
        items = [
            {"relevance_score": float(score[0])}
            | ({"document": {"text": text}} if self.return_documents else {})
            for score, text in zip(results.items, self.texts, strict=True)
        ]
        ranked = sorted(_indexed(results, items), key=lambda item: -item["relevance_score"])
        return self._response(results, results=ranked[: self.top_n or None])


class EmbeddingsRequest(_InputRequest):
    task, operation = "embed", "create_embeddings"
    other_fields: ClassVar[FieldTable] = field_tables.EMBEDDINGS

    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, ge=1)
    prompt_name: str | None = None
    input_type: str | None = None

    async def prepare(self, encoder: EncoderEndpoint) -> PreparedRows[Any]:
        prompt = choose_prompt(encoder.encoding, self.prompt_name, self.input_type)
        return await encoder.prepare_inputs(self.input, prompt)

    def render(self, results: Results[Floats], encoding: Encoding) -> Json:
        vectors = [
            _shorten(vector, self.dimensions, encoding.normalize) for vector in results.items
        ]
        items = [{"object": "embedding", "embedding": self._serialize(v)} for v in vectors]
        return self._response(results, data=_indexed(results, items))

    def _serialize(self, vector: Floats) -> Any:
        if self.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


def _indexed(results: Results[Any], items: list[Json]) -> list[Json]:
    return [
        {"index": index, **item} | ({"truncated": True} if results.cut[index] else {})
        for index, item in enumerate(items)
    ]


def _shorten(vector: Floats, dimensions: int | None, normalize: bool) -> Floats:
    if not dimensions:
        return vector
    if dimensions > len(vector):
        message = f"The model's embeddings have {len(vector)} dimensions."
        raise ModelyardError(
            Code.INVALID_REQUEST, message, "Ask for no more than that.", param="dimensions"
        )
    prefix = vector[:dimensions]
    return prefix / np.float32(np.linalg.norm(prefix) or 1) if normalize else prefix
