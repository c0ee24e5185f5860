"""What all fidelity checks share: their config, their stage, and how a policy limits them."""

from abc import ABC
from typing import Any, ClassVar, NoReturn, TypeVar

from modelyard.checks.base import Check, CheckContext, Skip, require_policy, unmeasurable_limit
from modelyard.core.digest import digest_of
from modelyard.schemas.checkpoint import Inputs
from modelyard.schemas.checks import DEFAULT_MAX_KL, FidelityCheck
from modelyard.schemas.policy import FidelityLimit
from modelyard.schemas.spec import Spec
from modelyard.schemas.tasks import CUSTOM

M = TypeVar("M")

ORIGINAL_HINT = "Name its source checkpoint with --original."


class BaseFidelity(Check[FidelityCheck, M], ABC):
    name, config_type, limit_type = "fidelity", FidelityCheck, FidelityLimit
    description = (
        "How closely the served model matches its source checkpoint. It says nothing about whether "
        "that checkpoint is good. KL is the KL divergence per token, where 0 is identical. For an "
        "encoder, PCC is the Pearson correlation of the two models' outputs, where 1 is identical."
    )
    # Part of the cache key. Raise it when the same model would be measured differently.
    method_version: ClassVar[int] = 1

    @property
    def stage(self) -> str:
        return "verify"

    def tighten(self, config: FidelityCheck, limit: FidelityLimit) -> FidelityCheck:
        if limit != FidelityLimit():
            require_policy(config.enabled, "fidelity.enabled", "true")
            require_policy(not config.prompts, "fidelity.prompts", "left to the policy")
        for key in ("max_kl", "max_error"):
            if (most := getattr(limit, key)) and (own := getattr(config, key)):
                require_policy(own <= most, f"fidelity.{key}", f"{most} or less")
        if (least := limit.min_pcc) and config.min_pcc:
            require_policy(config.min_pcc >= least, "fidelity.min_pcc", f"{least} or more")
        filled = {key: getattr(config, key) or value for key, value in limit}
        return config.model_copy(update=filled | {"max_kl": filled["max_kl"] or DEFAULT_MAX_KL})

    def skip_reason(self, context: CheckContext[FidelityCheck, M]) -> Skip | None:
        subject = context.subject
        if subject.inputs.original or subject.spec.original:
            return None
        return Skip("there is no original to compare it with", ORIGINAL_HINT)

    async def cache_key(self, context: CheckContext[FidelityCheck, M]) -> str:
        served, original = await context.subject.identity(), await context.subject.original()
        return digest_of(
            self.method_version,
            served.replicas,
            served.engine_version,
            served.hardware,
            original.content,
            context.config.prompts,
        )

    def other_engine_may_pass(self, measurement: M) -> bool:
        """Return whether a failure could be the engine's fault and not the artifact's."""
        return False

    def more_bits_may_pass(self, measurement: M) -> bool:
        """Return whether a failure could be caused by quantization."""
        return True


class Unverifiable(BaseFidelity[None]):
    """An ONNX file or a flow is served unchanged, so there is nothing to verify."""

    tasks = CUSTOM
    unused_keys = ("max_kl", "min_pcc", "max_error", "prompts")

    def validate(
        self, config: FidelityCheck, limit: FidelityLimit, spec: Spec, inputs: Inputs
    ) -> None:
        if limit != FidelityLimit():
            raise unmeasurable_limit(self.name, inputs.task)

    def skip_reason(self, context: Any) -> Skip:
        return Skip("the file is served as it was given")

    async def measure(self, context: Any) -> NoReturn:
        raise NotImplementedError

    def judge(self, context: Any, measurement: None) -> NoReturn:
        raise NotImplementedError
