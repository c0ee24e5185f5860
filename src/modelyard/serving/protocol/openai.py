"""Chat completions and text completions: their requests."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, model_validator

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.generation import (
    MAX_CHOICES,
    MAX_MESSAGES,
    MAX_TOOLS,
    Chat,
    Message,
    Options,
    ReasoningEffort,
    TemplateOptions,
    TemplateVariables,
)
from modelyard.serving.protocol import field_tables
from modelyard.serving.protocol.base import Renderer, SamplingFields, TextApiRequest
from modelyard.serving.protocol.chats import (
    ToolArguments,
    ToolChoice,
    build_chat,
    join_texts,
    tool_call,
)
from modelyard.serving.protocol.constraints import ConstraintFields
from modelyard.serving.protocol.fields import (
    FieldTable,
    Harmless,
    Refused,
    WireModel,
    conflict,
    unsupported,
)
from modelyard.serving.protocol.openai_renderer import ChatRenderer, CompletionRenderer
from modelyard.serving.text_endpoint import PreparedRequest, TextRequest

_Bias = Annotated[float, Field(ge=-100, le=100)]


def _or_text(kind: Any) -> BeforeValidator:
    """Validate whatever is not text as `kind`, so that an error is about the form that was sent."""
    adapter = TypeAdapter(kind)
    return BeforeValidator(lambda v: v if isinstance(v, str | None) else adapter.validate_python(v))


class ContentPart(WireModel):
    other_fields: ClassVar[FieldTable] = field_tables.CONTENT_PART

    type: Literal["text", "input_text", "output_text", "refusal"] = "text"
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _require_text(self) -> Self:
        if self.text is None and self.refusal is None:
            raise ValueError("The model accepts only content parts that have a text")
        return self


class Function(BaseModel, extra="allow"):
    """A tool's definition, which the chat template is given whole."""

    name: str


class ToolOffer(WireModel):
    other_fields: ClassVar[FieldTable] = {
        "custom": field_tables.FUNCTIONS_ONLY,
        "cache_control": field_tables.CACHE_HINT,
        "defer_loading": Refused("The model is shown every tool.", (False,)),
    }

    type: Literal["function"]
    function: Function


class FunctionName(WireModel):
    other_fields: ClassVar[FieldTable] = dict.fromkeys(
        ("description", "parameters", "strict"), Harmless("The definition in 'tools' applies.")
    )

    name: str


class AllowedTools(WireModel):
    mode: Literal["auto", "required"]
    tools: list[ToolOffer] = Field(max_length=MAX_TOOLS)


class NamedToolChoice(WireModel):
    other_fields: ClassVar[FieldTable] = {"custom": field_tables.FUNCTIONS_ONLY}

    type: Literal["function", "allowed_tools"]
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _require_one(self) -> Self:
        if not getattr(self, self.type) or (self.function and self.allowed_tools):
            raise ValueError(f"It needs the key {self.type}, and no other choice")
        return self


class FunctionCall(WireModel):
    other_fields: ClassVar[FieldTable] = {"parsed_arguments": field_tables.COPIED}

    name: str
    arguments: ToolArguments = Field(default_factory=dict)


class ToolCall(WireModel):
    other_fields: ClassVar[FieldTable] = {
        "custom": field_tables.FUNCTIONS_ONLY,
        "index": field_tables.COPIED,
    }

    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(WireModel):
    other_fields: ClassVar[FieldTable] = field_tables.MESSAGE

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | list[ContentPart] | None, _or_text(list[ContentPart])] = ""
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for `reasoning_content`
    tool_calls: list[ToolCall] | None = Field(None, max_length=MAX_TOOLS)
    tool_call_id: str | None = None

    def plain(self) -> Message:
        """Return the message without empty keys, whose presence changes some templates' output."""
        content = self.content
        if isinstance(content, list):
            content = join_texts(part.text or part.refusal or "" for part in content)
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [
                tool_call(call.id, call.function.name, call.function.arguments)
                for call in self.tool_calls or ()
            ],
            "tool_call_id": self.tool_call_id,
        }
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": join_texts(filter(None, (content, self.refusal))),
            **{key: value for key, value in optional.items() if value},
        }


class StreamOptions(WireModel):
    other_fields: ClassVar[FieldTable] = {
        "include_obfuscation": Harmless("It only pads the chunks."),
        "continuous_usage_stats": Harmless("Usage comes in the last chunk."),
    }

    include_usage: bool | None = None


class GenerationRequest(SamplingFields, ConstraintFields, TextApiRequest):
    other_fields: ClassVar[FieldTable] = field_tables.GENERATION

    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    best_of: int | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    logit_bias: dict[Annotated[int, Field(ge=0, lt=2**31)], _Bias] | None = None
    ignore_eos: bool | None = None
    include_scores: bool | None = None  # return the scored candidates of a best-of-N release
    # llama.cpp's names for `max_tokens`, where -1 is no limit, and for `repetition_penalty`.
    n_predict: Annotated[int, Field(ge=1)] | Literal[-1] | None = None
    repeat_penalty: float | None = Field(None, gt=0, le=2)

    def _options(self, logprobs: int | None) -> Options:
        if (self.best_of or 1) > (self.n or 1):
            raise unsupported("best_of", "Release the model with generation.best_of.")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        if self.n_predict != -1:
            self.max_tokens = self._either("max_tokens", "n_predict")
        self.repetition_penalty = self._either("repetition_penalty", "repeat_penalty")
        bias, ignore_eos = self.logit_bias or {}, bool(self.ignore_eos)
        return self.constrain(
            Options(self, self.n or 1, logprobs, bias, ignore_eos, streamed=bool(self.stream))
        )

    def _either(self, *names: str) -> Any:
        """Return the value of a parameter that has several names, and raise if they disagree."""
        given = [(name, value) for name in names if (value := getattr(self, name)) is not None]
        for name, value in given:
            if value != given[0][1]:
                raise conflict(name, given[0][0])
        return given[0][1] if given else None


class ChatRequest(GenerationRequest):
    operation = "create_chat_completion"
    other_fields: ClassVar[FieldTable] = field_tables.CHAT

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: list[ToolOffer] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedToolChoice | None, _or_text(NamedToolChoice)
    ] = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: TemplateVariables | None = None
    reasoning_effort: ReasoningEffort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    # The most tokens of reasoning, by vLLM's name and by llama.cpp's two. -1 is no limit.
    thinking_token_budget: int | None = Field(None, ge=-1)
    thinking_budget_tokens: int | None = Field(None, ge=-1)
    reasoning_budget_tokens: int | None = Field(None, ge=-1)

    def to_neutral(self) -> TextRequest:
        return TextRequest(self._chat(), self.options())

    def renderer(self, reply_id: str, prepared: PreparedRequest) -> Renderer:
        return ChatRenderer(self, reply_id, prepared)

    def options(self) -> Options:
        if self.top_logprobs and not self.logprobs:
            message, hint = "'top_logprobs' needs 'logprobs'.", "Set 'logprobs' to true."
            raise ModelyardError(Code.INVALID_REQUEST, message, hint, param="top_logprobs")
        return self._options((self.top_logprobs or 0) if self.logprobs else None)

    def _chat(self) -> Chat:
        if self.continue_final_message and self.add_generation_prompt:
            raise conflict("continue_final_message", "add_generation_prompt")
        budget = self._either(
            "thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"
        )
        template = TemplateOptions(
            self.chat_template_kwargs or {},
            self.reasoning_effort,
            reasoning_budget=None if budget in (None, -1) else max(budget, 1),
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=bool(self.continue_final_message),
        )
        messages = [message.plain() for message in self.messages]
        tools = [tool.model_dump() for tool in self.tools or ()]
        return build_chat(messages, tools, self._tool_choice(), template)

    def _tool_choice(self) -> ToolChoice:
        choice, parallel = self.tool_choice, self.parallel_tool_calls is not False
        if not isinstance(choice, NamedToolChoice):
            return ToolChoice(choice or "auto", None, parallel)
        if allowed := choice.allowed_tools:
            return ToolChoice(
                allowed.mode, [tool.function.name for tool in allowed.tools], parallel
            )
        assert choice.function
        return ToolChoice("required", [choice.function.name], parallel)


class CompletionRequest(GenerationRequest):
    operation = "create_completion"
    other_fields: ClassVar[FieldTable] = field_tables.COMPLETION

    prompt: str | list[str] | list[int] | list[list[int]]
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool | None = None
    max_tokens: int | None = Field(None, ge=0, description="0 only scores the echoed prompt.")

    @model_validator(mode="after")
    def _require_work(self) -> Self:
        if self.max_tokens == 0 and not (self.echo and self.logprobs is not None):
            raise ValueError("'max_tokens' can be 0 only with echo and logprobs")
        return self

    def to_neutral(self) -> TextRequest:
        prompt = self.prompt
        is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        prompts: Any = prompt if is_batch else [prompt]
        if len(prompts) * (self.n or 1) > MAX_CHOICES:
            message = f"The request asks for more than {MAX_CHOICES} completions."
            raise ModelyardError(Code.INVALID_REQUEST, message, "Send fewer prompts at once.")
        for ids in prompts:
            if isinstance(ids, list) and ids and not (min(ids) >= 0 and max(ids) < 2**31):
                message = "'prompt' has a token id that is outside the vocabulary."
                hint = "Send ids from this model's tokenizer."
                raise ModelyardError(Code.INVALID_REQUEST, message, hint, param="prompt")
        return TextRequest(prompts, self.options(), echo=bool(self.echo))

    def renderer(self, reply_id: str, prepared: PreparedRequest) -> Renderer:
        return CompletionRenderer(self, reply_id, prepared)

    def options(self) -> Options:
        return self._options(self.logprobs)
