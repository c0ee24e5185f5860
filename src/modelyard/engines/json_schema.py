"""Helpers for the JSON schemas of structured output."""

from collections.abc import Iterator
from typing import Any

from modelyard.core.errors import Code, ModelyardError

Schema = dict[str, Any]

_SUBSCHEMA_MAP_KEYWORDS = (
    "properties",
    "patternProperties",
    "dependentSchemas",
    "$defs",
    "definitions",
)
_DATA_KEYWORDS = ("enum", "const", "default", "examples")


def cannot_enforce(reason: str) -> ModelyardError:
    return ModelyardError(
        Code.UNSUPPORTED,
        f"The engine cannot enforce this JSON schema: {reason.rstrip('.'):.300}.",
        "Simplify the schema.",
    )


def keywords(schema: Any) -> Iterator[tuple[str, Any]]:
    """Yield each keyword and its value, at every depth. Property names are not keywords."""
    if isinstance(schema, list):
        for item in schema:
            yield from keywords(item)
    elif isinstance(schema, dict):
        for keyword, value in schema.items():
            yield keyword, value
            if keyword in _SUBSCHEMA_MAP_KEYWORDS and isinstance(value, dict):
                yield from keywords(list(value.values()))
            elif keyword not in _DATA_KEYWORDS:
                yield from keywords(value)


def with_root_at(schema: Any, pointer: str) -> Any:
    """Return the schema with its references rewritten, for nesting it in another at `pointer`."""
    if isinstance(schema, list):
        return [with_root_at(item, pointer) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = dict(schema)
    for keyword, value in schema.items():
        if keyword == "$ref" and isinstance(value, str) and value.partition("/")[0] == "#":
            moved[keyword] = pointer + value[1:]
        elif keyword in _SUBSCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            moved[keyword] = {name: with_root_at(each, pointer) for name, each in value.items()}
        elif keyword not in _DATA_KEYWORDS:
            moved[keyword] = with_root_at(value, pointer)
    return moved
