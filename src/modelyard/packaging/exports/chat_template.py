"""A release's prompt format as one self-contained Jinja template.

The system prompt and template variables become statements before the template's own text. They
use only what both Jinja and llama.cpp's implementation of it support.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from modelyard.core.errors import ModelyardError
from modelyard.packaging.exports.base import ExportSource
from modelyard.schemas.spec import Persona

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})
_UNDEFINED = "modelyard_undefined"  # Assigning a name that does not exist unsets a variable.
_SYSTEM_MESSAGES = 'messages | selectattr("role", "equalto", "system") | list'


def standalone_templates(
    source: ExportSource, runtime_variables: Mapping[str, Any]
) -> dict[str, str]:
    """Return the templates that the release has, named `default` and `tool_use`.

    `runtime_variables` has an example of each variable that the runtime passes unasked.
    """
    generation, prompting = source.generation, source.prompting
    if generation.persona:
        templates = {"default": _persona_template(generation.persona, source.added_bos)}
    elif generation.chat_template:
        templates = {"default": generation.chat_template}
    else:
        named = {"default": prompting.chat_template, "tool_use": prompting.tool_chat_template}
        templates = {name: text for name, text in named.items() if text and named["default"]}
    # `trim_blocks` drops the newline after each statement.
    return {
        name: "".join(f"{line}\n" for line in _preamble(source, text, runtime_variables)) + text
        for name, text in templates.items()
    }


def template_warnings(source: ExportSource) -> Iterator[str]:
    generation = source.generation
    if generation.persona:
        yield (
            "The persona is exported as a chat template, which uses its default names whatever a "
            "message's name is, and does not shorten a long memory."
        )
    texts = [generation.system_prompt, generation.chat_template_kwargs]
    if found := [t for t in source.control_tokens if t in json.dumps(texts, ensure_ascii=False)]:
        yield (
            f"The system prompt or a template variable contains {found[0]}. Modelyard tokenizes "
            "that as plain text, but other programs read it as a control token."
        )


def is_fixed(template: str, variable: str) -> bool:
    """Return whether a standalone template ignores the value that a request gives a variable."""
    return any(line.startswith(f"{{% set {variable} = ") for line in template.split("\n"))


def sample_prompt(source: ExportSource, template: str, variables: Mapping[str, Any]) -> str:
    """Render a chat of one message. Return "" if the template rejects it."""
    try:
        return source.render(template, [{"role": "user", "content": "Hello"}], variables)
    except ModelyardError:
        return ""


def _preamble(
    source: ExportSource, template: str, runtime_variables: Mapping[str, Any]
) -> Iterator[str]:
    tokens, variables = source.prompting.special_tokens, source.generation.chat_template_kwargs
    mentioned = set(re.findall(r"\w+", template))
    for name, token in tokens.items():
        if name in mentioned and runtime_variables.get(name) != token:
            yield _assign(name, _literal(token))
    for name, value in variables.items():
        if name in runtime_variables and name in mentioned:
            yield _assign(name, _literal(value))
        elif name in mentioned:
            yield f"{{% if {name} is not defined %}}{_assign(name, _literal(value))}{{% endif %}}"
    for name, value in runtime_variables.items():
        if name in mentioned and name not in {*tokens, *variables}:
            passed = sample_prompt(source, template, variables | {name: value})
            if passed != sample_prompt(source, template, variables):
                yield _assign(name, _UNDEFINED)
    if "tools" in mentioned:  # Without tools, transformers passes none and llama.cpp nothing.
        unset = sample_prompt(source, f"{_assign('tools', _UNDEFINED)}\n{template}", variables)
        if unset != sample_prompt(source, template, variables):
            yield f"{{% if not tools %}}{_assign('tools', 'none')}{{% endif %}}"
    if prompt := source.generation.system_prompt:
        system = _literal([{"role": "system", "content": prompt}])
        prepend = _assign("messages", f"{system} + messages")
        yield f"{{% if not ({_SYSTEM_MESSAGES}) %}}{prepend}{{% endif %}}"


def _persona_template(persona: Persona, bos: str) -> str:
    names = {"bot_name": _literal(persona.bot_name), "user_name": _literal(persona.user_name)}

    def output(template: str, **expressions: str) -> str:
        parts = re.split(r"{(\w+)}", template)  # The fields are at the odd positions.
        fields = names | expressions
        terms = [fields[part] if index % 2 else _literal(part) for index, part in enumerate(parts)]
        return "{{ " + " + ".join(terms) + " }}"

    scene = '(system[1:] | map(attribute="content") | join("\\n"))'
    return "".join(
        [
            _assign("system", _SYSTEM_MESSAGES),
            f"{{{{ {_literal(bos)} }}}}",
            "{% if system and system[0].content %}",
            output(persona.memory, memory="system[0].content"),
            "{% endif %}{% if system | length > 1 %}",
            output(persona.prompt, prompt=scene),
            '{% endif %}{% for message in messages %}{% if message.role == "assistant" %}',
            output(persona.bot_turn, message="message.content"),
            '{% elif message.role != "system" %}',
            output(persona.user_turn, message="message.content"),
            "{% endif %}{% endfor %}{% if add_generation_prompt %}",
            output(persona.response),
            "{% endif %}",
        ]
    )


def _assign(name: str, expression: str) -> str:
    return f"{{% set {name} = {expression} %}}"


def _literal(value: Any) -> str:
    """Write a JSON value as a Jinja expression. llama.cpp reads no Unicode escape or exponent."""
    match value:
        case str():
            return f'"{value.translate(_ESCAPES)}"'
        case list():
            return f"[{', '.join(map(_literal, value))}]"
        case dict():
            pairs = (f"{_literal(key)}: {_literal(item)}" for key, item in value.items())
            return f"{{ {', '.join(pairs)} }}"
        case float():
            return np.format_float_positional(value, trim="0")
        case _:
            return str(value).lower()
