"""Decides what happens to each field of a request, so that none is ignored in silence.

A field that a `WireModel` declares is honoured. One in its `other_fields` is either harmless to
ignore or refused. Any other is unknown: it is accepted, and named in a response header.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, get_args
from urllib.parse import quote

from pydantic import BaseModel, ConfigDict

from modelyard.core.errors import Code, ModelyardError

UNKNOWN_FIELDS_HEADER = "x-modelyard-unknown-fields"
MAX_NAMED_FIELDS, MAX_NAME_CHARACTERS = 16, 64


@dataclass(frozen=True)
class Harmless:
    """A field that is ignored, because it does not change what the reply means."""

    reason: str


@dataclass(frozen=True)
class Refused:
    """A field that gets a 400, unless it is null or has a `neutral` value that changes nothing."""

    remedy: str = "Leave it out."
    neutral: tuple[Any, ...] = ()
    in_openapi: bool = False  # Whether the OpenAPI document lists it, as an earlier one promised.


FieldTable = Mapping[str, Harmless | Refused]


def _list_refused(schema: dict[str, Any], model: Any) -> None:
    for name, rule in field_table(model).items():
        if isinstance(rule, Refused) and rule.in_openapi:
            schema["properties"][name] = {"description": f"Not supported. {rule.remedy}"}


class WireModel(BaseModel):
    """A JSON object in an inference request, at any depth."""

    model_config = ConfigDict(allow_inf_nan=False, extra="allow", json_schema_extra=_list_refused)

    other_fields: ClassVar[FieldTable] = {}  # It adds to the tables of the base classes.


@cache
def field_table(model: type[WireModel]) -> FieldTable:
    """Return the rule for each field that `model` knows of and does not declare."""
    tables = (vars(base).get("other_fields", {}) for base in reversed(model.__mro__))
    rules = {name: rule for table in tables for name, rule in table.items()}
    return {name: rule for name, rule in rules.items() if name not in model.model_fields}


@cache
def nested_models(model: type[BaseModel]) -> Mapping[str, tuple[type[WireModel], ...]]:
    """Return, for each field that can hold `WireModel`s, their classes."""

    def within(annotation: Any) -> Iterator[type[WireModel]]:
        if arguments := get_args(annotation):
            for argument in arguments:
                yield from within(argument)
        elif isinstance(annotation, type) and issubclass(annotation, WireModel):
            yield annotation

    found = {name: tuple(within(field.annotation)) for name, field in model.model_fields.items()}
    return {name: classes for name, classes in found.items() if classes}


def take_unknown_fields(value: Any, path: tuple[str | int, ...] = ()) -> Iterator[str]:
    """Remove the undeclared fields at every depth, and yield the unknown ones' dotted names.

    Raise a ModelyardError for a field that is refused.
    """
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from take_unknown_fields(item, (*path, index))
    elif isinstance(value, WireModel):
        if extra := value.model_extra:
            table = field_table(type(value))
            for name, given in extra.items():
                if not (rule := table.get(name)):
                    yield ".".join([*(part for part in path if isinstance(part, str)), name])
                elif isinstance(rule, Refused) and given not in (None, *rule.neutral):
                    raise unsupported(".".join(map(str, (*path, name))), rule.remedy)
            value.model_fields_set.difference_update(extra)
            extra.clear()
        for name in nested_models(type(value)):
            yield from take_unknown_fields(getattr(value, name), (*path, name))


def header_value(names: Iterable[str]) -> str:
    """List distinct names, percent-encoded. `...` stands for whatever is over a limit."""
    listed: dict[str, None] = {}
    for name in names:  # It reads them all, since `take_unknown_fields` raises as it goes.
        if len(listed) <= MAX_NAMED_FIELDS:
            text = quote(name[: MAX_NAME_CHARACTERS + 1], safe="") or '""'
            is_long = len(text) > MAX_NAME_CHARACTERS
            listed[text[:MAX_NAME_CHARACTERS] + "..." if is_long else text] = None
    shown = list(listed)
    return ", ".join([*shown[:MAX_NAMED_FIELDS], *("..." for _ in shown[MAX_NAMED_FIELDS:])])


def unsupported(field: str, remedy: str = "Leave it out.") -> ModelyardError:
    return ModelyardError(Code.UNSUPPORTED, f"'{field}' is not supported.", remedy, param=field)


def conflict(field: str, other: str) -> ModelyardError:
    message = f"'{field}' cannot be combined with '{other}'."
    return ModelyardError(Code.INVALID_REQUEST, message, "Send only one of them.", param=field)


def with_names(error: ModelyardError, names: Mapping[str, str]) -> ModelyardError:
    """Reword an error that quotes the fields of chat completions, for a dialect's own `names`."""
    message, hint = error.message, error.hint
    for old, new in names.items():
        message, hint = (text.replace(f"'{old}'", f"'{new}'") for text in (message, hint))
    param = names.get(error.param or "", error.param)
    return ModelyardError(error.code, message, hint, param=param)
