"""Validation of a checkpoint's JSON config files."""

from collections import Counter
from typing import Any, TypeVar

from pydantic import BaseModel, PositiveInt, ValidationError

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.validation import explain

M = TypeVar("M", bound=BaseModel)


class HeadConfig(BaseModel):
    """The keys of config.json that describe a classification head."""

    id2label: dict[int, str] | None = None
    num_labels: PositiveInt = 2
    problem_type: str | None = None

    @property
    def labels(self) -> list[str]:
        """The labels, in the order of the head's outputs."""
        return [name for _, name in self._numbered_labels()]

    @property
    def distinct_labels(self) -> list[str]:
        """The labels as keys of scores. A repeated one, as ImageNet's "crane" is, gets its id."""
        counts = Counter(self.labels)
        return [
            name if counts[name] == 1 else f"{name} ({n})" for n, name in self._numbered_labels()
        ]

    def _numbered_labels(self) -> list[tuple[int, str]]:
        return sorted((self.id2label or {n: f"LABEL_{n}" for n in range(self.num_labels)}).items())


def parse_config(model: type[M], config: dict[str, Any], name: str) -> M:
    try:
        return model.model_validate(config)
    except ValidationError as invalid:
        error = explain(model, invalid.errors(), Code.INVALID_CHECKPOINT)
        raise ModelyardError(error.code, f"{name}: {error.message}", error.hint) from None


def without_code_references(config: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys by which a config names its own classes, or kernels to fetch from the Hub."""
    return {
        key: without_code_references(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != "auto_map" and "attn_implementation" not in key and "experts_impl" not in key
    }
