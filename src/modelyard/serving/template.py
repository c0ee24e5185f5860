"""Chat templates, rendered as transformers renders them, in a sandbox and a helper process."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from itertools import dropwhile, pairwise
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.isolation import OverLimitError, call_isolated, give_way_after

MAX_TEMPLATE_CHARACTERS, MAX_TEMPLATE_SECONDS = 200_000, 2
MAX_RENDERED_CHARACTERS = 16_000_000  # twice the largest request
_USUAL_SECONDS, _USUAL_SECONDS_PER_MESSAGE = 0.1, 0.001  # far more than real templates take


class _GenerationTag(Extension):
    """`{% generation %}` marks assistant tokens for training, and has no effect here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's filter escapes HTML


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals["raise_exception"] = _raise_exception
_SANDBOX.globals["strftime_now"] = lambda format: datetime.now().strftime(format)


@dataclass(frozen=True)
class ChatTemplate:
    """A template's methods block while a helper process works, so call them from a thread."""

    source: str
    special_tokens: Mapping[str, str]

    def validate(self) -> None:
        """Raise unless the template compiles within the limits."""
        if len(self.source) > MAX_TEMPLATE_CHARACTERS:
            raise _invalid(f"is over the limit of {MAX_TEMPLATE_CHARACTERS:,} characters")
        try:
            call_isolated(MAX_TEMPLATE_SECONDS, _validate, self.source)
        except OverLimitError as limit:
            raise _invalid(f"needs {limit} to compile") from None

    def variable_names(self) -> frozenset[str]:
        """Return the names of the variables that the template reads from its caller."""
        return _variable_names(self.source)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Any = None,
        *,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        hint = _hint_if_rejected([message["role"] for message in messages], variables or ())
        context = {
            "documents": None,
            **(variables or {}),
            **self.special_tokens,
            "messages": messages,
            "add_generation_prompt": add_generation_prompt,
            "tools": tools,
        }
        try:
            return call_isolated(MAX_TEMPLATE_SECONDS, _render, self.source, context, hint)
        except OverLimitError as limit:
            raise _over_limit(f"needs {limit}") from None


def _hint_if_rejected(roles: list[str], variables: Collection[str]) -> str:
    """Say how to fix the orders of roles that strict templates, such as Gemma's, reject."""
    turns = list(dropwhile(lambda role: role == "system", roles))
    if turns[:1] == ["assistant"]:
        hint = (
            "The chat opens with an assistant message. Put a short user message before it, "
            "move it into the system message, or release the model with generation.persona."
        )
    elif "system" in turns:
        hint = "Move every system message into one at the start."
    elif any(a == b != "tool" for a, b in pairwise(turns)):
        hint = "Join the consecutive messages that have the same role."
    else:
        hint = "Change their roles or their order."
    return f"{hint} Or change the value of {', '.join(variables)}." if variables else hint


@lru_cache(maxsize=64)
def _variable_names(source: str) -> frozenset[str]:
    try:
        return call_isolated(MAX_TEMPLATE_SECONDS, _find_variables, source)
    except OverLimitError as limit:
        raise _invalid(f"needs {limit} to compile") from None


# The rest runs in the helper process.


@lru_cache(maxsize=64)
def _compile(source: str) -> Template:
    try:
        return _SANDBOX.from_string(source)
    except (TemplateError, SyntaxError, RecursionError, ValueError) as error:
        raise _invalid(f"is not valid Jinja: {error!s:.300}") from None


def _validate(source: str) -> None:
    _compile(source)


def _find_variables(source: str) -> frozenset[str]:
    _compile(source)
    tree = _SANDBOX.parse(source)
    # Jinja also counts as undeclared a local name that is assigned inside an `if`.
    first_uses = {name.name: name.ctx for name in reversed(list(_names_in_order(tree)))}
    inputs = {name for name, use in first_uses.items() if use == "load"}
    inputs |= {
        test.node.name
        for test in tree.find_all(nodes.Test)
        if test.name in ("defined", "undefined") and isinstance(test.node, nodes.Name)
    }
    return frozenset(meta.find_undeclared_variables(tree) & inputs)


def _names_in_order(node: nodes.Node) -> Iterator[nodes.Name]:
    """Yield names in the order of evaluation, in which a value comes before its assignment."""
    if isinstance(node, nodes.Name):
        yield node
    children = list(node.iter_child_nodes())
    for child in reversed(children) if isinstance(node, nodes.Assign) else children:
        yield from _names_in_order(child)


def _render(source: str, variables: dict[str, Any], hint: str) -> str:
    template = _compile(source)
    give_way_after(_USUAL_SECONDS + _USUAL_SECONDS_PER_MESSAGE * len(variables["messages"]))
    try:
        text = template.render(variables)
    except MemoryError:
        raise
    except Exception as error:  # a template can raise any exception
        raise ModelyardError(
            Code.INVALID_REQUEST,
            f"The model's chat template rejected these messages: {str(error).rstrip('.!'):.500}.",
            hint,
        ) from None
    if len(text) > MAX_RENDERED_CHARACTERS:
        raise _over_limit(f"writes over {MAX_RENDERED_CHARACTERS:,} characters")
    return text


def _invalid(problem: str) -> ModelyardError:
    hint = "Fix the template, and release again."
    return ModelyardError(Code.INVALID_SPEC, f"The chat template {problem}.", hint)


def _over_limit(problem: str) -> ModelyardError:
    return ModelyardError(
        Code.INVALID_REQUEST,
        f"The model's chat template {problem} for these messages, and was stopped.",
        "Send fewer messages, or release the model with another generation.chat_template.",
    )
