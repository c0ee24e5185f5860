"""The stages from deploy on: start the replica, run each check on it, and promote the release."""

from sqlalchemy.orm import Session

from modelyard.checks import registry
from modelyard.checks.runner import CheckOutcome, measure_baseline, run_check
from modelyard.checks.stress import failed_request
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.text import pluralize
from modelyard.pipeline import promotion, transitions
from modelyard.pipeline.deployment import Deployment
from modelyard.pipeline.stages.outcomes import Rewind, Skipped, StageOutcome
from modelyard.pipeline.subject import ReleaseSubject
from modelyard.schemas.engine_benchmark import engine_label
from modelyard.schemas.evidence import Verdict
from modelyard.storage.tables.releases import ReleaseRow


async def baseline(subject: ReleaseSubject) -> StageOutcome:
    """Measure the live release for the checks that compare with it, before a swap stops it."""
    if not (live := await subject.catalog.baseline()):
        return Skipped("There is no live release.")
    for each in registry.release_checks():
        await measure_baseline(each.name, subject, subject.checks)
    return f"What the checks need from {live.name} is cached."


async def deploy(subject: ReleaseSubject) -> StageOutcome:
    recorder = subject.recorder
    # Only now is it known whether a generative model has a chat template.
    await recorder.write(_require_same_task)
    launch = (await subject.endpoint()).launch
    if _is_timed_after_promotion(recorder.release):
        if subject.checks.stress.enabled:
            await _require_typical_request(subject)
        await recorder.apply(transitions.mark_deployed, "Its replica is up.")
    context = f" of {launch.context:,} tokens" if launch.context else ""
    return f"{engine_label(launch.engine)}, {pluralize(launch.slots, 'slot')}{context}."


def _is_timed_after_promotion(row: ReleaseRow) -> bool:
    """Read the stored stages and not `is_gate`, since an older version may have ordered them."""
    stages = [stage.name for stage in row.stages]
    return stages.index("stress") > stages.index("promote")


async def _require_typical_request(subject: ReleaseSubject) -> None:
    """Fail the latency check now if its request fails, since the check will follow promotion."""
    subject.progress(0.5, "sending a typical request")
    request = await subject.timed_request()
    try:
        await request()
    except ModelyardError as error:
        await record(subject, CheckOutcome(registry.named("stress"), failed_request(error)))


async def check(name: str, subject: ReleaseSubject) -> StageOutcome:
    return await record(subject, await run_check(name, subject, subject.checks))


async def stress(subject: ReleaseSubject) -> StageOutcome:
    """Run the latency check. As a gate, getting past it gives a release the status `deployed`."""
    outcome = await check("stress", subject)
    timed = "" if isinstance(outcome, Skipped) else ", and was timed"
    await subject.recorder.apply(transitions.mark_deployed, f"Its replica is up{timed}.")
    return outcome


async def record(subject: ReleaseSubject, outcome: CheckOutcome) -> StageOutcome:
    """Store a check's evidence, and raise if the check failed."""
    recorder, evidence = subject.recorder, outcome.evidence
    evidence.hardware = await subject.deployment.replica_manager.hardware(recorder.release.launch)
    await recorder.apply(transitions.record_evidence, outcome.check.name, evidence)
    for warning in evidence.warnings:
        recorder.log(f"Warning: {warning}")
    if evidence.verdict in (Verdict.FAILED, Verdict.ERROR):
        raise ModelyardError(Code.CHECK_FAILED, evidence.summary, evidence.hint)
    if evidence.verdict is Verdict.SKIPPED:
        return Skipped(evidence.summary)
    return Skipped(f"Cached. {evidence.summary}") if outcome.was_cached else evidence.summary


async def promote(deployment: Deployment) -> StageOutcome:
    await deployment.start()  # Traffic never switches to a replica that is still loading.
    return await deployment.recorder.write(clear_and_promote)


def clear_and_promote(session: Session, row: ReleaseRow) -> StageOutcome:
    """Open the release to all keys, and make it live if its model's policy allows."""
    if stale := promotion.stale_comparison(session, row):
        return Rewind(stale, "The live release has changed, so the comparison is run again.")
    if row.spec.check_only:
        transitions.finish_check_only(row)
        return Skipped(transitions.CHECK_ONLY)
    transitions.clear(row)
    if reason := promotion.auto_promotion_blocker(session, row):
        return Skipped(f"Not made live: {reason}.")
    passed = [each.name for each in row.evidence if each.evidence.verdict is Verdict.PASSED]
    why = f"having passed {' and '.join(passed)}" if passed else "with no limit to pass"
    promotion.promote(session, row, f"Promoted, {why}.", transitions.PIPELINE)
    transitions.resume_requests(row)
    return f"{row.model} is now served by {row.ref}."


def _require_same_task(session: Session, row: ReleaseRow) -> None:
    assert row.task
    promotion.require_same_task(session, row.spec, row.task)
