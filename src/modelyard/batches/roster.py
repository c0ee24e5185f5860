"""The list of workers, with each one's state, trust and credit."""

from collections import Counter, defaultdict
from datetime import timedelta

from sqlalchemy import ColumnElement, func, select, true
from sqlalchemy.orm import Session

from modelyard.batches import trust
from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.batches import Worker, WorkerState
from modelyard.storage.tables.access import KeyRow
from modelyard.storage.tables.base import now
from modelyard.storage.tables.batches import AttemptRow, WorkerRow

# A worker asks for work every second, and sends a heartbeat at least every five.
OFFLINE_AFTER = timedelta(seconds=20)


def list_workers(session: Session) -> list[Worker]:
    """Return the workers in descending order of credit, without those that were removed."""
    return sorted(_describe(session, true()), key=lambda worker: -worker.credit)


def _describe(session: Session, condition: ColumnElement[bool]) -> list[Worker]:
    """Return the listed workers whose rows meet the condition."""
    is_wanted = condition & WorkerRow.removed_at.is_(None)
    by = AttemptRow.worker_id, AttemptRow.outcome, AttemptRow.validity
    sums = select(*by, func.count(), func.sum(AttemptRow.credit)).group_by(*by)
    sums = sums.join(AttemptRow.worker).where(is_wanted)
    counts = defaultdict[int | None, Counter[str]](Counter)
    credit = defaultdict[int | None, float](float)
    for id, outcome, validity, count, earned in session.execute(sums):
        counts[id][validity or outcome or "in_progress"] += count
        credit[id] += float(earned)
    listed = select(WorkerRow, KeyRow.revoked_at).join(KeyRow).where(is_wanted)
    return [
        Worker(
            id=row.id,
            key=row.key,
            name=row.name,
            hardware=row.hardware,
            state="revoked" if revoked_at else _state(row, counts[row.id]),
            seen_at=row.seen_at,
            is_proven=trust.is_proven(row),
            quota=row.quota,
            paused_until=row.paused_until if (row.paused_until or now()) > now() else None,
            credit=credit[row.id],
            attempts=counts[row.id],
        )
        for row, revoked_at in session.execute(listed)
    ]


def remove_worker(session: Session, id: int) -> Worker:
    """Take a worker off the list. Its attempts stay with their batches, for audits."""
    if not (worker := next(iter(_describe(session, WorkerRow.id == id)), None)):
        raise ModelyardError(Code.NOT_FOUND, f"There is no worker {id}.", "List the workers.")
    if worker.state in ("working", "idle"):
        raise ModelyardError(
            Code.CONFLICT,
            f"{worker.name} is connected, so it would be listed again at once.",
            f"Stop it first, or run `modelyard keys revoke {worker.key}`.",
        )
    session.get_one(WorkerRow, id).removed_at = now()
    return worker


def is_online(row: WorkerRow) -> bool:
    return now() - row.seen_at < OFFLINE_AFTER


def is_any_online(session: Session) -> bool:
    recent = select(WorkerRow.id).where(WorkerRow.seen_at > now() - OFFLINE_AFTER)
    return bool(session.scalar(recent.join(KeyRow).where(KeyRow.revoked_at.is_(None)).limit(1)))


def _state(row: WorkerRow, attempts: Counter[str]) -> WorkerState:
    if not is_online(row):
        return "offline"
    return "working" if attempts["in_progress"] else "idle"
