"""Scheduled suites, which the server runs one at a time."""

import asyncio
import logging
import os
import sys
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from sqlalchemy import select
from sqlalchemy.orm import Session

from modelyard.core.errors import WRONG_INPUT, Code, ModelyardError
from modelyard.core.processes import ownership_env
from modelyard.pipeline.services import Services
from modelyard.regression import history
from modelyard.regression.plans import read_suite
from modelyard.regression.scheduler_link import serve_scheduler
from modelyard.schemas.keys import Caller, Role
from modelyard.schemas.regression import OUTCOME_PHRASES, CaseResult, Run, RunOutcome, Schedule
from modelyard.storage.tables.base import now
from modelyard.storage.tables.regression import ScheduleRow
from modelyard.targets.base import describe_exit
from modelyard.targets.child import Child

logger = logging.getLogger(__name__)

_MAX_RERUNS = 2  # In a row, of a suite whose runs are interrupted.


def validate(schedule: Schedule) -> None:
    """Raise unless the schedule names a valid suite. This reads files."""
    if not Path(schedule.suite).is_absolute():
        raise ModelyardError(
            Code.INVALID_REQUEST, "The suite's path is relative.", "Give an absolute path."
        )
    if (name := read_suite(Path(schedule.suite)).name) != schedule.name:
        raise ModelyardError(
            Code.INVALID_REQUEST, f"That suite is named {name}.", "Give its schedule the same name."
        )


def save(session: Session, schedule: Schedule) -> Schedule:
    """Store a schedule, replacing any with the same name."""
    return session.merge(
        ScheduleRow(name=schedule.name, schedule=_with_next_time(schedule))
    ).schedule


def list_schedules(session: Session) -> list[Schedule]:
    return list(session.scalars(select(ScheduleRow.schedule).order_by(ScheduleRow.name)))


def states(session: Session) -> dict[str, str]:
    """Return "running" or "queued" for each suite that is in one of those states."""
    due = {s.name: "queued" for s in list_schedules(session) if s.next_at and s.next_at <= now()}
    return due | {row.name: "running" for row in _started_schedules(session)}


def remove(session: Session, name: str) -> Schedule:
    session.delete(row := _find(session, name))
    return row.schedule


def run_now(session: Session, name: str) -> Schedule:
    row = _find(session, name)
    row.schedule = row.schedule.model_copy(update={"next_at": now()})
    return row.schedule


async def run_due(services: Services) -> None:
    """Run the suites that are due. Several missed times of one suite result in one run."""
    if await services.database.read(_started_schedules):
        await services.database.write(_requeue_interrupted)
    while _first_due(await services.database.read(list_schedules)):
        if schedule := await services.database.write(_claim_due):
            logger.info("Running the scheduled suite %s.", schedule.name)
            async with serve_scheduler(services.scheduler, schedule.name) as link_env:
                await _run(services, schedule, link_env)
            await services.database.write(_mark_finished)


def _started_schedules(session: Session) -> list[ScheduleRow]:
    return list(session.scalars(select(ScheduleRow).where(ScheduleRow.started_at.is_not(None))))


def _mark_finished(session: Session) -> None:
    for row in _started_schedules(session):
        row.started_at = None


def _requeue_interrupted(session: Session) -> None:
    """Record each run that a stopped server left unfinished, and make its suite due again."""
    for row in _started_schedules(session):
        started, row.started_at = row.started_at or now(), None
        earlier = history.list_runs(session, row.name, None, _MAX_RERUNS)
        if earlier and not earlier[0].interrupted and earlier[0].started_at >= started:
            continue  # It recorded its run before the server stopped.
        # The suite itself may be what brings the server down.
        runs_again = sum(run.interrupted for run in earlier) < _MAX_RERUNS
        then = "It runs again now." if runs_again else "It waits for its next time."
        run = _failed_run(row.name, "machine", f"It was interrupted by a restart. {then}", started)
        history.record(session, run.model_copy(update={"interrupted": True}))
        if runs_again:
            run_now(session, row.name)


def _first_due(schedules: list[Schedule]) -> Schedule | None:
    due = [
        (each.next_at, each.name, each)
        for each in schedules
        if each.next_at and each.next_at <= now()
    ]
    return min(due)[2] if due else None


def _claim_due(session: Session) -> Schedule | None:
    if schedule := _first_due(list_schedules(session)):
        row = _find(session, schedule.name)
        row.schedule, row.started_at = _with_next_time(schedule), now()
    return schedule


async def _run(services: Services, schedule: Schedule, link_env: dict[str, str]) -> None:
    """Run `modelyard regress` with an ephemeral key. If it records no run, record a failure."""
    started = now()
    newest = partial(history.list_runs, suite=schedule.name, after=None, limit=1)
    before = await services.database.read(newest)
    home = services.settings.home
    with services.keyring.ephemeral_key(
        Caller(name=f"schedule:{schedule.name}", role=Role.ADMIN)
    ) as address:
        env = {
            "MODELYARD_URL": address.url,
            "MODELYARD_API_KEY": address.key,
            "MODELYARD_HOME": str(home),
        }
        child = Child(
            [sys.executable, "-P", "-m", "modelyard", "regress", schedule.suite],
            os.environ | ownership_env(home) | link_env | env,
        )
        try:
            await asyncio.to_thread(child.wait)
        finally:
            await asyncio.to_thread(child.stop, 10)  # This leaves time for its cleanup commands.
    if await services.database.read(newest) == before:
        outcome: RunOutcome = "invalid" if child.exit_status == WRONG_INPUT else "machine"
        cause = (
            f"It {describe_exit(child.exit_status or 0)}. {''.join(child.take_lines()[-1:]):.500}"
        )
        failure = _failed_run(schedule.name, outcome, cause, started)
        await services.database.write(lambda session: history.record(session, failure))


def _failed_run(suite: str, outcome: RunOutcome, cause: str, started: datetime) -> Run:
    """Return a run in which no case ran. It is partial, so it hides no earlier regression."""
    return Run(
        suite=suite,
        outcome=outcome,
        headline=f"{suite}: {OUTCOME_PHRASES[outcome]}. {cause}",
        hardware="",
        started_at=started,
        seconds=(now() - started).total_seconds(),
        cases=[CaseResult(name=suite, outcome=outcome, cause=cause)],
        partial=True,
    )


def _with_next_time(schedule: Schedule) -> Schedule:
    """Return the schedule with its next time set. Raise if its cron or time zone is invalid."""
    try:
        zone = ZoneInfo(schedule.timezone)
    except (KeyError, ValueError, OSError):
        raise ModelyardError(
            Code.INVALID_REQUEST,
            f"There is no time zone {schedule.timezone!r}.",
            "Use a name such as Europe/Paris.",
        ) from None
    try:
        moment: datetime = next(CronSim(schedule.cron, now().astimezone(zone)))
    except (CronSimError, StopIteration) as error:
        hint = 'Give a minute, an hour, a day, a month and a weekday: "0 3 * * *" is 3:00 each day.'
        raise ModelyardError(
            Code.INVALID_REQUEST,
            f"{schedule.cron!r} is not a valid schedule: {str(error) or 'It never matches'}.",
            hint,
        ) from None
    return schedule.model_copy(update={"next_at": moment.astimezone(UTC)})


def _find(session: Session, name: str) -> ScheduleRow:
    if not (row := session.get(ScheduleRow, name)):
        raise ModelyardError(
            Code.NOT_FOUND,
            f"There is no schedule {name:.100}.",
            "`modelyard schedule list` shows them.",
        )
    return row
