"""Validation of user input, with one-line errors that suggest a fix for a misspelt key."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, Self, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import InitErrorDetails

from modelyard.core.errors import Code, ModelyardError

M = TypeVar("M", bound=BaseModel)

# Where a field has several types, pydantic's location goes on to name one, such as `list[str]`.
_UNION_MEMBER = re.compile(r"[A-Z_]|.*\[|(str|int|float|bool)$")


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Extensible(Strict):
    """A table of checks. It also holds tables for registered checks that it has no field for.

    Only the check registry can validate those, so a client passes them on. A value that is not a
    table, or a key that looks like a misspelt field, is still refused here.
    """

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _refuse_mistakes(self) -> Self:
        fields = type(self).model_fields
        for key, value in (self.model_extra or {}).items():
            is_typo = difflib.get_close_matches(key.lower(), fields, cutoff=0.8)
            if is_typo or not isinstance(value, dict):
                error = InitErrorDetails(type="extra_forbidden", loc=(key,), input=value)
                raise ValidationError.from_exception_data(type(self).__name__, [error])
        return self


def parse(model: type[M], data: Any, code: Code = Code.INVALID_SPEC) -> M:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise explain(model, error.errors(), code) from None


def parse_json(model: type[M], body: bytes) -> M:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        raise explain(model, error.errors(), Code.INVALID_REQUEST) from None


def explain(
    model: type[BaseModel], problems: Sequence[Mapping[str, Any]], code: Code
) -> ModelyardError:
    """Turn the first of pydantic's errors about `model` into a one-line error with a hint."""
    # A misspelt key also makes the right one missing; the misspelling is the cause.
    problem = next((p for p in problems if p["type"] == "extra_forbidden"), problems[0])
    error = _describe(model, problem, code)
    names = takewhile(lambda part: not _UNION_MEMBER.match(part), map(str, problem["loc"]))
    error.param = ".".join(names)[:200] or None
    return error


def _describe(model: type[BaseModel], problem: Mapping[str, Any], code: Code) -> ModelyardError:
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        return ModelyardError(code, f"Unknown key '{key}'.", _suggest(key, model))
    if problem["type"] == "missing":
        return ModelyardError(code, f"The key '{key}' is missing.", "Add it.")
    if problem["type"] == "json_invalid":
        return ModelyardError(code, "The body is not valid JSON.", f"{problem['ctx']['error']}.")
    if problem["type"] == "too_long" and key:
        message = f"'{key}' has over {problem['ctx']['max_length']:,} items, which is its limit."
        return ModelyardError(code, message, "Give fewer.")
    rule = problem["msg"].removeprefix("Value error, ").replace("Input should", "It should")
    if problem["type"] == "model_type":
        rule = "It should be a table of keys"
    if not key and isinstance(problem["input"], dict):  # It spans keys, and may hold a secret.
        return ModelyardError(code, f"{rule}.")
    subject = f"'{key}'" if key else "The input"
    return ModelyardError(code, f"{subject} cannot be {problem['input']!r:.80}.", f"{rule}.")


def keys_of(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every dotted key of `model` with its field, each table before its own keys."""
    for name, field in model.model_fields.items():
        yield prefix + name, field
        for kind in get_args(field.annotation) or [field.annotation]:  # A table may be optional.
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from keys_of(kind, f"{prefix}{name}.")


def require_known(model: type[BaseModel], keys: Iterable[str]) -> None:
    """Raise if a key is not a field of `model`, for models that would silently ignore it."""
    if unknown := [key for key in keys if key not in model.model_fields]:
        message = f"Unknown key '{unknown[0]}'."
        raise ModelyardError(Code.INVALID_REQUEST, message, _suggest(unknown[0], model))


def _suggest(key: str, model: type[BaseModel]) -> str:
    known = [name for name, _ in keys_of(model)]
    table, _, leaf = key.lower().replace("-", "_").rpartition(".")
    siblings = [name for name in known if name.rpartition(".")[0] == table]
    # Compare only the last parts, to also find a correct key that is in the wrong table.
    leaves = {name.rpartition(".")[2]: name for name in known + siblings}
    if near := difflib.get_close_matches(leaf, leaves, n=1):
        return f"Did you mean '{leaves[near[0]]}'?"
    return f"The keys here are {', '.join(siblings)}."


def assignments(model: type[BaseModel], pairs: Sequence[str]) -> dict[str, Any]:
    """Parse `a.b=1` pairs into nested tables. A value that is not valid TOML is taken as text."""
    text_keys = {name for name, field in keys_of(model) if field.annotation in (str, str | None)}
    result: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not key or not equals:
            raise ModelyardError(
                Code.INVALID_SPEC,
                f"'{pair}' sets nothing.",
                "Write key=value, such as checks.fidelity.max_kl=0.02.",
            )
        value = _toml_value(text)
        if key in text_keys and not isinstance(value, str):
            value = text
        result = merged(result, nested({key: value}))
    return result


def nested(dotted: Mapping[str, Any]) -> dict[str, Any]:
    """Turn `{"a.b": 1}` into `{"a": {"b": 1}}`."""
    result: dict[str, Any] = {}
    for key, value in dotted.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        result = merged(result, value)
    return result


def _toml_value(text: str) -> Any:
    if text in ("", "null"):
        return None
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both_tables else value
    return result


def dotted(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested tables into dotted keys. This is the inverse of `nested`."""
    result: dict[str, Any] = {}
    for key, value in table.items():
        name = prefix + key
        result |= dotted(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return result
