"""Chat completions and text completions: their choices, whole or streamed."""

import time
from abc import abstractmethod
from collections import Counter
from typing import TYPE_CHECKING, ClassVar

from pydantic_core import to_json

from modelyard.core.errors import ModelyardError
from modelyard.schemas.generation import (
    Delta,
    Token,
)
from modelyard.serving.protocol.base import (
    Json,
    Renderer,
    error_body,
    truncation_field,
)
from modelyard.serving.text_endpoint import PreparedRequest

if TYPE_CHECKING:
    from modelyard.serving.protocol.openai import GenerationRequest

_DONE = b"data: [DONE]\n\n"


class _ChoicesRenderer(Renderer):
    """What the two routes share: a list of `choices`, and `data:` frames that end in [DONE]."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: "GenerationRequest", id: str, prepared: PreparedRequest) -> None:
        super().__init__(prepared)
        self._envelope = {
            "id": f"{self.id_prefix}-{id}",
            "created": int(time.time()),
            "model": request.model,
            **truncation_field(prepared.prompts),
        }
        self._include_logprobs = prepared.options.logprobs is not None
        self._scores_prompts = prepared.scores_prompts
        self._include_scores = request.include_scores
        self._include_usage = request.stream_options and request.stream_options.include_usage

    def whole(self, replies: list[Delta]) -> Json:
        choices = [self._choice(reply, self._whole_content(reply)) for reply in replies]
        return {**self._envelope, "object": self.whole_object, "choices": choices, **self._usage()}

    def stream_delta(self, delta: Delta) -> bytes:
        if not (
            delta.text
            or delta.reasoning
            or delta.finish
            or (self._include_logprobs and delta.tokens)
        ):
            return b""
        choices = [self._choice(delta, self._chunk_content(delta))]
        return _frame({**self._envelope, "object": self.chunk_object, "choices": choices})

    def stream_end(self) -> bytes:
        if not self._include_usage:
            return _DONE
        chunk = {**self._envelope, "object": self.chunk_object, "choices": [], **self._usage()}
        return _frame(chunk) + _DONE

    def stream_error(self, error: ModelyardError) -> bytes:
        return _frame(error_body(error))

    def _usage(self) -> Json:
        usage = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }
        return {"usage": usage}

    def _choice(self, delta: Delta, content: Json) -> Json:
        choice = {"index": delta.index, **content, "logprobs": None, "finish_reason": delta.finish}
        if self._include_logprobs:
            scored = [t for t in delta.tokens if t.logprob is not None or self._scores_prompts]
            choice["logprobs"] = self._logprobs(delta.index, scored)
        if self._include_scores and delta.candidates:
            choice["candidates"] = delta.candidates
        return choice

    @abstractmethod
    def _whole_content(self, reply: Delta) -> Json:
        """Return the fields of a choice that hold a whole reply."""

    @abstractmethod
    def _chunk_content(self, delta: Delta) -> Json:
        """Return the fields of a choice that hold one delta."""

    @abstractmethod
    def _logprobs(self, index: int, tokens: list[Token]) -> Json:
        """Return the `logprobs` field for the next tokens of reply `index`."""


class ChatRenderer(_ChoicesRenderer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: "GenerationRequest", id: str, prepared: PreparedRequest) -> None:
        super().__init__(request, id, prepared)
        self._started: set[int] = set()

    def _whole_content(self, reply: Delta) -> Json:
        content = reply.text or (None if reply.calls else "")
        message = {"role": "assistant", "content": content, "refusal": None}
        return {"message": message | _reasoning_and_calls(reply, indexed=False)}

    def _chunk_content(self, delta: Delta) -> Json:
        role = {} if delta.index in self._started else {"role": "assistant"}
        self._started.add(delta.index)
        content = {"content": delta.text} if delta.text or role else {}
        return {"delta": role | content | _reasoning_and_calls(delta, indexed=True)}

    def _logprobs(self, index: int, tokens: list[Token]) -> Json:
        return {"content": list(map(token_logprobs, tokens)), "refusal": None}


class CompletionRenderer(_ChoicesRenderer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: "GenerationRequest", id: str, prepared: PreparedRequest) -> None:
        super().__init__(request, id, prepared)
        self._offsets: Counter[int] = Counter()

    def _whole_content(self, reply: Delta) -> Json:
        return {"text": reply.text}

    def _chunk_content(self, delta: Delta) -> Json:
        return {"text": delta.text}

    def _logprobs(self, index: int, tokens: list[Token]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(_text(token))
        return {
            "tokens": [_text(token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": list(map(_top_logprobs, tokens)),
            "text_offset": offsets,
        }


def token_logprobs(token: Token) -> Json:
    """Return a token's logprob and its alternatives, in the shape of chat completions."""

    def entry(token: Token) -> Json:
        return {"token": _text(token), "logprob": token.logprob, "bytes": list(token.piece)}

    return {**entry(token), "top_logprobs": list(map(entry, token.alternatives))}


def _top_logprobs(token: Token) -> dict[str, float | None] | None:
    """Map text to logprobs. Where tokens have the same text, the likeliest one's is given."""
    if token.logprob is None:
        return None
    top: dict[str, float | None] = {}
    for each in (*token.alternatives, token):
        top.setdefault(_text(each), each.logprob)
    return top


def _frame(data: Json) -> bytes:
    return b"data: " + to_json(data) + b"\n\n"


def _reasoning_and_calls(delta: Delta, *, indexed: bool) -> Json:
    fields: Json = {"reasoning_content": delta.reasoning} if delta.reasoning else {}
    if delta.calls:
        fields["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            | ({"index": index} if indexed else {})
            for index, c in enumerate(delta.calls)
        ]
    return fields


def _text(token: Token) -> str:
    return token.piece.decode(errors="replace")
