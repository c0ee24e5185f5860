"""What an API dialect implements.

A dialect for text generation is one module with two classes: a `TextApiRequest`, which parses
the wire format into a neutral `TextRequest`, and a `Renderer`, which turns neutral deltas back
into that format. An entry in the `REQUESTS` registry gives it a path.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from pydantic import field_validator

from modelyard.core.errors import ModelyardError
from modelyard.core.validation import parse_json
from modelyard.schemas.generation import Delta, Prepared, Sampling
from modelyard.serving.protocol.fields import WireModel, header_value, take_unknown_fields
from modelyard.serving.text_endpoint import PreparedRequest, TextRequest

Json = dict[str, Any]

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: ModelyardError, *, hint_in_message: bool = True) -> Json:
    """Return the default error shape, which OpenAI's clients and ours both read.

    OpenAI's clients show only the message, so by default it ends with the hint.
    """
    status = error.http_status
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    message = str(error) if hint_in_message else error.message
    return {"error": {**error.to_json(), "message": message, "type": kind, "param": error.param}}


def truncation_field(prompts: list[Prepared]) -> Json:
    """Return the `truncated` field of a response, or nothing if no prompt was truncated."""
    dropped = {
        "messages": sum(prompt.cut_messages for prompt in prompts),
        "tokens": sum(prompt.cut_tokens for prompt in prompts),
    }
    return {"truncated": dropped} if any(dropped.values()) else {}


class RequestBody(WireModel):
    """The JSON body of an inference request."""

    user: str | None = None  # keeps one user on one release during a canary

    _unknown_fields: str = ""

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Validate `body`, and raise a ModelyardError if it is invalid or a field is refused."""
        request = parse_json(cls, body)
        if unknown := header_value(take_unknown_fields(request)):
            request._unknown_fields = unknown
        return request

    @property
    def unknown_fields(self) -> str:
        """The names of the fields that no table lists, as the value of a header."""
        return self._unknown_fields


class ApiRequest(RequestBody):
    """A request to a model, in the wire format of one route."""

    operation: ClassVar[str]  # the route's name in the OpenAPI document
    api_key_header: ClassVar[str | None] = None  # accepted in place of `Authorization: Bearer`
    client_header: ClassVar[str | None] = None  # marks this dialect's clients on shared routes

    model: str

    @classmethod
    def render_error(cls, error: ModelyardError) -> Json:
        """Return the body of an error response, for any error on this route."""
        return error_body(error)

    @classmethod
    def describe_model(cls, model: Json) -> Json:
        """Return an entry of `/v1/models`, with any keys that this dialect's clients also need."""
        return model


class SamplingFields(Sampling):
    """The sampling parameters that every dialect's request takes."""

    @field_validator("seed")
    @classmethod
    def _unset_random_seed(cls, seed: int | None) -> int | None:
        return None if seed == -1 else seed  # It means random in vLLM and llama.cpp.


class Renderer(ABC):
    """Renders one response, either whole or as a stream, and counts its tokens.

    The caller passes each delta to `count` before rendering it. A stream is `stream_start`,
    then `stream_delta` for each delta, then either `stream_end` or `stream_error`. Each returns
    complete frames, or b"" to send nothing.
    """

    stream_content_type: ClassVar[str] = "text/event-stream; charset=utf-8"

    def __init__(self, prepared: PreparedRequest) -> None:
        self.prompt_tokens = sum(len(prompt.ids) for prompt in prepared.prompts)
        self.completion_tokens = self.reasoning_tokens = 0

    def count(self, delta: Delta) -> None:
        self.prompt_tokens += delta.read
        self.completion_tokens += delta.count
        self.reasoning_tokens += delta.reasoning_count

    @abstractmethod
    def whole(self, replies: list[Delta]) -> Json:
        """Return the body of a response that is not streamed. `replies` is in index order."""

    def stream_start(self) -> bytes:
        """Return the frames that precede the first delta."""
        return b""

    @abstractmethod
    def stream_delta(self, delta: Delta) -> bytes:
        """Return the frames for one delta. Deltas of different replies may be interleaved."""

    @abstractmethod
    def stream_end(self) -> bytes:
        """Return the frames that end a successful stream."""

    @abstractmethod
    def stream_error(self, error: ModelyardError) -> bytes:
        """Return the frames that end a stream that failed after its 200 status was sent."""


class TextApiRequest(ApiRequest):
    """A request to generate text."""

    @abstractmethod
    def to_neutral(self) -> TextRequest:
        """Translate the request, and raise a ModelyardError if its fields conflict."""

    @abstractmethod
    def renderer(self, reply_id: str, prepared: PreparedRequest) -> Renderer:
        """Return a new renderer for the response.

        Feedback finds the release by `reply_id`, so the response's id should be `reply_id`,
        with or without a prefix such as `chatcmpl-`.
        """
