"""What the checks that compare with a baseline have in common."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel

from modelyard.checks.base import Check, CheckContext
from modelyard.core.digest import digest_of
from modelyard.schemas.evidence import Evidence, Verdict
from modelyard.schemas.regression import Measurement
from modelyard.schemas.tasks import ALL_TASKS

C = TypeVar("C", bound=BaseModel)
M = TypeVar("M")


class BaselineCheck(Check[C, M], ABC):
    """Its evidence has the metrics `value` and `baseline`, a limit on `value`, and these details:

    - `asks_for_baseline`: it has nothing to compare with, or is much better than its baseline;
    - `differences`: the outputs that are not as they should be.
    """

    tasks, in_releases = ALL_TASKS, False
    unit: ClassVar[str]

    @abstractmethod
    def as_baseline(self, measurement: M) -> Measurement:
        """Return what `--accept` stores of this measurement."""

    def headline(self, evidence: Evidence) -> tuple[float | None, str]:
        return evidence.metrics.get("value"), self.unit

    def headline_limit(self, evidence: Evidence) -> float | None:
        return evidence.limits.get("value")

    def unjudged(
        self, context: CheckContext[C, M], now: Measurement, summary: str, *, has_limit: bool
    ) -> Evidence:
        """Return evidence that passes, or that is only `measured` if nothing could fail it."""
        baseline = matching_baseline(context, now.work)
        can_fail = bool(baseline) or has_limit
        evidence = Evidence(
            verdict=Verdict.PASSED if can_fail else Verdict.MEASURED,
            summary=summary,
            metrics={"value": now.value} | ({"baseline": baseline.value} if baseline else {}),
            details={"asks_for_baseline": not (can_fail or context.is_accepting)},
        )
        if context.baseline and not baseline:
            warning = f"The {self.name} baseline is not used: its file or settings have changed."
            evidence.warnings.append(warning)
        return evidence


def matching_baseline(context: CheckContext[Any, Any], workload: str) -> Measurement | None:
    """Return the baseline, unless it was measured on another workload."""
    return context.baseline if context.baseline and context.baseline.work == workload else None


def workload_digest(*parts: Any) -> str:
    return digest_of(*parts)[:16]
