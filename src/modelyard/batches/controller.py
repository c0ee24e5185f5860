"""The background tasks that move each batch through its statuses."""

import asyncio
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from modelyard.batches import calibration, files, intake, outputs, trust, units, validation
from modelyard.batches.lifecycle import is_running, move
from modelyard.batches.runner import BatchRunner
from modelyard.core.errors import ModelyardError
from modelyard.pipeline.services import Services
from modelyard.runtime.supervisor import Task, every, on_change
from modelyard.schemas.batches import FILE_SECONDS, BatchStatus
from modelyard.schemas.keys import Usage
from modelyard.storage.tables.base import now
from modelyard.storage.tables.batches import AttemptRow, BatchRow, FileRow, RequestRow, UnitRow

_CLEANUP_SECONDS = 30
_FILE_CLOCK_LAG_SECONDS = 0.1  # Modification times come from a coarser clock.
_RECHECK_WINDOW = timedelta(days=7)


class BatchController:
    def __init__(self, services: Services) -> None:
        self._services, self._database = services, services.database
        self._started = time.time()

    async def start(self) -> dict[str, Task]:
        """Prepare for a new term as the leader, and return the tasks to run during it."""
        database = self._database
        with suppress(ModelyardError):  # If this fails, workers' units are merely reassigned.
            await database.write(self._extend_deadlines_after_restart)
        return {
            "read and write batch files": on_change(database, [BatchRow], self._process_files),
            "run batches": BatchRunner(self._services).work,
            "validate workers' reports": on_change(
                database, [BatchRow, AttemptRow], self._validate
            ),
            "advance batches": on_change(database, [BatchRow, AttemptRow], self._advance),
            "remove expired batch files": every(_CLEANUP_SECONDS, self._clean_up),
        }

    def _extend_deadlines_after_restart(self, session: Session) -> None:
        """Give workers more time, since their heartbeats were lost while no server ran."""
        deadline = now() + timedelta(seconds=self._services.settings.attempt_seconds)
        overdue = update(AttemptRow).where(
            AttemptRow.outcome.is_(None), AttemptRow.deadline < deadline
        )
        session.execute(overdue.values(deadline=deadline))

    async def _batches(self, *statuses: BatchStatus) -> list[BatchRow]:
        query = select(BatchRow).where(BatchRow.status.in_(statuses)).order_by(BatchRow.id)
        return await self._database.read(lambda session: list(session.scalars(query)))

    async def _process_files(self) -> None:
        """Read input files and write output files, in one task so that the two never overlap."""
        for batch in await self._batches("validating", "finalizing"):
            if batch.status == "validating":
                await intake.ingest(self._services, batch)
            else:
                await self._finish(batch)

    async def _validate(self) -> None:
        await calibration.calibrate(self._services)
        await validation.validate(self._services)

    async def _advance(self) -> bool:
        for batch in (batches := await self._batches("in_progress", "cancelling")):
            await self._database.write(partial(_advance, id=batch.id))
        return bool(batches)

    async def _finish(self, batch: BatchRow) -> None:
        is_complete, store = (
            batch.completed + batch.failed == batch.total,
            self._services.store.files,
        )
        final_status: BatchStatus = (
            "cancelled"
            if "cancelling" in batch.times
            else "completed"
            if is_complete
            else "expired"
        )
        seconds = (expiry := batch.asked.output_expires_after) and expiry.seconds

        def write(session: Session) -> list[FileRow | None]:
            drafts = {"output": store.draft(), "error": store.draft()}
            try:
                outputs.write(session, batch, final_status, *drafts.values())
                return [
                    files.save(
                        store,
                        draft,
                        batch.owner,
                        f"{batch.name}_{kind}.jsonl",
                        "batch_output",
                        seconds or FILE_SECONDS,
                    )
                    if draft.stat().st_size
                    else None
                    for kind, draft in drafts.items()
                ]
            finally:
                for draft in drafts.values():
                    draft.unlink(missing_ok=True)

        written = await self._database.read(write)

        def save(session: Session) -> None:
            row = session.get_one(BatchRow, batch.id)
            session.add_all(filter(None, written))
            row.output_file, row.error_file = (file.name if file else None for file in written)
            row.not_run = row.total - row.completed - row.failed
            row.failed += row.not_run
            row.purge_at = now() + (timedelta() if row.workers == "false" else _RECHECK_WINDOW)
            move(row, final_status)

        await self._database.write(save)
        if owner := await self._services.keyring.named(batch.owner):
            used = Usage(
                requests=batch.completed,
                prompt_tokens=batch.input_tokens,
                completion_tokens=batch.output_tokens,
            )
            self._services.quotas.count(owner, used)

    async def _clean_up(self) -> None:
        """Delete expired files and old requests, one unit per transaction to keep locks short."""
        # With a single server, no file from before its start can still be in use as a draft.
        before = 0 if self._database.can_be_shared else self._started - _FILE_CLOCK_LAG_SECONDS
        store = self._services.store.files
        for name in await self._database.write(files.delete_expired_rows):
            await asyncio.to_thread(store.remove, name)
        known = await self._database.read(files.names)
        await asyncio.to_thread(store.remove_strays, known, before)
        while await self._database.write(_purge_one_unit):  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def _advance(session: Session, id: int) -> None:
    """End overdue attempts, and start finalizing the batch once nothing is left to wait for."""
    batch = session.get_one(BatchRow, id)
    attempts = select(AttemptRow).join(UnitRow).where(UnitRow.batch_id == id)
    for attempt in session.scalars(attempts.where(AttemptRow.outcome.is_(None))).all():
        if not is_running(batch):
            units.end(session, attempt, "not_needed", "Its batch was cancelled, or has expired.")
        elif attempt.worker and attempt.deadline and attempt.deadline < now():
            units.end(session, attempt, "no_reply", "Its deadline passed.")
            trust.failed(attempt.worker)
    has_open_unit = session.scalar(
        select(UnitRow.id).filter_by(batch_id=id).where(UnitRow.state != "done").limit(1)
    )
    has_pending_report = session.scalar(attempts.where(AttemptRow.validity == "pending").limit(1))
    if not (has_pending_report or (has_open_unit and is_running(batch))):
        move(batch, "finalizing")


def _purge_one_unit(session: Session) -> bool:
    """Delete one old unit's requests and reports. Return False if there were none."""
    if not (batch := session.scalar(select(BatchRow).where(BatchRow.purge_at < now()).limit(1))):
        return False
    if unit := session.scalar(select(RequestRow.unit_id).filter_by(batch_id=batch.id).limit(1)):
        session.execute(delete(RequestRow).filter_by(unit_id=unit))
        attempts = update(AttemptRow).filter_by(unit_id=unit)
        session.execute(attempts.filter_by(validity="pending").values(validity="inconclusive"))
        session.execute(attempts.values(items=None, report=None))
    else:
        batch.purge_at = None
    return True
