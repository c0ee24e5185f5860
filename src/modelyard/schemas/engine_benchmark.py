"""The engine benchmark, which times each way to run an artifact. The API calls it `race`."""

from typing import Literal

from pydantic import BaseModel

from modelyard.schemas.launch import EXTERNAL_ENGINE

_STILL_CANDIDATES = "finished", "outrun"


class Workload(BaseModel, frozen=True):
    input_tokens: int
    output_tokens: int
    replies: int


class Entrant(BaseModel, frozen=True):
    """One candidate in the engine benchmark: an engine, perhaps with a tuning."""

    engine: str
    tuning: str = ""
    seconds: float | None = None  # None if it did not finish.
    outcome: Literal["finished", "outrun", "skipped", "failed"] = "finished"
    reason: str = ""

    @property
    def name(self) -> str:
        return engine_label(self.engine, self.tuning)

    @property
    def outcome_label(self) -> str:
        return "timed out" if self.outcome == "outrun" else self.outcome


class Race(BaseModel, frozen=True):
    """The result of the engine benchmark."""

    workload: Workload
    entrants: list[Entrant]  # The fastest first.
    live_requests: int = 0  # Those that shared the machine with the benchmark.

    @property
    def winner(self) -> Entrant | None:
        """The fastest candidate that has not failed or been skipped."""
        return next((e for e in self.entrants if e.outcome in _STILL_CANDIDATES), None)

    def after_failure(self, reason: str) -> "Race":
        """Record that the winner failed verification. If it was untuned, skip its tunings too."""
        failed = self.winner
        assert failed

        def updated(candidate: Entrant) -> Entrant:
            if candidate is failed:
                return candidate.model_copy(update={"outcome": "failed", "reason": reason})
            is_left = candidate.outcome in _STILL_CANDIDATES
            if candidate.engine == failed.engine and not failed.tuning and is_left:
                why = "Its engine failed verification without any tuning."
                return candidate.model_copy(update={"outcome": "skipped", "reason": why})
            return candidate

        return self.model_copy(update={"entrants": list(map(updated, self.entrants))})


def engine_label(engine: str, tuning: str = "") -> str:
    """Return the name that reports use for an engine and its tuning."""
    name = {EXTERNAL_ENGINE: "an external endpoint"}.get(engine, engine)
    return f"{name} with {tuning}" if tuning else name
