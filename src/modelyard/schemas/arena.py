"""API types for the arena: battles, votes, feedback and leaderboards."""

from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, WrapValidator, model_validator

from modelyard.core.names import RefText, checked_name
from modelyard.core.text import pluralize
from modelyard.core.validation import Strict
from modelyard.schemas.checks import MAX_PROMPTS, Prompts
from modelyard.schemas.generation import Finish, Message
from modelyard.schemas.release import Problem

Winner = Literal["left", "right", "tie", "both_bad"]
THUMB, COMMENT = "thumb", "comment"
CAPTURE_HEADER = "x-modelyard-capture"  # A request that sets it to `off` is never captured.
MAX_OUTCOMES = 20  # The most distinct outcome names for one release.


class Side(BaseModel):
    content: str | None  # None once the conversation has been deleted.
    finish_reason: Finish | None = None
    release: str | None = None  # Revealed only after the vote.


class Battle(BaseModel):
    id: str
    model: str
    left: Side
    right: Side
    winner: Winner | None = None


class Ballot(Strict):
    winner: Winner


class Conversation(BaseModel, frozen=True):
    messages: list[Message]
    left: Side
    right: Side


class Vote(BaseModel):
    number: int  # The pagination cursor.
    battle: str
    at: datetime
    by: str
    left: str
    right: str
    winner: Winner
    left_length: int
    right_length: int
    conversation: Conversation | None


def _checked_outcome(name: str) -> str:
    if name in (THUMB, COMMENT):
        raise ValueError("That name is reserved and cannot be an outcome")
    return checked_name(name)


def _keep_boolean(value: Any, as_number: Callable[[Any], float]) -> float:
    return value if isinstance(value, bool) else as_number(value)


class Feedback(Strict):
    reply: str = Field(
        max_length=100, description="The reply's `id`, or its `x-modelyard-reply` header."
    )
    thumb: Literal["up", "down"] | None = None
    comment: str | None = Field(None, min_length=1, max_length=4000)
    outcomes: dict[
        Annotated[str, AfterValidator(_checked_outcome)],
        Annotated[float, Field(ge=-1e15, le=1e15), WrapValidator(_keep_boolean)],
    ] = Field({}, max_length=MAX_OUTCOMES, description="Numbers or booleans, by name.")

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if not (self.thumb or self.comment or self.outcomes):
            raise ValueError("Feedback needs a thumb, a comment or outcomes")
        return self


class Remark(BaseModel):
    """One item of feedback on a reply: a thumb, a comment or an outcome."""

    number: int  # The pagination cursor.
    reply: str
    release: str
    at: datetime
    by: str
    name: str
    value: float | None
    text: str | None


class CapturedConversation(BaseModel):
    number: int  # The pagination cursor.
    reply: str  # The reply's id.
    release: str
    at: datetime
    messages: list[Message]
    content: str
    thumb: Literal["up", "down"] | None
    comment: str | None


class Mean(BaseModel):
    """A mean and its confidence interval. `is_share` marks a proportion."""

    count: int
    mean: float
    low: float | None  # None if there is only one value.
    high: float | None
    is_share: bool

    def __str__(self) -> str:
        template = "{:.0%}" if self.is_share else "{:.4g}"
        bounds = f" ({template} to {template})"
        interval = "" if self.low is None else bounds.format(self.low, self.high)
        estimate = template.format(self.mean) + interval
        if self.is_share:
            return f"{estimate} of {self.count:,}"
        return f"mean {estimate}, from {pluralize(self.count, 'value')}"


class Rating(BaseModel):
    name: str
    rating: float
    low: float
    high: float
    battles: int
    group: int  # Ratings are comparable only within a group of models connected by votes.
    win_rate: float
    length_corrected: float | None = None


class VoteCounts(BaseModel):
    wins: int = 0
    losses: int = 0
    ties: int = 0  # These include "both are bad".

    def __str__(self) -> str:
        losses = "1 loss" if self.losses == 1 else f"{self.losses:,} losses"
        return f"{pluralize(self.wins, 'win')}, {losses}, {pluralize(self.ties, 'tie')}"


class Trial(VoteCounts):
    """A challenger's record against the live release."""

    votes_needed: int


class TrialResult(VoteCounts):
    """A trial that votes have ended, with the challenger's record."""

    challenger: str
    live: str  # The release that was live during the trial.
    outcome: Literal["better", "worse", "undecided"]


class Entry(BaseModel):
    release: str
    standing: str  # live, challenger, waiting, benched, baseline, or the release's status.
    share: int
    about: str  # The release's note and swept values.
    rating: Rating | None
    record: VoteCounts = VoteCounts()  # Against all of the board's releases.
    trial: Trial | None
    feedback: dict[str, Mean]


class ScreeningRequest(Strict):
    model: str = Field(max_length=100)
    reward: RefText
    conversations: Prompts | None = Field(None, description="The default is past battles' prompts.")
    limit: int = Field(100, ge=1, le=MAX_PROMPTS)
    max_tokens: int = Field(256, ge=1)


class Screened(BaseModel):
    release: str
    mean_score: float | None
    failures: int
    win_rate: Mean | None  # Against the baseline; None for the baseline itself.


class Screening(BaseModel):
    """A reward model's comparison of a model's releases with a baseline."""

    id: int
    model: str
    model_judged: Literal[True] = True
    reward: str
    baseline: str
    conversations: int
    progress: float
    finished: bool
    error: Problem | None
    results: list[Screened]  # Best first.
    note: str = ""  # What it is waiting for, if anything.


class Board(BaseModel):
    model: str
    promotion: str
    votes: int
    entries: list[Entry]
    decided: list[TrialResult] = []  # The most recent trials that have ended.
    comments: list[Remark]  # The most recent ones.
    screening: Screening | None  # The latest one. It affects no rating and no promotion.


class Forgotten(BaseModel):
    """The number of conversations and comments that were deleted."""

    conversations: int
    comments: int
