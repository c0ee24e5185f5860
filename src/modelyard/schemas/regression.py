"""The results of a suite's run, and the baselines that it is compared with."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from modelyard.core.errors import CHECK_FAILED, MACHINE_FAILED, WRONG_INPUT
from modelyard.core.names import Name
from modelyard.core.validation import Strict
from modelyard.schemas.doctor import Finding
from modelyard.schemas.evidence import Verdict

RunOutcome = Literal["regressed", "hung", "invalid", "machine", "passed"]
# In order of severity. A run's outcome is the most severe of its cases'.
EXIT_STATUS: dict[RunOutcome, int] = {
    "regressed": CHECK_FAILED,
    "hung": 4,
    "invalid": WRONG_INPUT,
    "machine": MACHINE_FAILED,
    "passed": 0,
}
OUTCOME_PHRASES: dict[RunOutcome, str] = {
    "regressed": "the model regressed",
    "hung": "it hung",
    "invalid": "the suite is wrong",
    "machine": "the machine is at fault",
    "passed": "passed",
}

# How a timed check was compared with its baseline.
TimingMethod = Literal["paired", "cpu time", "wall time"]


class Measurement(BaseModel, allow_inf_nan=False):
    """What a baseline stores for one check."""

    work: str = ""  # A digest of the workload. A baseline applies only to the same one.
    value: float
    seconds: list[float] = []
    yardstick: list[float] = []  # The calibration task's time beside each sample.
    cpu_seconds: list[float] = []  # Each sample's CPU time, where that can be read.
    cpu_yardstick: list[float] = []  # The calibration task's CPU time, for each core.
    outputs: list[str] = []
    asked: list[str] = []  # For golden outputs, a digest of each one's prompt.


class Baseline(BaseModel):
    accepted_at: datetime
    facts: dict[str, str]
    checks: dict[str, Measurement]


class Baselines(BaseModel):
    format: Literal[1] = 1
    hardware: dict[str, dict[str, Baseline]] = {}  # By kind of hardware, and then by case.

    def for_case(self, name: str, kind: str) -> Baseline | None:
        """Return the case's baseline, or on new hardware the newest outputs from any other."""
        if own := self.hardware.get(kind, {}).get(name):
            return own
        if not (others := [cases[name] for cases in self.hardware.values() if name in cases]):
            return None
        newest = max(others, key=lambda baseline: baseline.accepted_at)
        answers = {check: kept for check, kept in newest.checks.items() if kept.outputs}
        return newest.model_copy(update={"checks": answers})


class FailingPrompt(BaseModel):
    prompt: str
    reply: str
    note: str  # Where the prompt is, and what was expected.


class CheckResult(BaseModel, allow_inf_nan=False):
    name: str
    verdict: Verdict
    summary: str
    value: float | None = None
    unit: str = ""
    baseline: float | None = None
    limit: float | None = None  # The value at which it fails.
    method: TimingMethod | None = None
    asks_for_baseline: bool = False
    differences: list[str] = []  # The first hundred answers that differ from those expected.
    failing_prompts: list[FailingPrompt] = []  # The first few, if it failed.
    warnings: list[str] = []
    measurement: Measurement | None = None  # Dropped once baselines have been accepted.

    @property
    def lacks_baseline(self) -> bool:
        """Whether some or all of what it measured has no baseline."""
        return self.asks_for_baseline and self.baseline is None


class CaseResult(BaseModel, allow_inf_nan=False):
    name: Name
    outcome: RunOutcome = "passed"
    cause: str = ""
    checks: list[CheckResult] = []
    facts: dict[str, str] = {}  # Versions, hardware and artifact.
    changes: list[str] = []  # Changes to the facts since the case last passed.
    warnings: dict[str, int] = {}  # How often each one occurred.
    stacks: str = ""
    tries: int = 1
    seconds: float = 0
    log: str = ""  # A path on the machine that ran it.
    log_tail: str = ""


class Run(BaseModel, allow_inf_nan=False):
    id: int = 0  # Set once a server has stored the run.
    suite: Name
    outcome: RunOutcome
    headline: str
    hardware: str
    started_at: datetime
    seconds: float
    findings: list[Finding] = []  # The doctor's warnings and problems.
    cases: list[CaseResult]
    accepted: list[str] = []
    partial: bool = False  # Whether it ran only some of the suite's cases.
    interrupted: bool = False  # Whether its server stopped before it ended.


class Schedule(Strict):
    name: Name = Field(description="The name of the suite.")
    suite: str = Field(max_length=4096, description="The file's absolute path on the server.")
    cron: str = Field(max_length=200)
    timezone: str = Field("UTC", max_length=100)
    next_at: datetime | None = None


def most_severe_first(cases: list[CaseResult]) -> list[CaseResult]:
    return sorted(cases, key=lambda case: list(EXIT_STATUS).index(case.outcome))
