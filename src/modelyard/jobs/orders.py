"""What each kind of job takes and leaves. The server imports this, and no job's own module."""

from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from pydantic import BaseModel

from modelyard.domain.artifact import Contents, Manifest, Provenance
from modelyard.domain.checkpoint import Checkpoint, Inputs
from modelyard.domain.reference import Answer, Question
from modelyard.domain.release import Problem

R = TypeVar("R", bound=BaseModel)


class Order(BaseModel, Generic[R]):
    """A job's input. The module named `kind` has a `run(order, place, progress)` that gives `R`."""

    kind: ClassVar[str]
    result: ClassVar[type[BaseModel]]


class Place(BaseModel):
    store: Path
    work: Path


class Step(BaseModel):
    """A line of progress on standard output. Any other line goes to the release's log."""

    progress: float
    detail: str


class Outcome(BaseModel, Generic[R]):
    result: R | None = None
    error: Problem | None = None
    peak_memory: int = 0


class Fetched(BaseModel):
    downloaded: int


class Fetch(Order[Fetched]):
    kind, result = "fetch", Fetched

    checkpoints: list[Checkpoint]


class Package(Order[Contents]):
    kind, result = "package", Contents

    inputs: Inputs
    quant: str
    quantizer: str | None


class Store(Order[Manifest]):
    kind, result = "store", Manifest

    contents: Contents
    provenance: Provenance


class Score(Order[Answer]):
    kind, result = "score", Answer

    original: Checkpoint
    question: Question


ORDERS = {order.kind: order for order in (Fetch, Package, Store, Score)}
PACKAGED = "packaged"  # the folder in the work folder that `package` fills and `store` reads
