"""Assigns units to workers, and receives their heartbeats and reports."""

import random
from datetime import timedelta
from functools import partial

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from modelyard.batches import trust, units
from modelyard.batches.answering import Answerer
from modelyard.batches.lifecycle import is_running
from modelyard.batches.units import Answer
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.settings import Settings
from modelyard.core.text import format_bytes
from modelyard.engines.registry import ENGINES, engines_for
from modelyard.packaging.formats import format_of
from modelyard.pipeline.services import Services
from modelyard.schemas.artifact import Manifest
from modelyard.schemas.keys import Caller
from modelyard.schemas.workers import Assignment, WorkItem, WorkReport, WorkRequest, WorkResponse
from modelyard.storage.tables.base import now
from modelyard.storage.tables.batches import AttemptRow, UnitRow, WorkerRow
from modelyard.storage.tables.releases import ReleaseRow

MAX_MACHINES = 1000  # For each API key.
_MAX_EXTENSIONS = 24  # How many times heartbeats can renew a deadline.
_RNG = random.SystemRandom()


async def assign(services: Services, request: WorkRequest, caller: Caller) -> WorkResponse:
    """Assign a unit. A worker that already has one gets it again, so the call is safe to retry."""
    settings = services.settings
    claimed = await services.database.write(lambda s: _claim(s, settings, request, caller))
    if isinstance(claimed, WorkResponse):
        return claimed
    id, release, path, bodies = claimed
    try:
        answerer = await Answerer.open(services, release, path)
        planned = [await answerer.plan(line, body) for line, body in bodies.items()]
    except ModelyardError:  # The release may be stopped. The server then reports the error itself.
        planned = []
    return await services.database.write(
        partial(_save_items, settings=settings, id=id, planned=planned)
    )


def record_heartbeat(
    session: Session, settings: Settings, id: int, progress: float, caller: Caller
) -> bool:
    """Extend the attempt's deadline, and return whether it is still needed."""
    attempt = attempt_of(session, id, caller)
    assert attempt.worker
    attempt.worker.seen_at = now()
    if not attempt.outcome:
        timeout = timedelta(seconds=settings.attempt_seconds)
        attempt.progress = progress
        attempt.deadline = min(now() + timeout, attempt.sent_at + _MAX_EXTENSIONS * timeout)
    return _is_wanted(attempt)


def receive_report(
    session: Session, settings: Settings, id: int, report: WorkReport, caller: Caller
) -> bool:
    """Store a report, and return whether it was still needed. It never reveals an audit."""
    attempt = attempt_of(session, id, caller)
    if attempt.outcome not in (None, "no_reply", "not_needed"):
        return attempt.outcome == "success"  # The report is a duplicate.
    worker, is_wanted = attempt.worker, _is_wanted(attempt)
    assert worker
    attempt.cost = report.cost.model_copy(update={"stderr": report.cost.stderr.replace("\0", "")})
    if report.outcome == "success" and is_wanted:
        attempt.report, attempt.progress = report.model_dump_json(include={"outcome", "done"}), 1
        attempt.checked = _must_audit(session, attempt) or _RNG.random() < settings.check_share
        attempt.validity = "pending"
        units.end(session, attempt, "success")
    elif not attempt.outcome:
        units.end(
            session,
            attempt,
            "not_needed" if report.outcome == "success" else report.outcome,
            report.cause,
        )
        if report.outcome == "worker_error":
            trust.failed(worker)
    return is_wanted


def attempt_of(session: Session, id: int, caller: Caller) -> AttemptRow:
    attempt = session.get(AttemptRow, id)
    if not (attempt and attempt.worker and attempt.worker.key == caller.name):
        raise ModelyardError(Code.NOT_FOUND, f"This key has no attempt {id}.", "Ask for work.")
    return attempt


def manifest_for(session: Session, id: int, caller: Caller) -> Manifest:
    """Return the attempt's manifest. A worker may download only artifacts that it is assigned."""
    attempt = attempt_of(session, id, caller)
    if not (_is_wanted(attempt) and (manifest := attempt.unit.release.manifest)):
        raise ModelyardError(Code.CONFLICT, f"Attempt {id} has ended.", "Ask for work.")
    return manifest


def _is_wanted(attempt: AttemptRow) -> bool:
    """Return whether its report is needed. A late one is, until its unit is done elsewhere."""
    is_open = attempt.outcome in (None, "no_reply") and attempt.unit.state in ("waiting", "running")
    return is_open and is_running(attempt.unit.batch)


def _must_audit(session: Session, attempt: AttemptRow) -> bool:
    """Return True for every unit of a new worker, and for a trusted one's first in each batch."""
    own = select(AttemptRow.id).filter_by(worker_id=attempt.worker_id, checked=True).join(UnitRow)
    in_batch = session.scalar(own.where(UnitRow.batch_id == attempt.unit.batch_id).limit(1))
    return not (attempt.worker and trust.is_proven(attempt.worker) and in_batch)


def _claim(
    session: Session, settings: Settings, request: WorkRequest, caller: Caller
) -> WorkResponse | tuple[int, str, str, dict[int, str]]:
    """Return the response, or an attempt's id, release, path and bodies if it needs preparing."""
    worker = _register_worker(session, request, caller)
    own = select(AttemptRow).filter_by(worker_id=worker.id)
    if not (attempt := session.scalar(own.filter_by(outcome=None))):
        if worker.paused_until and worker.paused_until > now():
            return WorkResponse(
                why_not=f"Paused after an error, until {worker.paused_until:%H:%M:%S} UTC."
            )
        if len(session.scalars(own.filter_by(validity="pending")).all()) >= worker.quota:
            return WorkResponse(why_not="Waiting for the server to validate this worker's reports.")
        if isinstance(unit := _find_unit(session, request, caller), WorkResponse):
            return unit
        deadline = now() + timedelta(seconds=settings.attempt_seconds)
        attempt = units.begin(session, unit, AttemptRow(worker=worker, deadline=deadline))
    if attempt.items:
        return _to_assignment(attempt, settings)
    bodies = units.bodies(session, attempt.unit, unanswered=True)
    return attempt.id, attempt.unit.release.ref, attempt.unit.batch.asked.endpoint, bodies


def _register_worker(session: Session, request: WorkRequest, caller: Caller) -> WorkerRow:
    own = select(WorkerRow).filter_by(key=caller.name)
    if not (row := session.scalar(own.filter_by(machine=request.machine))):
        machines = session.scalar(select(func.count()).select_from(own.subquery())) or 0
        if machines >= MAX_MACHINES:
            message = f"This key has been used on {MAX_MACHINES:,} machines."
            raise ModelyardError(Code.FORBIDDEN, message, "Ask for another key.")
        row = WorkerRow(
            key=caller.name, machine=request.machine, quota=trust.FIRST_QUOTA, errors=0, streak=0
        )
    row.name, row.hardware, row.seen_at = request.name, request.hardware, now()
    row.removed_at = None
    session.add(row)
    session.flush()
    return row


def _find_unit(session: Session, request: WorkRequest, caller: Caller) -> UnitRow | WorkResponse:
    """Return a unit that the worker can run, preferring artifacts that it has cached."""
    portable = units.waiting().where(UnitRow.portable.is_(True))
    ids = portable.with_only_columns(UnitRow.release_id).order_by(None).distinct()
    releases = session.scalars(select(ReleaseRow).where(ReleaseRow.id.in_(ids))).all()
    obstacles = {row: _obstacle(row, request) for row in releases if caller.may_call(row.model)}
    fitting = [row for row, why_not in obstacles.items() if not why_not]
    cached = [row for row in fitting if row.manifest and row.manifest.digest in request.artifacts]
    chosen = portable.where(UnitRow.release_id.in_([row.id for row in cached or fitting]))
    if unit := session.scalar(chosen.limit(1)):
        return unit
    is_calibrating = session.scalar(units.waiting().where(UnitRow.portable.is_(None)).limit(1))
    idle = "The server is preparing work." if is_calibrating else "There is no work."
    return WorkResponse(why_not=next(iter(obstacles.values()), idle))


def _obstacle(release: ReleaseRow, request: WorkRequest) -> str:
    """Return why the worker cannot run this release, or an empty string if it can."""
    assert release.manifest and release.launch
    if (format := format_of(release.manifest).name) not in request.formats:
        return f"The work needs the engine {' or '.join(engines_for(format))}."
    weights = release.manifest.bytes
    needed = release.inputs.shape.replica_bytes(weights, release.launch.context)
    if needed > request.memory_bytes:
        return (
            f"The work needs {format_bytes(needed)} of memory, "
            f"and {format_bytes(request.memory_bytes)} is free."
        )
    if release.manifest.digest not in request.artifacts and 1.1 * weights > request.disk_bytes:
        return (
            f"The work needs {format_bytes(weights)} of disk, "
            f"and {format_bytes(request.disk_bytes)} is free."
        )
    return ""


def _save_items(
    session: Session, settings: Settings, id: int, planned: list[WorkItem | Answer]
) -> WorkResponse:
    attempt = session.get_one(AttemptRow, id)
    unit, vocabulary_size = attempt.unit, attempt.unit.release.inputs.shape.vocabulary
    items = [each for each in planned if isinstance(each, WorkItem)]
    units.record(session, unit.batch, (each for each in planned if isinstance(each, Answer)), None)
    engines = [ENGINES[name] for name in engines_for(unit.release.inputs.format)]
    if not items or not all(
        all(id < vocabulary_size for id in item.options.logit_bias)
        and all(engine.samples_like_the_others(item.options) for engine in engines)
        for item in items
    ):
        unit.portable = False  # An engine would refuse it or differ, and the worker get the blame.
        units.end(session, attempt, "not_needed")
    if attempt.outcome:
        return WorkResponse(why_not="There is no work.")
    attempt.items = items
    return _to_assignment(attempt, settings)


def _to_assignment(attempt: AttemptRow, settings: Settings) -> WorkResponse:
    unit, release = attempt.unit, attempt.unit.release
    assert release.manifest and release.launch and attempt.deadline and attempt.items
    hidden = {"source": "", "commit": None, "base": None, "base_commit": None}
    assignment = Assignment(
        attempt=attempt.id,
        unit=f"{unit.batch.name}-{unit.number}",
        deadline=attempt.deadline,
        heartbeat_seconds=min(settings.attempt_seconds / 5, 5),
        manifest=release.manifest.model_copy(update=hidden),
        shape=release.inputs.shape,
        context=release.launch.context,
        items=attempt.items,
    )
    return WorkResponse(assignment=assignment)
