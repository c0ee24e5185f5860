"""Merges a release's and a request's template variables, and maps `reasoning_effort` onto them."""

from collections.abc import Collection, Mapping
from typing import Any

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.generation import TemplateOptions, is_reserved_variable
from modelyard.serving.reasoning.base import ReasoningFormat

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # Granite 3 and DeepSeek read the second.


def resolve_variables(
    defaults: Mapping[str, Any],
    request: TemplateOptions,
    known: Collection[str],
    reasoning: ReasoningFormat | None,
) -> dict[str, Any]:
    """Return the variables to render with. Raise for any that would have no effect.

    `known` has the variables that the template reads.
    """
    require_known(defaults, known, reasoning, in_spec=True)
    require_known(request.variables, known, reasoning, in_spec=False)
    effort = request.reasoning_effort
    mapped = _map_effort(effort, known, reasoning) if effort else {}
    for name, value in mapped.items():
        if request.variables.get(name, value) != value:
            message = f"'reasoning_effort' contradicts 'chat_template_kwargs.{name}'."
            raise ModelyardError(Code.INVALID_REQUEST, message, "Send only one of them.")
    return {**defaults, **mapped, **request.variables}


def require_known(
    variables: Mapping[str, Any],
    known: Collection[str],
    reasoning: ReasoningFormat | None,
    *,
    in_spec: bool,
) -> None:
    for name, value in variables.items():
        is_already_off = name in _THINKING_SWITCHES and value is False and not reasoning
        if name not in known and not is_already_off:
            key = "generation.chat_template_kwargs" if in_spec else "chat_template_kwargs"
            names = ", ".join(sorted(each for each in known if not is_reserved_variable(each)))
            raise ModelyardError(
                Code.INVALID_SPEC if in_spec else Code.INVALID_REQUEST,
                f"The model's chat template does not read '{key}.{name}'.",
                f"Leave it out. The template reads {names or 'no variables':.300}.",
            )


def _map_effort(
    effort: str, known: Collection[str], reasoning: ReasoningFormat | None
) -> dict[str, Any]:
    mapped: dict[str, Any] = {
        name: effort != "none" for name in _THINKING_SWITCHES if name in known
    }
    if effort == "on" and not (mapped or reasoning):
        message = "This model does not reason."
        raise ModelyardError(Code.UNSUPPORTED, message, "Leave out 'reasoning_effort'.")
    if effort == "on":
        return mapped
    if "reasoning_effort" in known and not (mapped and effort == "none"):
        if reasoning and reasoning.efforts and effort not in reasoning.efforts:
            message = f"This model has no 'reasoning_effort' of {effort}."
            hint = f"Use one of {', '.join(reasoning.efforts)}."
            raise ModelyardError(Code.UNSUPPORTED, message, hint)
        mapped["reasoning_effort"] = effort
    if not mapped and (reasoning or effort != "none"):
        message = "This model's chat template has no variable for 'reasoning_effort' to set."
        raise ModelyardError(Code.UNSUPPORTED, message, "Leave it out.")
    return mapped
