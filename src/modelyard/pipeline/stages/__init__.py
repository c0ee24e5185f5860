"""A release's stages. Each is idempotent, so a crash is recovered by running it again."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from modelyard.checks import registry
from modelyard.kinds import kind_of
from modelyard.pipeline.stages import build, rollout, tune, verify
from modelyard.pipeline.stages.outcomes import StageOutcome
from modelyard.pipeline.subject import ReleaseSubject
from modelyard.runtime.scheduler import Needs
from modelyard.schemas.checkpoint import Inputs
from modelyard.schemas.checks import Checks
from modelyard.schemas.spec import Spec
from modelyard.storage.tables.releases import ReleaseRow
from modelyard.targets.base import Environment


class StageDefinition(NamedTuple):
    run: Callable[[ReleaseSubject], Awaitable[StageOutcome]]
    # A timed measurement also asks for the machine exclusively, once it finds nothing cached.
    needs: Callable[[ReleaseRow, Environment], Needs] = lambda release, environment: Needs()
    check: str | None = None  # The name of the evidence that it records.


# Any other stage is that of a registered check.
STAGES = {
    "baseline": StageDefinition(rollout.baseline),
    "fetch": StageDefinition(lambda s: build.fetch(s.recorder, s.jobs, s.cache), build.fetch_needs),
    "package": StageDefinition(
        lambda s: build.package(s.recorder, s.jobs, s.cache), build.job_needs
    ),
    "store": StageDefinition(lambda s: build.store(s.recorder, s.jobs, s.cache), build.job_needs),
    "tune": StageDefinition(tune.tune),
    "verify": StageDefinition(verify.verify, verify.needs, check="fidelity"),
    "deploy": StageDefinition(rollout.deploy),
    "stress": StageDefinition(rollout.stress, check="stress"),
    "promote": StageDefinition(lambda s: rollout.promote(s.deployment)),
}


def stage_named(name: str) -> StageDefinition:
    return STAGES.get(name) or StageDefinition(partial(rollout.check, name), check=name)


def stage_names(spec: Spec, inputs: Inputs, checks: Checks) -> list[str]:
    """Return a release's stages in order. Only the checks that are gates precede promotion."""
    is_gate = {
        check.stage: check.is_gate(check.config_in(checks), spec, inputs)
        for check in registry.release_checks()
        if check.stage != "verify"
    }
    gates = [name for name in is_gate if is_gate[name]]
    others = [name for name in is_gate if not is_gate[name]]
    build = [*(["baseline"] if spec.swap else []), *kind_of(inputs).build_stages]
    return [*build, "verify", "deploy", *gates, "promote", *([] if spec.check_only else others)]
