"""Releases and models as the API shows them."""

from datetime import datetime
from typing import Any, Self

from pydantic import BaseModel, Field

from modelyard.core.errors import ModelyardError
from modelyard.core.validation import Strict
from modelyard.schemas.checkpoint import Candidate, File
from modelyard.schemas.engine_benchmark import Race
from modelyard.schemas.evidence import Evidence
from modelyard.schemas.policy import Policy
from modelyard.schemas.spec import Spec
from modelyard.schemas.status import StageStatus, Status
from modelyard.schemas.tasks import Task

MAX_BODY_BYTES = 8_000_000


class Submission(Strict):
    spec: Spec
    uploads: dict[str, list[File]] = Field(
        {}, description="For each local path that the spec leads to, the files sent for it."
    )


class Problem(BaseModel):
    code: str
    message: str
    hint: str = ""

    @classmethod
    def of(cls, error: ModelyardError) -> Self:
        return cls(**error.to_json())

    def as_error(self) -> ModelyardError:
        return ModelyardError(self.code, self.message, self.hint)


class Stage(BaseModel):
    name: str
    status: StageStatus
    seconds: float | None = None
    progress: float = 0  # From 0 to 1.
    detail: str = ""


class Artifact(BaseModel):
    digest: str
    quant: str
    bytes: int
    bits_per_weight: float | None
    method: str = ""  # How weights of under 8 bits were chosen, in words.
    warnings: list[str] = []


class Event(BaseModel):
    at: datetime
    status: Status
    reason: str
    by: str


class Swap(BaseModel, frozen=True):
    """The releases that were stopped to free memory for checking this one."""

    stopped: list[str]
    replica_sets: list[str]
    held_since: datetime | None  # Set while the model's requests are being held.
    gap_seconds: float = 0  # The total time for which they were held.

    def held_until(self, moment: datetime) -> "Swap":
        held = (moment - (self.held_since or moment)).total_seconds()
        gap = round(self.gap_seconds + held, 1)
        return self.model_copy(update={"held_since": None, "gap_seconds": gap})


class Release(BaseModel):
    """`model:vN`: an artifact, its settings and its evidence."""

    id: str
    model: str
    version: int
    status: Status
    finished: bool  # Whether no stage is left to run.
    live: bool
    share: int  # Its percentage of the model's traffic.
    canary: bool  # Whether it is a canary, beside a primary release that has the other traffic.
    task: Task | None
    engine: str | None
    tuning: str  # The variant of the engine's default settings, if any.
    device: str  # The accelerator, if any.
    memory_bytes: int  # The budget for one replica.
    gpus: int
    gpu_bytes: int  # The memory budget on each GPU.
    context: int | None
    slots: int | None
    context_note: str  # Why the context is shorter than the checkpoint declares, if it is.
    source: str
    checkpoint: str  # What `source` resolved to, such as one folder of a Trainer's output.
    base: str | None  # An adapter's base model.
    commit: str | None
    source_warnings: list[str] = []
    artifact: Artifact | None
    candidates: list[Candidate]
    race: Race | None  # The engine benchmark.
    swap: Swap | None
    stages: list[Stage]
    checks: dict[str, Evidence]
    error: Problem | None
    spec: dict[str, Any]
    created_at: datetime
    created_by: str
    history: list[Event]

    @property
    def passed_check_only(self) -> bool:
        """Whether it was only to be checked, and passed every gate."""
        is_done = self.status is Status.INACTIVE and all(s.status.finished for s in self.stages)
        return is_done and bool(self.spec.get("check_only"))


class Sweep(BaseModel):
    releases: list[Release]


class Model(BaseModel):
    name: str
    live: list[str]  # The primary release, then the canary if there is one.
    policy: Policy


class LogLine(BaseModel):
    id: int
    at: datetime
    stage: str
    text: str


class Collected(BaseModel):
    """What `gc` removed, or would remove."""

    artifacts: list[str]
    uploads: int
    bytes: int


class ServerInfo(BaseModel):
    version: str
    caller: str = ""
    role: str = ""
    instance: str  # A client that finds this value in `address_file` shares the server's disk.
    address_file: str | None
    temporary: bool  # Whether a command started the server, which then exits with it.
