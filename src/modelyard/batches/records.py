"""Converts batch, unit and attempt rows to their API types."""

from sqlalchemy import select
from sqlalchemy.orm import Session, selectinload

from modelyard.batches.lifecycle import expiry_of
from modelyard.schemas.batches import Attempt, Batch, Counts, LineErrors, Unit
from modelyard.storage.tables.batches import AttemptRow, BatchRow, UnitRow


def to_batch(row: BatchRow) -> Batch:
    times = {f"{status}_at": int(at.timestamp()) for status, at in row.times.items()}
    return Batch(
        id=row.name,
        endpoint=row.asked.endpoint,
        model=row.model,
        errors=LineErrors(data=row.errors) if row.errors else None,
        input_file_id=row.asked.input_file_id,
        completion_window=row.asked.completion_window,
        status="cancelling"
        if row.status == "finalizing" and "cancelling" in row.times
        else row.status,
        output_file_id=row.output_file,
        error_file_id=row.error_file,
        created_at=times.pop("validating_at"),
        expires_at=int(expiry_of(row).timestamp()),
        request_counts=Counts(total=row.total, completed=row.completed, failed=row.failed),
        usage={
            "input_tokens": row.input_tokens,
            "output_tokens": row.output_tokens,
            "total_tokens": row.input_tokens + row.output_tokens,
            "input_tokens_details": {"cached_tokens": 0},  # Batches count neither of these.
            "output_tokens_details": {"reasoning_tokens": 0},
        },
        metadata=row.asked.metadata or {},
        note=row.note,
    ).model_copy(update=times)


def units(session: Session, batch: BatchRow, after: int, limit: int) -> list[Unit]:
    query = select(UnitRow).where(UnitRow.batch_id == batch.id, UnitRow.number > after)
    query = query.options(selectinload(UnitRow.attempts)).order_by(UnitRow.number).limit(limit)
    return [
        Unit(
            number=row.number,
            requests=row.requests,
            state=row.state,
            attempts=list(map(to_attempt, row.attempts)),
        )
        for row in session.scalars(query)
    ]


def to_attempt(row: AttemptRow) -> Attempt:
    same = {name: getattr(row, name) for name in Attempt.model_fields if hasattr(row, name)}
    return Attempt.model_validate(
        same
        | {
            "batch": row.unit.batch.name,
            "unit": row.unit.number,
            "worker": row.worker and f"{row.worker.key} on {row.worker.name}",
            "state": "over" if row.outcome else "in_progress",
        }
    )
