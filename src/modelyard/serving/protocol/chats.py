"""What every dialect does alike when it turns its messages and tools into a neutral `Chat`."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator
from pydantic_core import from_json

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.generation import NO_TEMPLATE_OPTIONS, Chat, Message, TemplateOptions, Tool


def join_texts(texts: Iterable[str]) -> str:
    """Join a message's text parts as vLLM does, so that no two words run together."""
    return "\n".join(texts)


def _parse_arguments(value: Any) -> Any:
    if not isinstance(value, str):
        return {} if value is None else value
    try:
        return from_json(value, allow_inf_nan=False) if value.strip() else {}
    except ValueError:
        raise ValueError("It should be a JSON object") from None


# The arguments of an earlier call, parsed as chat templates expect them. "" means that it had none.
ToolArguments = Annotated[dict[str, Any], BeforeValidator(_parse_arguments)]


def function_tool(
    name: str,
    description: str | None = None,
    parameters: Mapping[str, Any] | None = None,
    strict: bool | None = None,
) -> Tool:
    """Return a tool's definition, as chat templates expect it.

    The arguments of every call to a `strict` tool match its schema.
    """
    function = {
        "name": name,
        "description": description,
        "parameters": parameters,
        "strict": strict or None,
    }
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def tool_call(id: str, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return an item of a message's `tool_calls`, as chat templates expect it."""
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


@dataclass(frozen=True, slots=True)
class ToolChoice:
    """Whether a reply calls tools, which of them, and how many."""

    mode: Literal["none", "auto", "required"] = "auto"
    names: Collection[str] | None = None  # The only tools that it may call. None allows all.
    parallel: bool = True  # If False, it makes at most one call.


def build_chat(
    messages: list[Message],
    tools: Sequence[Tool],
    choice: ToolChoice,
    template: TemplateOptions = NO_TEMPLATE_OPTIONS,
) -> Chat:
    """Return the chat, or raise a ModelyardError if `choice` needs a tool that is not offered.

    A required call is constrained to the allowed tools. An optional one cannot be, so then the
    model is shown no others.
    """
    if choice.mode == "none":
        return Chat(messages, template=template)
    offered = {tool["function"]["name"] for tool in tools}
    names = offered if choice.names is None else set(choice.names)
    if names - offered or (choice.mode == "required" and not names):
        message = "'tool_choice' asks for a tool that is not in 'tools'."
        raise ModelyardError(Code.INVALID_REQUEST, message, "Add the tool.", param="tool_choice")
    allowed = [tool for tool in tools if tool["function"]["name"] in names]
    if choice.mode == "required":
        return Chat(messages, tools, allowed, template, choice.parallel)
    return Chat(messages, allowed, (), template, choice.parallel)
