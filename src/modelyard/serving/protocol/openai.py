"""The OpenAI dialect: chat completions and text completions."""

import time
from abc import abstractmethod
from collections import Counter
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator
from pydantic_core import to_json

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.generation import (
    MAX_CHOICES,
    MAX_MESSAGES,
    MAX_TOOLS,
    Chat,
    Delta,
    Message,
    Options,
    ReasoningEffort,
    Sampling,
    TemplateOptions,
    TemplateVariables,
    Token,
)
from modelyard.serving.protocol.base import (
    Json,
    Renderer,
    TextApiRequest,
    error_body,
    truncation_field,
)
from modelyard.serving.protocol.chats import ToolArguments, ToolChoice, build_chat, join_texts
from modelyard.serving.protocol.fields import FieldTable, Refused, conflict, unsupported
from modelyard.serving.text_endpoint import PreparedRequest, TextRequest

_Bias = Annotated[float, Field(ge=-100, le=100)]
_DONE = b"data: [DONE]\n\n"


def _join_text_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    texts = [part.get("text") if isinstance(part, dict) else None for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("The model accepts only content parts of type text")
    return join_texts(texts)  # type: ignore[arg-type]


class Function(BaseModel, extra="allow"):
    name: str


class ToolOffer(BaseModel):
    type: Literal["function"]
    function: Function


class FunctionCall(BaseModel):
    name: str
    arguments: ToolArguments


class ToolCall(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_join_text_parts)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = Field(None, max_length=MAX_TOOLS)
    tool_call_id: str | None = None

    def plain(self) -> Message:
        """Return the message without empty keys, whose presence changes some templates' output."""
        message = {key: value for key, value in self.model_dump().items() if value}
        role = "system" if self.role == "developer" else self.role
        return message | {"role": role, "content": self.content}


class NamedSchema(BaseModel):
    definition: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _require_schema(self) -> Self:
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("It needs a json_schema")
        return self

    def output_schema(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationRequest(Sampling, TextApiRequest):
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    logit_bias: dict[Annotated[int, Field(ge=0, lt=2**31)], _Bias] | None = None
    ignore_eos: bool | None = None
    include_scores: bool | None = None  # return the scored candidates of a best-of-N release

    def _options(self, logprobs: int | None, schema: dict[str, Any] | None = None) -> Options:
        bias, ignore_eos = self.logit_bias or {}, bool(self.ignore_eos)
        return Options(
            self, self.n or 1, logprobs, bias, ignore_eos, streamed=bool(self.stream), schema=schema
        )


class ChatRequest(GenerationRequest):
    operation = "create_chat_completion"
    other_fields: ClassVar[FieldTable] = {"functions": Refused("Use 'tools'.", neutral=([],))}

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: list[ToolOffer] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ToolOffer | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    chat_template_kwargs: TemplateVariables | None = None
    reasoning_effort: ReasoningEffort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def to_neutral(self) -> TextRequest:
        return TextRequest(self._chat(), self.options())

    def renderer(self, reply_id: str, prepared: PreparedRequest) -> Renderer:
        return _ChatRenderer(self, reply_id, prepared)

    def options(self) -> Options:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        schema = self.response_format.output_schema() if self.response_format else None
        return self._options((self.top_logprobs or 0) if self.logprobs else None, schema)

    def _chat(self) -> Chat:
        if self.continue_final_message and self.add_generation_prompt:
            raise conflict("continue_final_message", "add_generation_prompt")
        template = TemplateOptions(
            self.chat_template_kwargs or {},
            self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=bool(self.continue_final_message),
        )
        messages = [message.plain() for message in self.messages]
        tools = [tool.model_dump() for tool in self.tools or ()]
        return build_chat(messages, tools, self._tool_choice(), template)

    def _tool_choice(self) -> ToolChoice:
        choice, parallel = self.tool_choice, self.parallel_tool_calls is not False
        if isinstance(choice, ToolOffer):
            return ToolChoice("required", [choice.function.name], parallel)
        return ToolChoice(choice or "auto", None, parallel)


class CompletionRequest(GenerationRequest):
    operation = "create_completion"
    other_fields: ClassVar[FieldTable] = {"suffix": Refused(neutral=("",))}

    prompt: str | list[str] | list[int] | list[list[int]]
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool | None = None
    best_of: int | None = None
    max_tokens: int | None = Field(None, ge=0, description="0 only scores the echoed prompt.")

    @model_validator(mode="after")
    def _require_work(self) -> Self:
        if self.max_tokens == 0 and not (self.echo and self.logprobs is not None):
            raise ValueError("'max_tokens' can be 0 only with echo and logprobs")
        return self

    def to_neutral(self) -> TextRequest:
        if (self.best_of or 1) > (self.n or 1):
            raise unsupported("best_of")
        prompt = self.prompt
        is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        prompts: Any = prompt if is_batch else [prompt]
        if len(prompts) * (self.n or 1) > MAX_CHOICES:
            message = f"The request asks for more than {MAX_CHOICES} completions."
            raise ModelyardError(Code.INVALID_REQUEST, message, "Send fewer prompts at once.")
        return TextRequest(prompts, self.options(), echo=bool(self.echo))

    def renderer(self, reply_id: str, prepared: PreparedRequest) -> Renderer:
        return _CompletionRenderer(self, reply_id, prepared)

    def options(self) -> Options:
        return self._options(self.logprobs)


class _ChoicesRenderer(Renderer):
    """What the two routes share: a list of `choices`, and `data:` frames that end in [DONE]."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: GenerationRequest, id: str, prepared: PreparedRequest) -> None:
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


class _ChatRenderer(_ChoicesRenderer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: GenerationRequest, id: str, prepared: PreparedRequest) -> None:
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


class _CompletionRenderer(_ChoicesRenderer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: GenerationRequest, id: str, prepared: PreparedRequest) -> None:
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
