"""State changes of units and attempts. Only this module stores a request's answer."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from modelyard.batches.lifecycle import accepts_answers
from modelyard.schemas.batches import AttemptOutcome
from modelyard.storage.tables.base import now
from modelyard.storage.tables.batches import AttemptRow, BatchRow, RequestRow, UnitRow

WORKER_ATTEMPTS = 3  # After this many, the server runs the unit itself.


class Answer(NamedTuple):
    line: int
    status: int
    json: str
    input_tokens: int = 0
    output_tokens: int = 0


def waiting() -> Select[UnitRow]:
    """Return a query for the waiting units, which takes batches in turn."""
    query = select(UnitRow).join(BatchRow).where(BatchRow.status == "in_progress")
    return query.where(UnitRow.state == "waiting").order_by(BatchRow.served_at, UnitRow.number)


def bodies(session: Session, unit: UnitRow, *, unanswered: bool) -> dict[int, str]:
    query = select(RequestRow.line, RequestRow.body).where(RequestRow.unit_id == unit.id)
    query = query.where(RequestRow.status.is_(None)) if unanswered else query
    return dict(session.execute(query.order_by(RequestRow.place)).all())


def begin(session: Session, unit: UnitRow, attempt: AttemptRow) -> AttemptRow:
    unit.attempts.append(attempt)
    unit.state, unit.batch.served_at = "running", now()
    session.flush()
    return attempt


def end(session: Session, attempt: AttemptRow, outcome: AttemptOutcome, cause: str = "") -> None:
    attempt.outcome = outcome
    attempt.cause = cause.replace("\0", "")
    attempt.ended_at = now()
    refresh_state(session, attempt.unit)


def refresh_state(session: Session, unit: UnitRow) -> None:
    """Recompute the unit's state from its requests and attempts."""
    unanswered = select(RequestRow.line).filter_by(unit_id=unit.id, status=None).limit(1)
    is_done = unit.state == "done" and not accepts_answers(unit.batch)
    if is_done or session.scalar(unanswered) is None:
        unit.state = "done"
        for attempt in (attempt for attempt in unit.attempts if not attempt.outcome):
            attempt.outcome, attempt.ended_at = "not_needed", now()
    elif any(attempt.validity == "pending" for attempt in unit.attempts):
        unit.state = "checking"
    else:
        unit.state = "waiting" if all(attempt.outcome for attempt in unit.attempts) else "running"
    tried = sum(bool(attempt.worker_id and attempt.outcome) for attempt in unit.attempts)
    if tried >= WORKER_ATTEMPTS:
        unit.portable = False


def record(
    session: Session, batch: BatchRow, answers: Iterable[Answer], attempt_id: int | None
) -> None:
    """Store answers. A request that already has one keeps it."""
    by_line = {answer.line: answer for answer in answers} if accepts_answers(batch) else {}
    query = select(RequestRow).filter_by(batch_id=batch.id, status=None)
    for row in session.scalars(query.where(RequestRow.line.in_(by_line))) if by_line else ():
        _, row.status, row.answer, row.input_tokens, row.output_tokens = by_line[row.line]
        row.attempt_id = attempt_id
        if row.status != 200 and not batch.first_error:
            batch.first_error = _error_message(by_line[row.line].json)
        _count(batch, row, 1)


def withdraw(session: Session, attempt: AttemptRow) -> None:
    query = select(RequestRow).filter_by(unit_id=attempt.unit_id, attempt_id=attempt.id)
    for row in session.scalars(query).all():
        _count(attempt.unit.batch, row, -1)
        row.status = row.answer = row.attempt_id = None


def lines_answered_by(session: Session, attempt: AttemptRow) -> list[int]:
    query = select(RequestRow.line).filter_by(unit_id=attempt.unit_id, attempt_id=attempt.id)
    return list(session.scalars(query))


def _error_message(answer: str) -> str:
    """Return the message of an error's body, as text that any database can store."""
    message: str = json.loads(answer)["error"]["message"]
    return message[:500].replace("\0", "").encode(errors="replace").decode()


def _count(batch: BatchRow, row: RequestRow, sign: int) -> None:
    batch.completed += sign * (row.status == 200)
    batch.failed += sign * (row.status != 200)
    batch.input_tokens += sign * row.input_tokens
    batch.output_tokens += sign * row.output_tokens
