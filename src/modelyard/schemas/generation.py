"""Dialect-neutral types for text generation requests and their results."""

import json
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

Finish = Literal["stop", "length", "tool_calls", "content_filter"]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Message = dict[str, Any]  # A string role and content, plus any keys that chat templates read.
Tool = dict[str, Any]  # A tool definition in OpenAI's format.
Prompt = str | list[Message]

MAX_CHOICES, MAX_MESSAGES, MAX_TOOLS = 16, 4096, 128
MAX_TEMPLATE_VARIABLES, MAX_TEMPLATE_VARIABLE_CHARACTERS = 32, 32_000

# The server sets the first three, and the rest are the functions that templates call.
_RESERVED_VARIABLES = (
    *("messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"),
    *("range", "dict", "namespace", "cycler", "joiner", "lipsum"),
)


def is_reserved_variable(name: str) -> bool:
    return name in _RESERVED_VARIABLES or name.endswith("_token")


def _validate_variables(variables: dict[str, Any]) -> dict[str, Any]:
    for name in variables:
        if is_reserved_variable(name):
            raise ValueError(f"The server sets {name:.80}, so leave it out")
    try:
        size = len(json.dumps(variables, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        raise ValueError("Its values must be JSON values") from None
    if size > MAX_TEMPLATE_VARIABLE_CHARACTERS:
        raise ValueError(f"Its limit is {MAX_TEMPLATE_VARIABLE_CHARACTERS:,} characters of JSON")
    return variables


TemplateVariables = Annotated[
    dict[str, Any], Field(max_length=MAX_TEMPLATE_VARIABLES), AfterValidator(_validate_variables)
]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_Stop = Annotated[str, Field(min_length=1, max_length=256)]
StopStrings = Annotated[list[_Stop], BeforeValidator(_as_list), Field(max_length=16)]


class Sampling(BaseModel):
    """Sampling parameters that a release sets and a request may override. None means unset."""

    temperature: float | None = Field(None, ge=0, le=2, description="1 unless set; 0 is greedy.")
    top_p: float | None = Field(None, ge=0, le=1, description="Nucleus sampling; off unless set.")
    top_k: int | None = Field(
        None, ge=-1, le=1_000_000, description="Keep the k likeliest tokens; 0 or -1 is off."
    )
    min_p: float | None = Field(
        None, ge=0, le=1, description="Drop tokens below this fraction of the top probability."
    )
    presence_penalty: float | None = Field(None, ge=-2, le=2, description="As OpenAI's.")
    frequency_penalty: float | None = Field(None, ge=-2, le=2, description="As OpenAI's.")
    repetition_penalty: float | None = Field(
        None, gt=0, le=2, description="As transformers'; 1 is off."
    )
    max_tokens: int | None = Field(
        None, ge=1, description="The most tokens to generate; the rest of the context unless set."
    )
    seed: int | None = Field(None, description="Makes sampling repeatable.")
    stop: StopStrings | None = Field(None, description="Up to 16 strings that end a reply.")

    def over(self, defaults: "Sampling") -> "Sampling":
        """Return these parameters, with unset ones taken from `defaults`."""
        values = {
            name: getattr(defaults if getattr(self, name) is None else self, name)
            for name in Sampling.model_fields
        }
        return Sampling.model_construct(**values)


@dataclass(frozen=True, slots=True)
class OutputGrammar:
    """A constraint other than a JSON schema. Engines get it as a grammar in their own syntax."""

    kind: Literal["choice", "regex", "grammar"]
    source: str | tuple[str, ...]  # The choices, a regex, or a grammar in GBNF or Lark.


@dataclass(frozen=True, slots=True)
class Options:
    """All of a request's parameters except its prompt."""

    sampling: Sampling = field(default_factory=lambda: Sampling())
    n: int = 1
    logprobs: int | None = None  # How many top alternatives to return with each token's logprob.
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    ignore_eos: bool = False
    every_token: bool = False  # Return every sampled token id, even if that prevents streaming.
    stops: Sequence[str] = ()  # Replaces `sampling.stop`, adding the prompt format's stop strings.
    streamed: bool = True  # If False, tokens after the first may arrive in groups.
    schema: dict[str, Any] | None = None  # A JSON Schema that constrains the reply.
    grammar: OutputGrammar | None = None  # Constrains the reply in place of a schema.
    constraint_field: str = "response_format"  # What errors call the schema or the grammar.
    speculative: bool = True  # If False, our own engine checks no drafts for this request.

    @property
    def is_constrained(self) -> bool:
        return self.schema is not None or self.grammar is not None


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    logprob: float | None = None
    piece: bytes = b""
    alternatives: tuple["Token", ...] = ()


@dataclass(frozen=True, slots=True)
class Call:
    """A tool call."""

    id: str
    name: str
    arguments: str  # Encoded as JSON.


@dataclass(frozen=True, slots=True)
class Scored:
    """A best-of-N candidate and its score."""

    text: str
    score: float


@dataclass(slots=True)
class Delta:
    """The next chunk of reply `index`, or the whole reply once its chunks are merged."""

    index: int
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    count: int = 0  # The number of tokens sampled; an engine may list fewer in `tokens`.
    finish: Finish | None = None
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    candidates: list[Scored] = field(default_factory=list)  # Best-of-N candidates, best first.
    read: int = 0  # Prompt tokens, which an external endpoint reports only at the end.
    reasoning_count: int = 0  # The tokens that were sampled as reasoning, with its markers.
    stop_string: str | None = None  # The one that ended the reply, if any did.

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.calls += later.calls
        self.candidates += later.candidates
        self.tokens += later.tokens
        self.count += later.count
        self.read += later.read
        self.reasoning_count += later.reasoning_count
        self.finish, self.stop_string = later.finish, later.stop_string


async def collect_replies(deltas: AsyncGenerator[Delta, None]) -> list[Delta]:
    """Merge a stream of deltas into whole replies, in index order."""
    replies: dict[int, Delta] = {}
    async with aclosing(deltas):
        async for delta in deltas:
            replies.setdefault(delta.index, Delta(delta.index)).extend(delta)
    return [replies[index] for index in sorted(replies)]


@dataclass(frozen=True, slots=True)
class TemplateOptions:
    """How one request is rendered. Its variables override the release's, one by one."""

    variables: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: ReasoningEffort | Literal["on"] | None = None  # "on" is the model's own.
    reasoning_budget: int | None = None  # After so many tokens of reasoning, the answer must start.
    skip_reasoning: bool = False  # End the prompt where the answer starts.
    content_as_parts: bool = False  # Give each message's content as a list of one text part.
    add_generation_prompt: bool = True  # End the prompt with the start of an assistant's turn.
    # Assistant prefill: end the prompt inside the final message, which must be the assistant's.
    # It overrides `add_generation_prompt`, and the reply has only the text that follows.
    continue_final_message: bool = False


NO_TEMPLATE_OPTIONS = TemplateOptions()


@dataclass(frozen=True, slots=True)
class Chat:
    messages: list[Message]
    tools: Sequence[Tool] = ()
    must_call: Sequence[Tool] = ()  # The reply must call one of these tools.
    template: TemplateOptions = NO_TEMPLATE_OPTIONS
    parallel_calls: bool = True  # If False, the reply has at most one tool call.


@dataclass(frozen=True, slots=True)
class Prepared:
    """A tokenized prompt that fits the context, with what is needed to parse its reply."""

    ids: list[int]
    messages: list[Message] | None = None  # A chat's messages, after truncation.
    tools: Sequence[Tool] = ()
    cut_messages: int = 0
    cut_tokens: int = 0
    lead: str = ""  # The start of the reply, if the prompt ends with it.
    text: str = ""  # Replaces `ids` for an external endpoint that does not accept messages.
    template: TemplateOptions = NO_TEMPLATE_OPTIONS
    must_call: bool = False  # Whether the reply is constrained to one tool call.
    parallel_calls: bool = True


@dataclass(frozen=True, slots=True)
class Completion:
    prompt: list[int]
    replies: list[Delta]
