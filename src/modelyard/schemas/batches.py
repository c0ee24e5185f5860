"""API types for batch inference. Files and batches follow OpenAI's schemas."""

from datetime import datetime, timedelta
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field

from modelyard.schemas.workers import Cost

MAX_REQUESTS, MAX_FILE_BYTES = 50_000, 200 << 20
FILE_LIMITS = f"A batch takes up to {MAX_REQUESTS:,} requests and {MAX_FILE_BYTES >> 20} MiB."
FILE_SECONDS = 30 * 86_400  # The longest that a file is retained.

BatchStatus = Literal[
    "validating",
    "failed",
    "in_progress",
    "finalizing",
    "completed",
    "expired",
    "cancelling",
    "cancelled",
]
ENDED: tuple[BatchStatus, ...] = ("failed", "completed", "expired", "cancelled")
AttemptOutcome = Literal["success", "worker_error", "no_reply", "not_needed"]
Validity = Literal["pending", "valid", "invalid", "inconclusive"]
WorkerState = Literal["working", "idle", "offline", "revoked"]

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def window_of(text: str) -> timedelta:
    """Parse a completion window such as `24h`."""
    number, unit = text[:-1], text[-1:]
    is_number = number.isascii() and number.isdigit() and len(number) < 9
    if not (is_number and 0 < int(number) * _SECONDS_PER_UNIT.get(unit, 0) <= FILE_SECONDS):
        raise ValueError("Write 24h, or another duration up to 30d")
    return timedelta(seconds=int(number) * _SECONDS_PER_UNIT[unit])


def _checked_window(text: str) -> str:
    window_of(text)
    return text


def _checked_metadata(metadata: dict[str, str]) -> dict[str, str]:
    if metadata.get("workers", "false") not in ("false", "true", "only"):
        raise ValueError("The key workers must be true, false or only")
    return metadata


Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16),
    AfterValidator(_checked_metadata),
]


class Expiry(BaseModel):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(FILE_SECONDS, ge=3600, le=FILE_SECONDS)


class BatchRequest(BaseModel):
    input_file_id: str = Field(max_length=100)
    endpoint: str = Field(max_length=200, description="The path of an inference route.")
    completion_window: Annotated[str, AfterValidator(_checked_window)] = "24h"
    metadata: Metadata | None = Field(None, description="`workers` may be `true` or `only`.")
    output_expires_after: Expiry | None = None


class StoredFile(BaseModel):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    status: Literal["processed"] = "processed"


class LineError(BaseModel, frozen=True):
    code: str
    message: str
    line: int | None = None


class LineErrors(BaseModel):
    object: Literal["list"] = "list"
    data: list[LineError]


class Counts(BaseModel):
    total: int
    completed: int
    failed: int


class Batch(BaseModel):
    id: str
    object: Literal["batch"] = "batch"
    endpoint: str
    model: str | None = None
    errors: LineErrors | None = None
    input_file_id: str
    completion_window: str
    status: BatchStatus
    output_file_id: str | None = None
    error_file_id: str | None = None
    created_at: int
    expires_at: int
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None
    request_counts: Counts
    usage: dict[str, Any]
    metadata: dict[str, str]
    note: str | None = None  # Why workers are not in use, although the batch requested them.


class Attempt(BaseModel):
    """One execution of a work unit, by a worker or by the server."""

    id: int
    batch: str
    unit: int
    worker: str | None  # None for the server itself.
    state: Literal["in_progress", "over"]
    outcome: AttemptOutcome | None
    validity: Validity | None  # Set only for a success.
    checked: bool  # Audited against the reference model. Every success gets a format check.
    cause: str
    figures: dict[str, float]
    progress: float
    sent_at: datetime
    deadline: datetime | None
    ended_at: datetime | None
    cost: Cost
    credit: float


class Unit(BaseModel):
    """A work unit: a group of a batch's requests that is assigned as one."""

    number: int
    requests: int
    state: str  # waiting, running, checking or done.
    attempts: list[Attempt]


class Worker(BaseModel):
    id: int
    key: str
    name: str
    hardware: str
    state: WorkerState | None = None  # A server of version 0.1.0 does not send it.
    seen_at: datetime
    is_proven: bool
    quota: int
    paused_until: datetime | None
    credit: float
    attempts: dict[str, int]  # Counts by outcome.
