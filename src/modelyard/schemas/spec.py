"""The release spec, which holds everything that a user can ask of a release."""

import math
import re
from itertools import product
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from modelyard.core.names import Name, RefText, base_url, name_for
from modelyard.core.validation import Strict, dotted, merged, nested, parse
from modelyard.schemas.calibration import CalibrationConfig
from modelyard.schemas.checks import Checks
from modelyard.schemas.generation import MAX_CHOICES, Sampling, TemplateVariables
from modelyard.schemas.quant import validate_quant
from modelyard.schemas.tasks import Task

MAX_SWEEP = 64
MIN_CONTEXT = 128


def _template_fields(*required: str) -> AfterValidator:
    """Return a validator for a persona template that may use both names, and needs `required`."""

    def validate(template: str) -> str:
        used, known = set(re.findall(r"{(\w+)}", template)), ("bot_name", "user_name", *required)
        if used - set(known) or set(required) - used:
            fields = ", ".join(f"{{{name}}}" for name in known)
            suffix = ", and the last is required" if required else ""
            raise ValueError(f"Its fields are {fields}{suffix}")
        return template

    return AfterValidator(validate)


class Persona(Strict):
    bot_name: str = Field("Assistant", description="For assistant messages without a `name`.")
    user_name: str = Field("User", description="For user messages without a `name`.")
    memory: Annotated[str, _template_fields("memory")] = Field(
        "About {bot_name}: {memory}\n\n", description="The first system message, as `{memory}`."
    )
    prompt: Annotated[str, _template_fields("prompt")] = Field(
        "{prompt}\n\n", description="Any further system messages, as `{prompt}`."
    )
    bot_turn: Annotated[str, _template_fields("message")] = Field(
        "{bot_name}: {message}\n", description="Formats each assistant `{message}`."
    )
    user_turn: Annotated[str, _template_fields("message")] = Field(
        "{user_name}: {message}\n", description="Formats each user `{message}`."
    )
    response: Annotated[str, _template_fields()] = Field(
        "{bot_name}:", description="Starts the reply."
    )


class Generation(Sampling, Strict):
    """Generation settings. A request may override the sampling keys and template variables."""

    max_input_tokens: int | None = Field(None, ge=1, description="The prompt's token limit.")
    truncate: bool = Field(False, description="Truncate a long prompt instead of returning 400.")
    system_prompt: str | None = Field(None, description="For chats that have no system message.")
    chat_template: str | None = Field(
        None, min_length=1, description="Overrides the checkpoint's: Jinja text or a `.jinja` file."
    )
    chat_template_kwargs: TemplateVariables = Field(
        {}, description="Variables for the chat template, such as `enable_thinking`."
    )
    persona: Persona | None = None
    best_of: int = Field(1, ge=1, le=MAX_CHOICES, description="Return the best of N samples.")
    reward: RefText | None = Field(None, description="The `rerank` release that scores samples.")

    @model_validator(mode="after")
    def _require_reward(self) -> Self:
        if self.best_of > 1 and not self.reward:
            raise ValueError("With best_of it needs a reward model to score the samples")
        return self

    @model_validator(mode="after")
    def _require_one_format(self) -> Self:
        if self.chat_template and self.persona:
            raise ValueError("It takes a chat_template or a persona, not both")
        if self.chat_template_kwargs and self.persona:
            raise ValueError("A persona has no chat template to read chat_template_kwargs")
        return self

    def without_cuts(self) -> Self:
        """Return these settings without the defaults that only end a reply early."""
        return self.model_copy(update={"max_tokens": None, "stop": None})

    def without_defaults(self) -> Self:
        """Return only the settings that no request can override.

        A system message replaces `system_prompt`, and a large `n` returns every best-of-N sample.
        """
        overridable = dict.fromkeys((*Sampling.model_fields, "system_prompt", "reward"))
        return self.model_copy(update=overridable | {"best_of": 1, "chat_template_kwargs": {}})


def _validate_sweep(sweep: dict[str, Any]) -> dict[str, list[Any]]:
    keys = dotted(sweep)  # TOML nests a dotted key unless it is quoted.
    if not all(key.startswith("generation.") for key in keys):
        raise ValueError("Only generation keys can be swept, since the releases share a replica")
    if not all(isinstance(values, list) and values for values in keys.values()):
        raise ValueError("Each key takes a list of values")
    if math.prod(map(len, keys.values())) > MAX_SWEEP:
        raise ValueError(f"A sweep can create at most {MAX_SWEEP} releases")
    return keys


class Replicas(Strict):
    min: int = Field(1, ge=0, le=64, description="With 0, an idle model scales to zero.")
    max: int = Field(1, ge=1, le=64, description="The autoscaling limit, memory permitting.")
    idle_seconds: float = Field(
        300, gt=0, description="Scale down after a replica is idle this long."
    )

    @model_validator(mode="after")
    def _require_min_le_max(self) -> Self:
        if self.min > self.max:
            raise ValueError("Its max should be at least its min")
        return self


class Flow(Strict):
    models: list[RefText] = Field([], max_length=64, description="The releases that it may call.")


class OutsideServer(Strict):
    """An external OpenAI-compatible endpoint, whose URL is the spec's `source`."""

    model: str | None = Field(
        None, min_length=1, max_length=200, description="The model to request from a `source` URL."
    )


class Spec(Strict):
    """A release's checkpoint, settings and limits. The same keys work in TOML and `--set`."""

    source: str = Field(
        min_length=1,
        max_length=4096,
        description="A hub id, a folder, an adapter, or a GGUF, ONNX or Python file.",
    )
    name: Name | None = Field(
        None, description="The model that clients call; by default the source's last part."
    )
    base: str | None = Field(
        None, min_length=1, description="An adapter's base, in place of the one that it names."
    )
    original: str | None = Field(
        None, min_length=1, description="What to verify against; by default the source itself."
    )
    quant: Annotated[str, AfterValidator(validate_quant)] | None = Field(
        None,
        description="Default q8_0 (vLLM: bf16; encoders: f32). `auto` is the smallest that passes.",
    )
    engine: str = Field(
        "auto", max_length=100, description="An engine, or `auto` for the fastest that passes."
    )
    context: int | None = Field(
        None, ge=MIN_CONTEXT, description="Prompt plus output tokens; by default what fits."
    )
    slots: int | None = Field(
        None, ge=1, le=256, description="Concurrent requests per replica; by default what fits."
    )
    gpus: int | None = Field(
        None, ge=0, le=8, description="GPUs per replica; by default one, if there is any."
    )
    speculative_decoding: bool = Field(
        True, description="Let the OpenVINO engine check several guessed tokens in one step."
    )
    draft_model: str | None = Field(
        None,
        min_length=1,
        max_length=4096,
        description="A small model with the same vocabulary, which guesses those tokens.",
    )
    swap: bool = Field(
        False, description="If both do not fit, stop the live release while this one is checked."
    )
    note: str = Field("", max_length=2000, description="Free text, shown with the release.")
    tags: dict[Name, Annotated[str, Field(max_length=500)]] = Field(
        {}, max_length=32, description="Labels such as a commit, shown with the release."
    )
    check_only: bool = Field(False, description="Run every gate, then stop the release's replica.")
    change_task: bool = Field(
        False, description="Allow another task than the live release's. It needs an admin key."
    )
    samples: list[Any] = Field(
        [], max_length=100, description="Request bodies for checking a flow or an ONNX file."
    )
    calibration: CalibrationConfig = CalibrationConfig()
    flow: Flow = Flow()
    outside: OutsideServer = OutsideServer()
    replicas: Replicas = Replicas()
    generation: Generation = Generation()
    checks: Checks = Checks()
    sweep: Annotated[dict[str, Any], AfterValidator(_validate_sweep)] = Field(
        {}, description="Lists of values by generation key: one release for each combination."
    )

    @model_validator(mode="after")
    def _validate_external_url(self) -> Self:
        if self.outside.model:
            base_url(self.source)
        return self

    @model_validator(mode="after")
    def _require_use_of_draft(self) -> Self:
        if self.draft_model and not self.speculative_decoding:
            raise ValueError("It has no use for a draft_model with speculative_decoding off")
        return self

    @model_validator(mode="after")
    def _keep_check_only_harmless(self) -> Self:
        if self.check_only and self.swap:
            raise ValueError("A release that is only checked cannot use swap to stop the live one")
        return self


def expand_sweep(spec: Spec) -> list[Spec]:
    """Return one spec for each combination of values, which it keeps as its own `sweep`."""
    table = spec.model_dump(exclude_defaults=True)
    choices = [
        dict(zip(spec.sweep, values, strict=True)) for values in product(*spec.sweep.values())
    ]
    return [
        parse(Spec, merged(table, nested(choice)) | {"sweep": {k: [v] for k, v in choice.items()}})
        for choice in choices
    ]


def without_swept_keys(spec: Spec) -> Generation:
    """Return the settings with swept keys at their defaults, so that a sweep shares a launch."""
    keys = {key.split(".")[1] for key in spec.sweep}
    defaults = {key: getattr(Generation(), key) for key in keys}
    return spec.generation.model_copy(update=defaults)


def task_of(artifact: Task, generation: Generation) -> Task:
    return "chat" if generation.chat_template or generation.persona else artifact


def dependencies_of(spec: Spec) -> list[str]:
    """Return the releases that this one calls while serving a request."""
    reward = spec.generation.reward if spec.generation.best_of > 1 else None
    return [*spec.flow.models, *([reward] if reward else [])]


def model_of(spec: Spec) -> str:
    return spec.name or name_for(spec.outside.model or spec.source)


def describe_variation(spec: Spec) -> str:
    """Return one line with the release's swept values and its note."""
    values = (f"{key.partition('.')[2]} = {each[0]!r:.60}" for key, each in spec.sweep.items())
    return "; ".join(filter(None, (*values, " ".join(spec.note.split()))))
