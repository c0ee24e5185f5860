"""Batch inference: files, batches, work units, requests, workers and attempts."""

from datetime import datetime

from sqlalchemy import ForeignKey, Text
from sqlalchemy.orm import Mapped, mapped_column, relationship

from modelyard.schemas.batches import AttemptOutcome, BatchRequest, BatchStatus, LineError, Validity
from modelyard.schemas.workers import Cost, WorkItem
from modelyard.storage.tables.base import Document, Row, now
from modelyard.storage.tables.releases import ReleaseRow


class FileRow(Row):
    __tablename__ = "files"

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)  # Its id in the API.
    owner: Mapped[str] = mapped_column(index=True)
    filename: Mapped[str]
    purpose: Mapped[str]
    bytes: Mapped[int]
    created_at: Mapped[datetime] = mapped_column(default=now)
    expires_at: Mapped[datetime]


class BatchRow(Row):
    __tablename__ = "batches"
    watched = ("status",)

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)  # Its id in the API.
    owner: Mapped[str] = mapped_column(index=True)
    asked: Mapped[BatchRequest] = mapped_column(Document(BatchRequest))
    workers: Mapped[str]  # Whether remote workers may run it: "false", "true" or "only".
    status: Mapped[BatchStatus] = mapped_column(Text, index=True)
    # When the batch entered each status.
    times: Mapped[dict[str, datetime]] = mapped_column(Document(dict[str, datetime]))
    served_at: Mapped[datetime] = mapped_column(default=now)  # Batches are served round-robin.
    model: Mapped[str | None]
    errors: Mapped[list[LineError]] = mapped_column(Document(list[LineError]), default=list)
    note: Mapped[str | None]
    output_file: Mapped[str | None]
    error_file: Mapped[str | None]
    total: Mapped[int] = mapped_column(default=0)
    completed: Mapped[int] = mapped_column(default=0)
    failed: Mapped[int] = mapped_column(default=0)  # Once it has ended, this includes `not_run`.
    not_run: Mapped[int | None]  # Set when it ends. Version 0.1.0 did not count them.
    first_error: Mapped[str | None]  # The message of the first request that failed.
    input_tokens: Mapped[int] = mapped_column(default=0)
    output_tokens: Mapped[int] = mapped_column(default=0)
    purge_at: Mapped[datetime | None]  # When to delete its requests, after writing its files.


class UnitRow(Row):
    __tablename__ = "units"

    id: Mapped[int] = mapped_column(primary_key=True)
    batch_id: Mapped[int] = mapped_column(ForeignKey("batches.id"), index=True)
    number: Mapped[int]
    release_id: Mapped[int] = mapped_column(ForeignKey("releases.id"))
    requests: Mapped[int]
    state: Mapped[str] = mapped_column(default="waiting", index=True)
    portable: Mapped[bool | None]  # Whether workers can run it. None until calibration.

    batch: Mapped[BatchRow] = relationship()
    release: Mapped[ReleaseRow] = relationship()
    attempts: Mapped[list["AttemptRow"]] = relationship(
        back_populates="unit", order_by="AttemptRow.id"
    )


class RequestRow(Row):
    """One line of a batch's input file. It holds at most one result, so none is duplicated."""

    __tablename__ = "requests"

    batch_id: Mapped[int] = mapped_column(ForeignKey("batches.id"), primary_key=True)
    line: Mapped[int] = mapped_column(primary_key=True)
    unit_id: Mapped[int] = mapped_column(ForeignKey("units.id"), index=True)
    place: Mapped[int]  # Its index in the unit.
    attempt_id: Mapped[int | None]  # The attempt that produced its result.
    status: Mapped[int | None]
    input_tokens: Mapped[int] = mapped_column(default=0)
    output_tokens: Mapped[int] = mapped_column(default=0)
    custom_id: Mapped[str]  # This is JSON, as are `body` and `answer`.
    body: Mapped[str] = mapped_column(deferred=True)
    answer: Mapped[str | None] = mapped_column(deferred=True)


class WorkerRow(Row):
    __tablename__ = "workers"

    id: Mapped[int] = mapped_column(primary_key=True)
    key: Mapped[str] = mapped_column(ForeignKey("keys.name"), index=True)
    machine: Mapped[str]
    name: Mapped[str]
    hardware: Mapped[str]
    seen_at: Mapped[datetime]
    quota: Mapped[int]
    errors: Mapped[int]  # Consecutive errors.
    streak: Mapped[int]  # Consecutive units that were checked and found valid.
    paused_until: Mapped[datetime | None]
    removed_at: Mapped[datetime | None]  # It is not listed until it asks for work again.


class AttemptRow(Row):
    __tablename__ = "attempts"
    watched = ("outcome", "validity")

    id: Mapped[int] = mapped_column(primary_key=True)
    unit_id: Mapped[int] = mapped_column(ForeignKey("units.id"), index=True)
    worker_id: Mapped[int | None] = mapped_column(ForeignKey("workers.id"), index=True)
    # The outcome is None while the attempt is in progress.
    outcome: Mapped[AttemptOutcome | None] = mapped_column(Text, index=True)
    validity: Mapped[Validity | None] = mapped_column(Text, index=True)
    checked: Mapped[bool] = mapped_column(default=False)
    cause: Mapped[str] = mapped_column(default="")
    figures: Mapped[dict[str, float]] = mapped_column(Document(dict[str, float]), default=dict)
    progress: Mapped[float] = mapped_column(default=0)
    sent_at: Mapped[datetime] = mapped_column(default=now)
    deadline: Mapped[datetime | None]
    ended_at: Mapped[datetime | None]
    credit: Mapped[float] = mapped_column(default=0)
    cost: Mapped[Cost] = mapped_column(Document(Cost), default=Cost())
    # The worker's inputs and its report, stored for as long as they may be audited.
    items: Mapped[list[WorkItem] | None] = mapped_column(Document(list[WorkItem]), deferred=True)
    report: Mapped[str | None] = mapped_column(deferred=True)

    unit: Mapped[UnitRow] = relationship(back_populates="attempts")
    worker: Mapped[WorkerRow | None] = relationship()
