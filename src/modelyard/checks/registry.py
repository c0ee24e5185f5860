"""Every check, and the rules that apply to all of their configs."""

from collections.abc import Collection

from pydantic import BaseModel

from modelyard.checks.base import AnyCheck
from modelyard.checks.baseline.answers import AccuracyCheck, GoldenCheck
from modelyard.checks.baseline.memory import MemoryCheck
from modelyard.checks.baseline.timings import LatencyCheck, StartupCheck, ThroughputCheck
from modelyard.checks.eval.check import Eval
from modelyard.checks.fidelity.base import Unverifiable
from modelyard.checks.fidelity.images import ImageFidelity
from modelyard.checks.fidelity.kl import KlFidelity
from modelyard.checks.fidelity.outputs import OutputFidelity
from modelyard.checks.profile import Profile
from modelyard.checks.safety import Safety
from modelyard.checks.sanity.encoders import EncoderSanity
from modelyard.checks.sanity.generative import GenerativeSanity
from modelyard.checks.sanity.images import ImageSanity
from modelyard.checks.stress import Stress
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.text import did_you_mean
from modelyard.schemas.checks import Checks
from modelyard.schemas.policy import Limits
from modelyard.schemas.tasks import Task

# Releases run their checks, and reports list them, in this order.
CHECKS: list[AnyCheck] = [
    KlFidelity(),
    OutputFidelity(),
    ImageFidelity(),
    Unverifiable(),
    Stress(),
    Eval(),  # It precedes sanity, which only warns if the eval has passed.
    GenerativeSanity(),
    EncoderSanity(),
    ImageSanity(),
    Safety(),
    Profile(),
    StartupCheck(),
    GoldenCheck(),
    AccuracyCheck(),
    LatencyCheck(),
    ThroughputCheck(),
    MemoryCheck(),
]


def find(name: str, task: Task) -> AnyCheck | None:
    """Return the check of this name for a task, or None if it does not apply."""
    return next((check for check in CHECKS if check.name == name and task in check.tasks), None)


def named(name: str) -> AnyCheck:
    """Return the first check of this name, for what all checks of one name have in common."""
    _require_known([name], [check.name for check in CHECKS], "checks.")
    return next(check for check in CHECKS if check.name == name)


def release_checks() -> list[AnyCheck]:
    """Return one check of each name that releases run."""
    return list(map(named, dict.fromkeys(check.name for check in CHECKS if check.in_releases)))


def apply_policy(checks: Checks, limits: Limits) -> Checks:
    """Return a spec's checks with the policy's limits filled in. Raise if they loosen one."""
    _require_known(checks.model_extra, [check.name for check in release_checks()], "checks.")
    validate_limits(limits)
    tables = {}
    for check in release_checks():
        config = check.tighten(check.config_in(checks), check.limit_in(limits))
        # Defaults are left out, so that adding a check changes no release's fingerprint.
        if table := config.model_dump(mode="json", exclude_defaults=True):
            tables[check.name] = table
    return Checks.model_validate(tables)


def validate_limits(limits: Limits) -> None:
    """Raise if a policy's `checks` has a table that no check takes."""
    limited = [check for check in release_checks() if check.limit_type]
    _require_known(limits.model_extra, [check.name for check in limited], "checks.")
    for check in limited:
        check.limit_in(limits)


def validate_case(case: BaseModel) -> None:
    """Raise if a suite's case has a table that no check takes."""
    _require_known(case.model_extra, [check.name for check in CHECKS if check.in_suites], "")
    for name in case.model_extra or ():
        named(name).config_in(case)


def _require_known(names: Collection[str] | None, known: list[str], prefix: str) -> None:
    for name in names or ():
        if name not in known:
            hint = f"{did_you_mean(name, known)}The checks are: {', '.join(dict.fromkeys(known))}."
            raise ModelyardError(Code.INVALID_SPEC, f"Unknown key '{prefix}{name:.100}'.", hint)
