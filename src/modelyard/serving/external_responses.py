"""The parts of an external endpoint's responses that are read."""

from typing import Annotated, Any

from pydantic import BaseModel, Field

from modelyard.schemas.generation import (
    Delta,
    Token,
)


class _Logprob(BaseModel):
    token: str
    logprob: float
    bytes: list[Annotated[int, Field(ge=0, lt=256)]] | None = None
    top_logprobs: list["_Logprob"] | None = None

    def to_token(self) -> Token:
        piece = self.token.encode() if self.bytes is None else bytes(self.bytes)
        return Token(-1, self.logprob, piece, tuple(t.to_token() for t in self.top_logprobs or ()))


class _Logprobs(BaseModel):
    content: list[_Logprob] | None = None


class _Message(BaseModel):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # The name that Ollama and newer versions of vLLM use.


class _Choice(BaseModel):
    index: int = 0
    text: str | None = None
    delta: _Message | None = None
    message: _Message | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None

    def to_delta(self) -> Delta:
        message = self.delta or self.message or _Message(content=self.text)
        text, reasoning = message.content or "", message.reasoning_content or ""
        if not reasoning and isinstance(message.reasoning, str):
            reasoning = message.reasoning
        logprobs = self.logprobs.content if self.logprobs else None
        tokens = [each.to_token() for each in logprobs or ()]
        count = len(tokens) or (1 if text or reasoning else 0)
        reasoned = count if reasoning and not text else 0
        return Delta(self.index, text, tokens, count, reasoning=reasoning, reasoning_count=reasoned)


class _CompletionDetails(BaseModel):
    reasoning_tokens: int | None = None


class _Usage(BaseModel):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    completion_tokens_details: _CompletionDetails | None = None


class ExternalChunk(BaseModel):
    """The fields that we read from a stream chunk or a whole response."""

    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


class _EchoLogprobs(BaseModel, allow_inf_nan=False):
    tokens: list[str]
    token_logprobs: list[float | None]


class _EchoChoice(BaseModel):
    text: str
    logprobs: _EchoLogprobs


class ExternalEcho(BaseModel):
    choices: list[_EchoChoice] = Field(min_length=1)
