"""OpenAI's Responses API, without stored state: its requests."""

from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from modelyard.core.errors import ModelyardError
from modelyard.schemas.generation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Options,
    ReasoningEffort,
    TemplateOptions,
    TemplateVariables,
)
from modelyard.serving.protocol.base import (
    Json,
    Renderer,
    SamplingFields,
    TextApiRequest,
    error_body,
)
from modelyard.serving.protocol.chats import (
    ToolArguments,
    ToolChoice,
    build_chat,
    function_tool,
    join_texts,
)
from modelyard.serving.protocol.field_tables import CACHE_HINT, FROM_REPLY
from modelyard.serving.protocol.fields import FieldTable, Harmless, Refused, WireModel, with_names
from modelyard.serving.protocol.responses_renderer import ResponsesRenderer
from modelyard.serving.protocol.transcript import Transcript, decode_reasoning
from modelyard.serving.protocol.variants import only_types, string_as_list
from modelyard.serving.text_endpoint import PreparedRequest, TextRequest

_STATELESS = "The server stores no responses, so send the whole conversation in 'input'"
_ONLY_FUNCTIONS = "Use tools of type function, which the client runs"
_LOGPROBS, _ENCRYPTED_REASONING = "message.output_text.logprobs", "reasoning.encrypted_content"
_NAMES = {"reasoning_effort": "reasoning.effort", "response_format": "text.format"}

_TextType = Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]


class InputText(WireModel):
    other_fields: ClassVar[FieldTable] = {
        **dict.fromkeys(("annotations", "logprobs", "parsed"), FROM_REPLY),
        "prompt_cache_breakpoint": CACHE_HINT,
    }

    type: _TextType
    text: str


_ONLY_TEXT = only_types(*get_args(_TextType), remedy="The model accepts only text")
_Texts = Annotated[list[Annotated[InputText, _ONLY_TEXT]], string_as_list("text")]


def _text_of(parts: list[InputText] | None) -> str:
    return join_texts(part.text for part in parts or ())


class InputItem(WireModel):
    other_fields: ClassVar[FieldTable] = dict.fromkeys(("id", "status"), FROM_REPLY)


class InputMessage(InputItem):
    other_fields: ClassVar[FieldTable] = {"phase": FROM_REPLY}

    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Texts

    def add_to(self, transcript: Transcript) -> None:
        role = "system" if self.role == "developer" else self.role
        transcript.add_text(role, _text_of(self.content))


class InputReasoning(InputItem):
    type: Literal["reasoning"]
    content: _Texts | None = None
    summary: _Texts | None = None
    encrypted_content: str | None = None

    def add_to(self, transcript: Transcript) -> None:
        text = _text_of(self.content or self.summary)
        if self.encrypted_content and not text:
            text = decode_reasoning(self.encrypted_content, "input.encrypted_content")
        transcript.add_reasoning(text)


class InputFunctionCall(InputItem):
    other_fields: ClassVar[FieldTable] = {
        **dict.fromkeys(("caller", "parsed_arguments"), FROM_REPLY),
        "namespace": Refused(f"{_ONLY_FUNCTIONS}."),
    }

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: ToolArguments

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_call(self.call_id, self.name, self.arguments)


class InputFunctionResult(InputItem):
    other_fields: ClassVar[FieldTable] = dict.fromkeys(
        ("name", "namespace", "caller"), Harmless("`call_id` identifies the call.")
    )

    type: Literal["function_call_output"]
    call_id: str
    output: _Texts

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_result(self.call_id, _text_of(self.output))


def _name_reference(item: Any) -> Any:
    """An item that has only an id is a reference, even without its type."""
    is_reference = isinstance(item, dict) and {k for k in item if item[k] is not None} == {"id"}
    return item | {"type": "item_reference"} if is_reference else item


_Item = Annotated[
    InputMessage | InputReasoning | InputFunctionCall | InputFunctionResult,
    Field(discriminator="type"),
    only_types(
        *("message", "reasoning", "function_call", "function_call_output"),
        remedy="Send messages, reasoning, function calls and their output",
        remedies={"item_reference": f"{_STATELESS}. Set store to false in the Vercel AI SDK"},
    ),
    BeforeValidator(_name_reference),
]


class ResponsesTool(WireModel):
    other_fields: ClassVar[FieldTable] = {
        "output_schema": Harmless("It describes what the client returns."),
        "defer_loading": Refused("Every tool is shown to the model.", neutral=(False,)),
        "allowed_callers": Refused("Only the model calls tools.", neutral=(["direct"],)),
    }

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class NamedFunction(WireModel):
    type: Literal["function"]
    name: str


_ONLY_FUNCTION = only_types("function", remedy=_ONLY_FUNCTIONS)


class AllowedFunctions(WireModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[Annotated[NamedFunction, _ONLY_FUNCTION]] = Field(max_length=MAX_TOOLS)


def _choice_form(choice: Any) -> str:
    if isinstance(choice, dict):
        return str(choice["type"])
    return getattr(choice, "type", "mode")


_Choice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("mode")]
    | Annotated[NamedFunction, Tag("function")]
    | Annotated[AllowedFunctions, Tag("allowed_tools")],
    Discriminator(_choice_form),
    only_types("function", "allowed_tools", remedy=_ONLY_FUNCTIONS),
]


class TextFormat(WireModel):
    other_fields: ClassVar[FieldTable] = {
        "strict": Harmless("The reply always matches the schema."),
        "description": Harmless("The schema constrains decoding, and is not in the prompt."),
    }

    type: Literal["text", "json_object", "json_schema"]
    name: str = "reply"
    definition: dict[str, Any] | None = Field(None, alias="schema")

    @model_validator(mode="after")
    def _require_schema(self) -> Self:
        if (self.type == "json_schema") != (self.definition is not None):
            raise ValueError("It needs a schema if its type is json_schema, and only then")
        return self

    def output_schema(self) -> dict[str, Any] | None:
        return {"type": "object"} if self.type == "json_object" else self.definition

    def echo(self) -> Json:
        named = {} if self.definition is None else {"name": self.name, "schema": self.definition}
        return {"type": self.type, **named}


class TextSettings(WireModel):
    other_fields: ClassVar[FieldTable] = {
        "verbosity": Refused("Ask for it in the prompt.", neutral=("medium",))
    }

    format: TextFormat | None = None


class ReasoningSettings(WireModel):
    other_fields: ClassVar[FieldTable] = {
        "mode": Refused(neutral=("standard",)),
        "context": Refused("The chat template decides.", neutral=("auto",)),
        "generate_summary": Refused("Use 'reasoning.summary'."),
    }

    effort: ReasoningEffort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None


class ResponsesRequest(SamplingFields, TextApiRequest):
    operation = "create_response"
    other_fields: ClassVar[FieldTable] = {
        **dict.fromkeys(("previous_response_id", "conversation"), Refused(f"{_STATELESS}.")),
        "background": Refused("Use a batch, or wait for the response.", neutral=(False,)),
        "background_options": Refused("Use a batch, or wait for the response."),
        "storage_routing": Refused("The server stores no responses."),
        "image": Refused("The model accepts only text."),
        "access_programs": Harmless("It is about OpenAI's own service."),
        "prompt": Refused("The server stores no prompts. Use 'instructions' and 'input'."),
        "context_management": Refused("Shorten 'input' in the client.", neutral=([],)),
        "moderation": Refused("Call /v1/moderations."),
        "store": Harmless("Nothing is stored, and the response says so."),
        "truncation": Harmless("The release decides, and the response says what was dropped."),
        "max_tool_calls": Harmless("It limits only hosted tools."),
        "service_tier": Harmless("There is one tier."),
        "stream_options": Harmless("Its only option pads events."),
        **dict.fromkeys(
            ("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"), CACHE_HINT
        ),
    }

    input: Annotated[list[_Item], string_as_list("content", role="user")] = Field(
        min_length=1, max_length=MAX_MESSAGES
    )
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    stream: bool | None = None
    tools: list[Annotated[ResponsesTool, _ONLY_FUNCTION]] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: _Choice | None = None
    parallel_tool_calls: bool | None = None
    text: TextSettings | None = None
    reasoning: ReasoningSettings | None = None
    chat_template_kwargs: TemplateVariables | None = None
    include: list[str] | None = None  # Other values ask for the output of hosted tools.
    top_logprobs: int | None = Field(None, ge=0, le=20)
    metadata: dict[str, str] | None = Field(None, max_length=16)
    safety_identifier: str | None = None  # the successor of `user`

    @model_validator(mode="after")
    def _merge_synonyms(self) -> Self:
        self.user = self.user or self.safety_identifier
        self.max_tokens = self.max_output_tokens or self.max_tokens
        return self

    @classmethod
    def render_error(cls, error: ModelyardError) -> Json:
        return error_body(with_names(error, _NAMES))

    def to_neutral(self) -> TextRequest:
        transcript = Transcript()
        if self.instructions:
            transcript.add_text("system", self.instructions)
        for item in self.input:
            item.add_to(transcript)
        tools = [
            function_tool(t.name, t.description, t.parameters, t.strict) for t in self.tools or ()
        ]
        effort = self.reasoning.effort if self.reasoning else None
        template = TemplateOptions(self.chat_template_kwargs or {}, effort)
        has_logprobs = self.top_logprobs or _LOGPROBS in (self.include or ())
        options = Options(
            self,
            logprobs=(self.top_logprobs or 0) if has_logprobs else None,
            streamed=bool(self.stream),
            schema=self._format().output_schema(),
        )
        chat = build_chat(transcript.messages(), tools, self._tool_choice(), template)
        return TextRequest(chat, options)

    def renderer(self, reply_id: str, prepared: PreparedRequest) -> Renderer:
        return ResponsesRenderer(
            reply_id,
            prepared,
            self._echo(),
            as_summary=bool(self.reasoning and self.reasoning.summary),
            encodes_reasoning=_ENCRYPTED_REASONING in (self.include or ()),
        )

    def _format(self) -> TextFormat:
        return (self.text and self.text.format) or TextFormat.model_construct(type="text")

    def _tool_choice(self) -> ToolChoice:
        choice, parallel = self.tool_choice, self.parallel_tool_calls is not False
        if isinstance(choice, NamedFunction):
            return ToolChoice("required", [choice.name], parallel)
        if isinstance(choice, AllowedFunctions):
            return ToolChoice(choice.mode, [tool.name for tool in choice.tools], parallel)
        return ToolChoice(choice or "auto", None, parallel)

    def _echo(self) -> Json:
        """Return the settings that a response repeats."""
        as_sent = {"model", "instructions", "temperature", "top_p", "reasoning", "tool_choice"}
        settings = self.model_dump(include=as_sent)
        return settings | {
            "max_output_tokens": self.max_tokens,
            "metadata": self.metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": {"format": self._format().echo()},
            "tool_choice": settings["tool_choice"] or "auto",
            "tools": [
                tool.model_dump() | {"strict": bool(tool.strict)} for tool in self.tools or ()
            ],
        }
