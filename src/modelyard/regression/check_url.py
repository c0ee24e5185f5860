"""`modelyard check`: a release's checks, run on an external endpoint."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from modelyard.checks import registry
from modelyard.checks.base import CheckContext, Skip
from modelyard.checks.runner import (
    error_evidence,
    require_used_keys,
    resolve,
    run_check,
    skip_reason,
)
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.progress import Progress
from modelyard.core.settings import Settings
from modelyard.kinds import kind_of
from modelyard.regression.subject import StandaloneSubject, with_api_key
from modelyard.schemas.checks import is_url
from modelyard.schemas.evidence import Evidence
from modelyard.schemas.policy import Limits
from modelyard.schemas.spec import Spec
from modelyard.storage.artifacts import ArtifactStore

_USER_ERRORS = (Code.SOURCE_NOT_FOUND, Code.INVALID_SPEC, Code.INVALID_CHECKPOINT)


async def check_url(
    settings: Settings, spec: Spec, key: str | None, progress_of: Callable[[str], Progress]
) -> dict[str, Evidence]:
    """Return each check's evidence. One that cannot run is an error, and the others still run."""
    settings, evidence = with_api_key(settings, spec, key), dict[str, Evidence]()
    with tempfile.TemporaryDirectory() as scratch:
        store, work = ArtifactStore(Path(scratch)), Path(scratch, "work")
        async with StandaloneSubject.open(
            spec, settings, store, work, progress_of("connect")
        ) as subject:
            await _validate(subject)
            await subject.endpoint()
            for check in registry.release_checks():
                subject.progress = progress_of(check.title)
                try:
                    outcome = await run_check(check.name, subject, spec.checks)
                    evidence[check.name] = outcome.evidence
                except ModelyardError as error:
                    if error.is_a(*_USER_ERRORS):
                        raise
                    evidence[check.name] = error_evidence(error)
    return evidence


async def _validate(subject: StandaloneSubject) -> None:
    """Refuse what a submission would, and a spec that leaves nothing to run."""
    spec, will_run = subject.spec, False
    kind_of(subject.inputs).require_known_keys(spec, "original", "base")
    registry.apply_policy(spec.checks, Limits())
    if spec.checks.safety.judge and not is_url(spec.checks.safety.judge):
        message = "With no server, no release can be the judge."
        raise ModelyardError(Code.INVALID_SPEC, message, "Name a URL.")
    for name in (check.name for check in registry.release_checks()):
        if not isinstance(check := resolve(name, subject), Skip):
            require_used_keys(name, subject, spec.checks)
            config = check.config_in(spec.checks)
            check.validate(config, check.limit_in(Limits()), spec, subject.inputs)
            await check.validate_references(
                config, subject.inputs, subject.catalog, subject.settings
            )
            will_run |= not skip_reason(check, CheckContext(subject, config))
    if not will_run:
        raise ModelyardError(Code.INVALID_SPEC, "That leaves nothing to check.", "Turn a check on.")
