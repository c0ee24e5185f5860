"""How far a batch has got and what it waits for, in more detail than OpenAI's schema has."""

from typing import NamedTuple

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from modelyard.batches import records, roster
from modelyard.runtime.scheduler import WAITING_FOR
from modelyard.schemas.batches import ENDED, Batch
from modelyard.storage.tables.batches import AttemptRow, BatchRow, UnitRow


class BatchProgress(NamedTuple):
    batch: Batch
    failed: int  # The requests that ran and got an error.
    not_run: int | None  # If None, they were not counted, and `failed` includes them.
    first_error: str
    waiting_for: str

    @property
    def has_ended(self) -> bool:
        return self.batch.status in ENDED

    @property
    def status(self) -> str:
        """The batch's status, except that "completed" means that every request was answered."""
        if self.batch.status != "completed" or not self.failed:
            return self.batch.status
        return "some_failed" if self.batch.request_counts.completed else "all_failed"


def progress_of(session: Session, row: BatchRow) -> BatchProgress:
    is_uncounted = row.not_run is None and row.status in ("cancelled", "expired")
    return BatchProgress(
        records.to_batch(row),
        failed=row.failed - (row.not_run or 0),
        not_run=None if is_uncounted else row.not_run or 0,
        first_error=(row.first_error or "") if row.failed else "",
        waiting_for=_waiting_for(session, row) if row.status == "in_progress" else "",
    )


def _waiting_for(session: Session, row: BatchRow) -> str:
    """Return why nothing is working on a batch, or "" if something is or its note says why."""

    def has_unit(*conditions: ColumnElement[bool]) -> bool:
        units = select(UnitRow.id).where(UnitRow.batch_id == row.id, *conditions)
        return session.scalar(units.limit(1)) is not None

    open_attempts = select(AttemptRow).filter_by(outcome=None).join(UnitRow)
    workers = [each.worker for each in session.scalars(open_attempts.filter_by(batch_id=row.id))]
    is_running = any(not worker or roster.is_online(worker) for worker in workers)
    if is_running or (row.note or "").startswith(WAITING_FOR):
        return ""
    if silent := next(filter(None, workers), None):
        return f"{WAITING_FOR}{silent.name}, which is offline. Its deadline frees its unit."
    if has_unit(UnitRow.state == "checking"):
        return f"{WAITING_FOR}the server to validate a worker's results."
    if not has_unit(UnitRow.state == "waiting"):
        return ""
    if row.workers != "only" or has_unit(UnitRow.state == "waiting", UnitRow.portable.is_(False)):
        return f"{WAITING_FOR}its turn on the server."
    if not roster.is_any_online(session):
        return f"{WAITING_FOR}a worker. Only workers may run it, and none is connected."
    if has_unit(UnitRow.portable.is_(None)):
        return f"{WAITING_FOR}the server to calibrate its audit of workers."
    return f"{WAITING_FOR}a free worker that has the engine and the memory for it."
