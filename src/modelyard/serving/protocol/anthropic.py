"""Anthropic's Messages API: its requests."""

from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.generation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Message,
    Options,
    ReasoningEffort,
    StopStrings,
    TemplateOptions,
    TemplateVariables,
)
from modelyard.serving.protocol.anthropic_renderer import MessagesRenderer, anthropic_error
from modelyard.serving.protocol.base import Json, Renderer, SamplingFields, TextApiRequest
from modelyard.serving.protocol.chats import ToolChoice, build_chat, function_tool, join_texts
from modelyard.serving.protocol.field_tables import CACHE_HINT, FROM_REPLY
from modelyard.serving.protocol.fields import (
    FieldTable,
    Harmless,
    Refused,
    WireModel,
    conflict,
    with_names,
)
from modelyard.serving.protocol.transcript import Transcript, decode_reasoning
from modelyard.serving.protocol.variants import only_types, string_as_list
from modelyard.serving.text_endpoint import PreparedRequest, TextRequest

_ONLY_CUSTOM_TOOLS = "Use tools with an input_schema, which the client runs"
_STATELESS = Refused("The server stores no messages, so send the whole conversation.")
_NAMES = {
    "reasoning_effort": "thinking or output_config.effort",
    "response_format": "output_config.format",
    "continue_final_message": "the assistant's final message",
}


class ContentBlock(WireModel):
    other_fields: ClassVar[FieldTable] = {"cache_control": CACHE_HINT}


class TextBlock(ContentBlock):
    other_fields: ClassVar[FieldTable] = dict.fromkeys(("citations", "parsed_output"), FROM_REPLY)

    type: Literal["text"]
    text: str

    def add_to(self, transcript: Transcript, role: str) -> None:
        transcript.add_text(role, self.text)


_Texts = Annotated[
    list[Annotated[TextBlock, only_types("text", remedy="Only text is accepted here")]],
    string_as_list("text"),
]


class ThinkingBlock(ContentBlock):
    type: Literal["thinking"]
    thinking: str
    signature: str | None = None  # It holds the reasoning if that was omitted, and is not verified.

    def add_to(self, transcript: Transcript, role: str) -> None:
        text = self.thinking
        if self.signature and not text:
            text = decode_reasoning(self.signature, "messages.content.signature")
        transcript.add_reasoning(text)


class ToolUseBlock(ContentBlock):
    other_fields: ClassVar[FieldTable] = {
        "caller": FROM_REPLY,
        "toolset_name": Refused(f"{_ONLY_CUSTOM_TOOLS}."),
    }

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]

    def add_to(self, transcript: Transcript, role: str) -> None:
        transcript.add_call(self.id, self.name, self.input)


class ToolResultBlock(ContentBlock):
    other_fields: ClassVar[FieldTable] = {"toolset_name": Refused(f"{_ONLY_CUSTOM_TOOLS}.")}

    type: Literal["tool_result"]
    tool_use_id: str
    content: _Texts | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None

    def add_to(self, transcript: Transcript, role: str) -> None:
        """Chat templates have no flag for a call that failed, so the text says it."""
        text = join_texts(block.text for block in self.content or ())
        has_failed = self.is_error or self.status == "failed"
        transcript.add_result(self.tool_use_id, f"Error: {text}" if has_failed else text)


_Block = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
    only_types(
        *("text", "thinking", "tool_use", "tool_result"),
        remedy="Send text, thinking, tool_use and tool_result blocks",
    ),
]
_ROLE_OF_BLOCK = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}


class AnthropicMessage(WireModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], string_as_list("text")] = Field(max_length=MAX_MESSAGES)

    @model_validator(mode="after")
    def _require_matching_role(self) -> Self:
        for block in self.content:
            if (role := _ROLE_OF_BLOCK.get(block.type, self.role)) != self.role:
                raise ValueError(f"A {block.type} block belongs in a message whose role is {role}")
        return self


class AnthropicTool(WireModel):
    other_fields: ClassVar[FieldTable] = {
        "cache_control": CACHE_HINT,
        "eager_input_streaming": Harmless("A call is sent whole, once it has been parsed."),
        "input_examples": Refused("Put the examples in the description.", neutral=([],)),
        "defer_loading": Refused("Every tool is shown to the model.", neutral=(False,)),
        "allowed_callers": Refused("Only the model calls tools.", neutral=(["direct"],)),
    }

    type: Literal["custom"]
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None


_Tool = Annotated[AnthropicTool, only_types("custom", remedy=_ONLY_CUSTOM_TOOLS)]


class AnthropicToolChoice(WireModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    @model_validator(mode="after")
    def _require_name(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("It needs a name if its type is tool, and only then")
        return self

    def to_neutral(self) -> ToolChoice:
        parallel = not self.disable_parallel_tool_use
        if self.type == "auto" or self.type == "none":
            return ToolChoice(self.type, None, parallel)
        return ToolChoice("required", None if self.name is None else [self.name], parallel)


class Thinking(WireModel):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = Field(None, ge=1)
    display: Literal["summarized", "omitted"] | None = None

    @model_validator(mode="after")
    def _require_enabled(self) -> Self:
        if self.budget_tokens and self.type != "enabled":
            raise ValueError("It can have budget_tokens only if its type is enabled")
        return self


class OutputFormat(WireModel):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(WireModel):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class MessagesMetadata(WireModel):
    user_id: str | None = None


class CountTokensRequest(SamplingFields, TextApiRequest):
    """A request for a message, which needs no `max_tokens` if its tokens are only counted."""

    operation = "count_message_tokens"
    api_key_header = "x-api-key"
    client_header = "anthropic-version"
    other_fields: ClassVar[FieldTable] = {
        "cache_control": CACHE_HINT,
        "diagnostics": Harmless("It only asks why a cache missed."),
        **dict.fromkeys(("service_tier", "speed"), Harmless("There is one tier.")),
        **dict.fromkeys(
            ("inference_geo", "billing_policy", "fallback_credit_token"),
            Harmless("It is about Anthropic's own service."),
        ),
        "server_timeout_minutes": Harmless("A request ends when its client disconnects."),
        **dict.fromkeys(("thread", "resumption"), _STATELESS),
        **dict.fromkeys(
            ("container", "mcp_servers"), Refused(f"{_ONLY_CUSTOM_TOOLS}.", neutral=([],))
        ),
        **dict.fromkeys(
            ("context_management", "compaction"), Refused("Shorten 'messages' in the client.")
        ),
        "fallbacks": Refused("Retry with the other model in the client.", neutral=([],)),
    }

    messages: list[AnthropicMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: _Texts | None = None
    stop_sequences: StopStrings | None = None
    stream: bool | None = None
    tools: list[_Tool] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: AnthropicToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the earlier name of `output_config.format`
    chat_template_kwargs: TemplateVariables | None = None
    metadata: MessagesMetadata | None = None

    @model_validator(mode="after")
    def _merge_synonyms(self) -> Self:
        self.user = (self.metadata and self.metadata.user_id) or self.user
        self.stop = self.stop if self.stop_sequences is None else self.stop_sequences
        return self

    @classmethod
    def render_error(cls, error: ModelyardError) -> Json:
        return anthropic_error(with_names(error, _NAMES))

    @classmethod
    def describe_model(cls, model: Json) -> Json:
        return model | {
            "type": "model",
            "display_name": model["id"],
            "created_at": datetime.fromtimestamp(model["created"], UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": model["max_model_len"],
        }

    def to_neutral(self) -> TextRequest:
        messages = self._messages()
        is_prefilled = messages[-1]["role"] == "assistant"
        format = (self.output_config and self.output_config.format) or self.output_format
        if self.output_format not in (None, format):
            raise conflict("output_format", "output_config.format")
        if is_prefilled and (format or (self.thinking and self.thinking.type == "enabled")):
            field = "output_config.format" if format else "thinking"
            message = f"'{field}' cannot be combined with a final message from the assistant."
            raise ModelyardError(Code.INVALID_REQUEST, message, "Send only one of them.")
        template = TemplateOptions(
            self.chat_template_kwargs or {},
            self._effort(),
            reasoning_budget=self.thinking.budget_tokens if self.thinking else None,
            continue_final_message=is_prefilled,
        )
        tools = [
            function_tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools or ()
        ]
        choice = self.tool_choice.to_neutral() if self.tool_choice else ToolChoice()
        schema = format.definition if format else None
        options = Options(self, streamed=bool(self.stream), schema=schema)
        return TextRequest(build_chat(messages, tools, choice, template), options)

    def renderer(self, reply_id: str, prepared: PreparedRequest) -> Renderer:
        omits_thinking = bool(self.thinking and self.thinking.display == "omitted")
        return MessagesRenderer(reply_id, prepared, self.model, omits_thinking=omits_thinking)

    def _messages(self) -> list[Message]:
        transcript = Transcript()
        if system := join_texts(block.text for block in self.system or ()):
            transcript.add_text("system", system)
        for message in self.messages:
            if not message.content:
                transcript.add_text(message.role, "")
            for block in message.content:
                block.add_to(transcript, message.role)
        return transcript.messages()

    def _effort(self) -> ReasoningEffort | Literal["on"] | None:
        """Adaptive thinking, like none at all, leaves the choice to the release and its model."""
        effort = self.output_config.effort if self.output_config else None
        match self.thinking and self.thinking.type:
            case "enabled":
                return effort or "on"
            case "disabled" if effort:
                raise conflict("output_config.effort", "thinking.type = disabled")
            case "disabled":
                return "none"
        return effort


class MessagesRequest(CountTokensRequest):
    """A request for a message."""

    operation = "create_message"

    max_tokens: int = Field(ge=1)
