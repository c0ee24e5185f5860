"""Validators for the JSON values that an API accepts in more than one form."""

from collections.abc import Mapping
from typing import Any

from pydantic import BeforeValidator


def string_as_list(key: str, **others: str) -> BeforeValidator:
    """Accept a string for a list of objects, as the `key` of its only one."""
    return BeforeValidator(lambda v: [{key: v, **others}] if isinstance(v, str) else v)


def only_types(*types: str, remedy: str, remedies: Mapping[str, str] = {}) -> BeforeValidator:
    """Refuse an object of any other `type`, with a remedy. The first type is the default."""

    def validate(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if (type := str(value.get("type") or types[0])) not in types:
            raise ValueError(f"The type {type:.80} is not supported. {remedies.get(type, remedy)}")
        return value | {"type": type}

    return BeforeValidator(validate)
