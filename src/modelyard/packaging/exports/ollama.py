"""An Ollama Modelfile with a release's settings.

Ollama formats chats with Go templates, not Jinja. The Go template is derived from sample chats:
it writes the text that the Jinja template put around each message.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from modelyard.core.errors import ModelyardError
from modelyard.packaging.exports.base import ExportSource

MODELFILE = "Modelfile"

_PLACEHOLDER = re.compile(r"Modelyard\dPlaceholder")
_TWO_TURNS = ("user", "assistant", "user")
_THREE_TURNS = (*_TWO_TURNS, "assistant", "user")
_GO_ESCAPES = {'"': r"\x22", "\\": r"\\", "\n": r"\n", "\t": r"\t"}


class Modelfile(NamedTuple):
    text: str
    warnings: list[str]


class _Separators(NamedTuple):
    """The text that a chat template writes around the messages of a chat."""

    start: str
    before_assistant: str
    before_user: str  # Except the first.
    end: str  # It includes the generation prompt.
    around_system: Sequence[str]  # It replaces `start`. It is empty if there is no system role.


def write_modelfile(source: ExportSource, template: str | None, bos: str) -> Modelfile:
    """Return the Modelfile for a standalone chat template. Ollama adds `bos` to prompts itself."""
    lines = [f"FROM ./{source.manifest.weights}"]
    warnings: list[str] = []
    if not template:
        lines.append("TEMPLATE {{ .Prompt }}")
    elif separators := _find_separators(source, template, bos):
        lines.append(f'TEMPLATE """{_go_template(separators)}"""')
        warnings += _template_warnings(template, separators)
    else:
        warnings.append(
            "The chat template could not be translated for Ollama, which may format chats "
            "differently. Add a TEMPLATE to the Modelfile, or use llama-server."
        )
    # The template has the system prompt too, so one that cannot be quoted still takes effect.
    if (system := source.generation.system_prompt) and template and _is_quotable(system):
        lines.append(f'SYSTEM """{system}"""')
    lines += [f"PARAMETER {name} {value}" for name, value in _parameters(source)]
    end_tokens = filter(None, map(source.tokenizer.id_to_token, source.end_tokens))
    for stop in dict.fromkeys([*source.stops, *end_tokens]):
        if _is_quotable(stop):
            lines.append(f'PARAMETER stop """{stop}"""')
        else:
            warnings.append(f"A Modelfile cannot quote the stop string {stop!r}, so it lacks it.")
    if "-of-" in source.manifest.weights:
        warnings.append(
            "Ollama needs one GGUF file. Join the parts with `llama-gguf-split --merge`, and name "
            "the result in the Modelfile's FROM line."
        )
    return Modelfile("\n".join([*lines, ""]), warnings)


def _parameters(source: ExportSource) -> list[tuple[str, float]]:
    sampling = source.sampling
    parameters = {
        "num_ctx": source.context,
        "num_predict": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repeat_penalty": sampling.repetition_penalty,
        "repeat_last_n": source.context,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "seed": source.seed,
    }
    return [(name, value) for name, value in parameters.items() if value is not None]


def _is_quotable(text: str) -> bool:
    """Ollama's parser has no escapes, and it drops the characters that are not printable."""
    return '"""' not in text and all(c.isprintable() or c in "\n\r\t" for c in text)


def _find_separators(source: ExportSource, template: str, bos: str) -> _Separators | None:
    """Return None unless the separators of a short chat also reproduce the other sample chats."""

    def split(*roles: str) -> list[str]:
        contents = [f"Modelyard{index}Placeholder" for index in range(len(roles))]
        chat = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=True)]
        try:
            prompt = source.render(template, chat, {}).removeprefix(bos)
        except ModelyardError:
            return []
        return _PLACEHOLDER.split(prompt) if _PLACEHOLDER.findall(prompt) == contents else []

    if not (parts := split(*_TWO_TURNS)):
        return None
    start, before_assistant, before_user, end = parts
    around_system = split("system", "user")[:2]
    for roles, turns in ((("user",), 0), (_THREE_TURNS, 2)):
        rest = [*[before_assistant, before_user] * turns, end]
        if split(*roles) != [start, *rest]:
            return None
        if around_system and split("system", *roles) != [*around_system, *rest]:
            return None
    return _Separators(start, before_assistant, before_user, end, around_system)


def _go_template(separators: _Separators) -> str:
    start, before_assistant, before_user, end = map(_go_text, separators[:4])
    if separators.around_system:
        with_system = "{{ .System }}".join(map(_go_text, separators.around_system))
        start = "{{ if .System }}" + with_system + "{{ else }}" + start + "{{ end }}"
    lines = [
        start,
        '{{- $role := "" }}',
        '{{- range .Messages }}{{ if ne .Role "system" }}',
        '{{- if eq .Role "assistant" }}' + before_assistant,
        "{{- else if $role }}" + before_user,
        "{{- end }}{{ .Content }}{{ $role = .Role }}",
        "{{- end }}{{ end }}",
        '{{- if ne $role "assistant" }}' + end + "{{ end }}",
    ]
    return "\n".join(lines)


def _go_text(text: str) -> str:
    """Write text as a Go string, which neither the template's parser nor the Modelfile's reads."""
    escaped = (_GO_ESCAPES.get(c, c if c.isprintable() else f"\\U{ord(c):08x}") for c in text)
    return '{{ "' + "".join(escaped) + '" }}'


def _template_warnings(template: str, separators: _Separators) -> Iterator[str]:
    if not separators.around_system:
        yield "The chat template takes no system message, so Ollama leaves out any that it gets."
    if re.search("tool|think|reasoning", template):
        yield "The Modelfile's template covers plain chats, with no tool calls or parsed reasoning."
    if "strftime_now" in template:
        yield "Any date that the chat template writes is fixed at today's in the Modelfile."
