"""Everything that a user asks of a release."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from modelyard.domain.generation import Prompt, Sampling
from modelyard.domain.names import checked_name, name_for
from modelyard.domain.quant import checked_quant
from modelyard.domain.strict import Strict

DEFAULT_MAX_KL = 0.05
DEFAULT_PERCENTILE = 70.0
MAX_PROMPTS = 1000
MIN_CONTEXT = 128


def _checked_prompts(prompts: list[Prompt]) -> list[Prompt]:
    for prompt in prompts:
        if not prompt:
            raise ValueError("A prompt cannot be empty")
        if isinstance(prompt, list) and any(set(m) != {"role", "content"} for m in prompt):
            raise ValueError("Each message has a role and a content, and nothing else")
    return prompts


class Generation(Sampling, Strict):
    max_input_tokens: int | None = Field(
        None, ge=1, description="Longer prompts get a 400. A request cannot override it."
    )


class FidelityCheck(Strict):
    enabled: bool = Field(True, description="When false, the report says that it was skipped.")
    max_kl: float | None = Field(
        None, gt=0, description="The limit on KL divergence: the policy's, or else 0.05."
    )
    prompts: Annotated[list[Prompt], AfterValidator(_checked_prompts)] | None = Field(
        None,
        min_length=1,
        max_length=MAX_PROMPTS,
        description="Your own prompts: a list, or the path of a file of them.",
    )


class StressCheck(Strict):
    enabled: bool = Field(True, description="When false, the report says that it was skipped.")
    max_latency: float | None = Field(
        None, gt=0, description="The limit in seconds: the policy's, or else none."
    )
    percentile: float | None = Field(
        None, gt=0, le=100, description="The percentile held to the limit: the policy's, or 70."
    )


class Checks(Strict):
    fidelity: FidelityCheck = FidelityCheck()
    stress: StressCheck = StressCheck()


class Spec(Strict):
    """A release's checkpoint, settings and limits. The same keys work in TOML and `--set`."""

    source: str = Field(
        min_length=1, max_length=4096, description="A hub id, a folder, an adapter or a GGUF file."
    )
    name: Annotated[str, AfterValidator(checked_name)] | None = Field(
        None, description="The model that clients call; by default the source's last part."
    )
    base: str | None = Field(
        None, min_length=1, description="An adapter's base, in place of the one that it names."
    )
    original: str | None = Field(
        None, min_length=1, description="What to verify against; by default the source itself."
    )
    quant: Annotated[str, AfterValidator(checked_quant)] | None = Field(
        None, description="q8_0 unless set; `auto` takes the smallest that passes."
    )
    engine: Literal["auto", "llamacpp"] = Field("auto", description="`auto` or `llamacpp`.")
    context: int | None = Field(
        None,
        ge=MIN_CONTEXT,
        description="Tokens per request, prompt and reply; by default what fits.",
    )
    slots: int | None = Field(
        None, ge=1, le=256, description="Requests that run at once; by default what fits."
    )
    note: str = Field("", max_length=2000, description="Free text, shown with the release.")
    generation: Generation = Generation()
    checks: Checks = Checks()


def model_of(spec: Spec) -> str:
    return spec.name or name_for(spec.source)
