"""Batch input and output files. Only a file's owner and admins can see it."""

import secrets
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.batches import StoredFile
from modelyard.schemas.keys import Caller
from modelyard.storage.files import Files
from modelyard.storage.tables.base import now
from modelyard.storage.tables.batches import BatchRow, FileRow

R = TypeVar("R", FileRow, BatchRow)


def save(
    store: Files, draft: Path, owner: str, filename: str, purpose: str, seconds: int
) -> FileRow:
    """Move a draft into the store, and return a row for the caller to add to its session."""
    row = FileRow(
        name=f"file-{secrets.token_hex(12)}",
        owner=owner,
        filename=filename,
        purpose=purpose,
        bytes=draft.stat().st_size,
        created_at=now(),
        expires_at=now() + timedelta(seconds=seconds),
    )
    store.keep(draft, row.name)
    return row


def owned(kind: type[R], caller: Caller) -> Select[R]:
    return select(kind) if caller.is_admin else select(kind).where(kind.owner == caller.name)


def find(session: Session, kind: type[R], name: str, caller: Caller) -> R:
    if row := session.scalar(owned(kind, caller).where(kind.name == name)):
        return row
    what = "file" if kind is FileRow else "batch"
    raise ModelyardError(
        Code.NOT_FOUND,
        f"There is no {what} {name:.80}.",
        "An API key sees only its own files and batches.",
    )


def page(
    session: Session,
    query: Select[R],
    kind: type[R],
    after: R | None,
    limit: int,
    *,
    oldest_first: bool = False,
) -> tuple[list[R], bool]:
    """Return one page of rows, and whether there are more."""
    if after:
        query = query.where(kind.id > after.id if oldest_first else kind.id < after.id)
    rows = session.scalars(
        query.order_by(kind.id if oldest_first else kind.id.desc()).limit(limit + 1)
    ).all()
    return list(rows[:limit]), len(rows) > limit


def delete_expired_rows(session: Session) -> list[str]:
    """Return the names of the expired files, for the caller to remove once this has committed."""
    expired = session.scalars(select(FileRow).where(FileRow.expires_at < now())).all()
    for row in expired:
        session.delete(row)
    return [row.name for row in expired]


def names(session: Session) -> set[str]:
    return set(session.scalars(select(FileRow.name)))


def to_stored_file(row: FileRow) -> StoredFile:
    return StoredFile(
        id=row.name,
        bytes=row.bytes,
        created_at=int(row.created_at.timestamp()),
        expires_at=int(row.expires_at.timestamp()),
        filename=row.filename,
        purpose=row.purpose,
    )
