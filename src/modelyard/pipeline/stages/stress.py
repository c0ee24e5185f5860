"""Stress: time the release. Passing this is what makes it `deployed`."""

from sqlalchemy.orm import Session

from modelyard.checks.stress import check_stress
from modelyard.domain.status import Status
from modelyard.domain.text import counted
from modelyard.pipeline.run import Run, Skipped
from modelyard.pipeline.status import move
from modelyard.storage.tables import ReleaseRow

CHECK = "stress"


async def stress(run: Run) -> str | Skipped:
    outcome: str | Skipped
    if run.release.checks.stress.enabled:
        outcome = await _measure(run)
    else:
        outcome = await run.skip(CHECK, "Latency was not checked: the spec turns it off.")
    await run.save(_mark_deployed)
    return outcome


async def _measure(run: Run) -> str:
    endpoint, router = await run.endpoint(), run.services.router
    in_flight = sum(pool.load for pool in run.services.fleet.pools.values())
    before = router.requests - in_flight
    evidence = await check_stress(endpoint, run.release.checks.stress, run.progress)
    evidence.metrics["live_requests"] = live = router.requests - before
    if live:
        evidence.warnings.append(f"{counted(live, 'live request')} shared the machine meanwhile.")
    await run.record(CHECK, evidence)
    return evidence.summary


def _mark_deployed(session: Session, row: ReleaseRow) -> None:
    if row.status is Status.PENDING:
        move(row, Status.DEPLOYED, "Its replica is up, and stress found nothing against it.")
