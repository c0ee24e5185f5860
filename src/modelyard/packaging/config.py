"""Validation of a checkpoint's JSON config files."""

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
    def labels_by_id(self) -> dict[int, str]:
        """The labels, in the order of the head's outputs."""
        names = self.id2label or {n: f"LABEL_{n}" for n in range(self.num_labels)}
        return dict(sorted(names.items()))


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
