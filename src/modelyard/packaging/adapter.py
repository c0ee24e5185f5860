"""A PEFT adapter's config, restricted to the LoRA variants that can be merged."""

import math
import re
from typing import Any, Self

from pydantic import BaseModel, PositiveInt

from modelyard.core.errors import Code, ModelyardError
from modelyard.packaging.config import parse_config

MERGE_HINT = "Merge it with peft's merge_and_unload, and release the saved model."
# These change the adapter's computation or its base weights in ways that merging does not support.
_UNMERGEABLE = ("alora_invocation_tokens", "layer_replication", "use_qalora")
_BASE_CHANGING_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga")
# A pattern may spell out a module's whole path, in a text model or in a multimodal one.
_MODULE_PREFIXES = ("model.", "model.language_model.", "language_model.model.")


class Adapter(BaseModel, frozen=True):
    base_model_name_or_path: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    alpha_pattern: dict[str, float] | None = None
    target_parameters: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None

    @classmethod
    def parse(cls, config: dict[str, Any], location: str) -> Self:
        peft_type = str(config.get("peft_type", "LORA")).upper()
        unsupported = [key for key in _UNMERGEABLE if config.get(key)]
        if str(config.get("init_lora_weights")).lower().startswith(_BASE_CHANGING_INITS):
            unsupported.append(f"init_lora_weights={config['init_lora_weights']}")
        if peft_type != "LORA" or unsupported:
            raise ModelyardError(
                Code.UNSUPPORTED,
                f"The adapter in {location} uses {unsupported[0] if unsupported else peft_type}, "
                "which cannot be merged automatically.",
                MERGE_HINT,
            )
        return parse_config(cls, config, f"adapter_config.json in {location}")

    def scale(self, module: str, rank: int) -> float:
        """Return a module's LoRA scaling: alpha / rank, or alpha / sqrt(rank) for rsLoRA."""
        patterns = (self.alpha_pattern or {}).items()
        names = [prefix + module for prefix in _MODULE_PREFIXES]
        matching = (
            alpha
            for key, alpha in patterns
            if any(re.match(rf"(.*\.)?({key})$", name) for name in names)
        )
        return next(matching, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def trained_tokens(self, module: str) -> list[int]:
        """Return the ids of the tokens whose rows were trained in a module."""
        indices = self.trainable_token_indices or []
        if isinstance(indices, list):
            return indices
        return next((ids for key, ids in indices.items() if f".{key}".endswith(f".{module}")), [])


def no_effect_error() -> ModelyardError:
    return ModelyardError(
        Code.INVALID_CHECKPOINT,
        "The adapter changes no weight, so the release would be its bare base model.",
        "Check that it was trained and saved whole. To serve the base, release that by its name.",
    )
