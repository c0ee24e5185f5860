"""Generate docs/reference.md from the code. A test checks that the page is up to date."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel

from modelyard.cli.app import EXIT_STATUSES, app
from modelyard.core.errors import Code
from modelyard.core.settings import Settings
from modelyard.core.validation import keys_of
from modelyard.schemas.policy import Policy
from modelyard.schemas.spec import Spec
from modelyard.schemas.suites import Suite
from modelyard.serving.protocol.fields import (
    Harmless,
    Refused,
    WireModel,
    field_table,
    nested_models,
)
from modelyard.serving.protocol.registry import REQUESTS
from modelyard.serving.protocol.tokenization import DetokenizeRequest, TokenizeRequest

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"


def _commands(group: Any, prefix: str = "modelyard") -> Iterator[tuple[str, Any]]:
    """Yield each command with its full name, in the order that `--help` lists them."""
    for names in group.sections().values():
        for name in names:
            if hasattr(command := group.commands[name], "commands"):
                yield from _commands(command, f"{prefix} {name}")
            else:
                yield f"{prefix} {name}", command


def _command_rows(root: Any) -> Iterator[str]:
    for name, command in _commands(root):
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        usage = " ".join(
            [name, *(p.metavar if p.required else f"[{p.metavar}]" for p in arguments)]
        )
        flags = ", ".join(f"`{p.opts[0]}`" for p in command.params if p not in arguments)
        yield f"| `{usage}` | {' '.join(command.help.split())} | {flags} |"


def _option_rows(root: Any) -> Iterator[str]:
    """Yield a row for each flag. If commands describe it differently, use the first one's help."""
    options: dict[str, Any] = {}
    for _, command in _commands(root):
        for option in (p for p in command.params if p.param_type_name == "option"):
            options.setdefault(f"{', '.join(option.opts)} {option.metavar or ''}".strip(), option)
    for flag, option in options.items():
        default = f" The default is {option.default}." if option.default else ""
        yield f"| `{flag}` | {option.help}{default} |"


def _key_rows(model: type[BaseModel]) -> Iterator[str]:
    yield "| Key | Meaning |\n|---|---|"
    for key, field in keys_of(model):
        if field.description:
            is_number = type(field.default) in (int, float)
            default = f" The default is {field.default:g}." if is_number else ""
            yield f"| `{key}` | {field.description}{default} |"


def _treatments(model: type[WireModel], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield each field at every depth, and what is done with it."""
    for name, field in model.model_fields.items():
        yield (key := prefix + (field.alias or name)), "Honoured."
        for inner in nested_models(model).get(name, ()):
            yield from _treatments(inner, f"{key}.")
    for name, rule in field_table(model).items():
        yield prefix + name, _describe(rule)


def _describe(rule: Harmless | Refused) -> str:
    if isinstance(rule, Harmless):
        return f"Ignored. {rule.reason}"
    neutral = " or ".join(f"`{json.dumps(value)}`" for value in rule.neutral)
    return f"400{f' unless it is {neutral}' if neutral else ''}. {rule.remedy}"


def _request_rows() -> Iterator[str]:
    tokenizing = {"/tokenize": TokenizeRequest, "/detokenize": DetokenizeRequest}
    for path, kind in (REQUESTS | tokenizing).items():
        fields: dict[str, list[str]] = {}
        for name, treatment in dict.fromkeys(_treatments(kind)):
            fields.setdefault(treatment, []).append(f"`{name}`")
        yield f"\n### {path}\n\n| Fields | Treatment |\n|---|---|"
        for treatment in sorted(fields, key=lambda text: "HI4".index(text[0])):
            yield f"| {', '.join(fields[treatment])} | {treatment} |"


def page() -> str:
    root = typer.main.get_command(app)
    lines = [
        "# Reference\n\n`make docs` writes this page from the code.",
        "\n## Commands\n\nREF is `model:v3`, or `model` for its live release.\n",
        "| Command | What it does | Options |\n|---|---|---|",
        *_command_rows(root),
        "\n| Option | Meaning |\n|---|---|",
        *_option_rows(root),
        "\n## Spec\n\nPut these keys in a TOML file for `-f`, "
        "or pass them with `--set key=value`.\n",
        *_key_rows(Spec),
        "\n## Policy\n\nSet these with `modelyard policy MODEL --set key=value`. "
        "`null` unsets a key.\n",
        *_key_rows(Policy),
        "\n## Suite\n\n`modelyard regress` reads these keys. "
        "Each `[[case]]` has one table for each check.\n",
        *_key_rows(Suite),
        "\n## Settings\n\nSet these as `MODELYARD_<KEY>` variables, "
        "or in `modelyard.toml` in the home. "
        "Variables override the file. `HF_*` and `AWS_*` variables work as usual.\n",
        *_key_rows(Settings),
        "\n## Request fields\n\nA null never gets a 400 from these tables. "
        "A field that is not listed is [accepted, and named in a header](api.md#request-fields).",
        *_request_rows(),
        f"\n## Errors\n\n{EXIT_STATUSES}\n",
        "| Code | HTTP status | Exit status |\n|---|---|---|",
        *(f"| `{code.text}` | {code.http_status} | {code.exit_status} |" for code in Code),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
