"""Deciding at submission whether a release is calibrated, by which method, and on what text."""

from modelyard.checks.prompts import OPENINGS
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.text import format_bytes
from modelyard.packaging.calibration_cost import estimate_memory, estimate_seconds
from modelyard.packaging.calibration_prompts import CALIBRATION_PROMPTS
from modelyard.schemas.calibration import GPTQ_QUANTS, K_QUANTS, CalibrationPlan, Method
from modelyard.schemas.checkpoint import Inputs
from modelyard.schemas.checks import DEFAULT_MAX_KL, FidelityCheck
from modelyard.schemas.generation import Prompt
from modelyard.schemas.quant import AUTO
from modelyard.schemas.spec import Spec
from modelyard.targets.base import Environment

# Increment this whenever calibration gives other weights for the same plan.
CALIBRATION_VERSION = 1
_MAX_GPTQ_SECONDS = 3600


def with_calibration(
    spec: Spec, fidelity: FidelityCheck, inputs: Inputs, environment: Environment
) -> Inputs:
    """Return the inputs with their calibration plan. Raise if the spec's keys cannot be honoured.

    `fidelity` is the check under the model's policy, which may bring its own prompts and limit.
    """
    asked, is_converted = spec.calibration, inputs.format == "gguf" and not inputs.ready_made
    if asked.method == "none" and asked.prompts:
        raise _invalid("calibration.prompts has no use with calibration.method = none.")
    if asked.method == "none":
        return inputs
    if not (is_converted and spec.quant in (AUTO, *GPTQ_QUANTS, *K_QUANTS)):
        if asked.prompts or asked.method != "auto":
            quants = ", ".join((AUTO, *GPTQ_QUANTS, *K_QUANTS))
            raise _invalid(f"calibration applies only when converting to GGUF as {quants}.")
        return inputs
    on_gpu = spec.gpus != 0 and bool(environment.capacity.gpus)
    method, why_not_gptq = _choose_method(spec, inputs, environment, on_gpu)
    plan = CalibrationPlan(
        version=CALIBRATION_VERSION,
        method=method,
        prompts=_unverified_prompts(asked.prompts, fidelity),
        has_own_prompts=bool(asked.prompts),
        on_gpu=on_gpu,
        max_kl=fidelity.max_kl or DEFAULT_MAX_KL,
        why_not_gptq=why_not_gptq,
    )
    return inputs.model_copy(update={"calibration": plan})


def _choose_method(
    spec: Spec, inputs: Inputs, environment: Environment, on_gpu: bool
) -> tuple[Method, str]:
    asked = spec.calibration.method
    if spec.quant in K_QUANTS:
        if asked == "gptq":
            raise _invalid(f"llama-quantize writes {spec.quant}, and it does not use GPTQ.")
        return "importance", ""
    if asked == "gptq" or asked == "importance":
        return asked, ""
    seconds = estimate_seconds(inputs.shape, "gptq", environment.cores, on_gpu)
    if seconds > _MAX_GPTQ_SECONDS:
        return "importance", f"GPTQ would take about {seconds / 3600:.1f} hours here"
    memory = estimate_memory(inputs.shape, "gptq")
    if memory > environment.capacity.memory:
        return "importance", f"GPTQ would need about {format_bytes(memory)} of memory"
    return "gptq", ""


def _unverified_prompts(own: list[Prompt] | None, fidelity: FidelityCheck) -> list[Prompt]:
    """Return the prompts to calibrate on, none of which the fidelity check will send."""
    verified = {_request_in(prompt) for prompt in fidelity.prompts or OPENINGS}
    offered: list[Prompt] = own or [*CALIBRATION_PROMPTS]
    prompts = [prompt for prompt in offered if _request_in(prompt) not in verified]
    if not prompts or (own and prompts != own):
        shared = next(text for text in map(_request_in, offered) if text in verified)
        raise ModelyardError(
            Code.INVALID_SPEC,
            f"A calibration prompt is also one that verifies the release: {shared!r:.100}.",
            "That would understate the KL divergence. Give other calibration.prompts.",
        )
    return prompts


def _request_in(prompt: Prompt) -> str:
    """Return the text without its system messages, its case and its spacing."""
    if not isinstance(prompt, str):
        prompt = " ".join(each["content"] for each in prompt if each["role"] != "system")
    return " ".join(prompt.casefold().split())


def _invalid(message: str) -> ModelyardError:
    return ModelyardError(Code.INVALID_SPEC, message, "Leave the calibration keys out.")
