"""Calibrated quantization: what a spec asks for, and what is decided at submission."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from modelyard.core.validation import Strict
from modelyard.schemas.checks import Prompts
from modelyard.schemas.generation import Prompt

Method = Literal["gptq", "importance"]
GPTQ_QUANTS = ("q4_0", "q4_1", "q5_0", "q5_1")
K_QUANTS = ("q4_k_m", "q5_k_m", "q6_k")  # llama-quantize takes only importance weights.
# The mixtures of q4_0, q5_0 and q8_0 that `quant = auto` tries, each with the share of the KL limit
# that it aims for. The rest is left for the engine's own rounding, and for other prompts.
MIXED_QUANTS = {"mixed": 0.75, "mixed_safe": 0.35}


class CalibrationConfig(Strict):
    method: Literal["auto", "gptq", "importance", "none"] = Field(
        "auto", description="For quants under 8 bits. `auto` is `gptq` unless that is too costly."
    )
    prompts: Prompts | None = Field(
        None, description="Your own prompts to calibrate on: a list, or the path of a file of them."
    )


class TextSize(NamedTuple):
    sequences: int
    held_out: int  # How many of the sequences are only scored.
    length: int

    @property
    def tokens(self) -> int:
        return self.sequences * self.length


TEXT_SIZES: dict[Method, TextSize] = {
    "gptq": TextSize(56, 8, 192),
    "importance": TextSize(28, 0, 96),
}


class CalibrationPlan(BaseModel, frozen=True):
    """How a release's quantizations are calibrated. Every field is part of an artifact's key."""

    version: int
    method: Method
    prompts: list[Prompt]
    has_own_prompts: bool = False
    on_gpu: bool = False
    max_kl: float | None = None  # The fidelity limit, which only a mixture depends on.
    why_not_gptq: str = ""

    def for_quant(self, quant: str) -> "CalibrationPlan | None":
        """Return the plan for one quantization, or None if that one is not calibrated."""
        if quant in MIXED_QUANTS:
            return self
        is_calibrated = quant in (*GPTQ_QUANTS, *K_QUANTS)
        return self.model_copy(update={"max_kl": None}) if is_calibrated else None
