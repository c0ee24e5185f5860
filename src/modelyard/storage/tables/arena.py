"""Arena battles, vote tallies, trials, feedback, captures and screenings."""

from datetime import datetime

from sqlalchemy import ForeignKey, Index, Text, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from modelyard.schemas.arena import Conversation, Winner
from modelyard.schemas.generation import Message, Prompt
from modelyard.schemas.release import Problem
from modelyard.storage.tables.base import Document, Row, now


class BattleRow(Row):
    __tablename__ = "battles"

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)  # Its unguessable id in the API.
    model: Mapped[str] = mapped_column(ForeignKey("models.name"), index=True)
    left_id: Mapped[int] = mapped_column(ForeignKey("releases.id"))
    right_id: Mapped[int] = mapped_column(ForeignKey("releases.id"))
    left_length: Mapped[int]
    right_length: Mapped[int]
    at: Mapped[datetime] = mapped_column(default=now)
    by: Mapped[str] = mapped_column("actor")
    winner: Mapped[Winner | None] = mapped_column(Text)


class ConversationRow(Row):
    """A battle's text, in its own table so that it can be deleted while the vote remains."""

    __tablename__ = "conversations"

    battle_id: Mapped[int] = mapped_column(ForeignKey("battles.id"), primary_key=True)
    at: Mapped[datetime] = mapped_column(default=now, index=True)
    user: Mapped[str | None] = mapped_column("end_user", index=True)
    conversation: Mapped[Conversation] = mapped_column(Document(Conversation))


class CaptureRow(Row):
    """A conversation from live traffic. Feedback refers to it by its reply's id."""

    __tablename__ = "captures"

    id: Mapped[int] = mapped_column(primary_key=True)
    reply: Mapped[str] = mapped_column(index=True)
    model: Mapped[str] = mapped_column(index=True)
    release: Mapped[str]
    at: Mapped[datetime] = mapped_column(index=True)
    user: Mapped[str | None] = mapped_column("end_user", index=True)
    messages: Mapped[list[Message]] = mapped_column(Document(list[Message]))
    content: Mapped[str]


class TallyRow(Row):
    """Running totals of the votes in `battles`, so that a leaderboard reads few rows."""

    __tablename__ = "tallies"

    left_id: Mapped[int] = mapped_column(ForeignKey("releases.id"), primary_key=True)
    right_id: Mapped[int] = mapped_column(ForeignKey("releases.id"), primary_key=True)
    lean: Mapped[int] = mapped_column(primary_key=True)  # The replies' binned length difference.
    wins: Mapped[int]
    losses: Mapped[int]
    ties: Mapped[int]


class TrialRow(Row):
    __tablename__ = "trials"

    id: Mapped[int] = mapped_column(primary_key=True)
    model: Mapped[str] = mapped_column(ForeignKey("models.name"), index=True)
    challenger_id: Mapped[int] = mapped_column(ForeignKey("releases.id"))
    live_id: Mapped[int] = mapped_column(ForeignKey("releases.id"), index=True)
    number: Mapped[int]  # Its ordinal among the trials against that live release.
    outcome: Mapped[str | None]  # None while the trial is open.
    # The votes that decided this trial. They do not count toward another.
    wins: Mapped[int] = mapped_column(default=0)
    losses: Mapped[int] = mapped_column(default=0)
    ties: Mapped[int] = mapped_column(default=0)


class FeedbackRow(Row):
    __tablename__ = "feedback"
    __table_args__ = (
        UniqueConstraint("reply", "name"),
        Index(None, "release_id", "name", "value"),
        Index(None, "name", "at"),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    reply: Mapped[str]
    name: Mapped[str]
    release_id: Mapped[int] = mapped_column(ForeignKey("releases.id"))
    at: Mapped[datetime] = mapped_column(default=now)
    by: Mapped[str] = mapped_column("actor")
    value: Mapped[float | None]
    is_boolean: Mapped[bool | None]  # Version 0.1.0 did not record this.
    text: Mapped[str | None]


class ScreeningRow(Row):
    __tablename__ = "screenings"

    id: Mapped[int] = mapped_column(primary_key=True)
    model: Mapped[str] = mapped_column(ForeignKey("models.name"), index=True)
    reward: Mapped[str]
    max_tokens: Mapped[int]
    count: Mapped[int]
    # These are deleted when the screening ends.
    conversations: Mapped[list[Prompt] | None] = mapped_column(Document(list[Prompt]))
    # Scores by release, with the baseline first. None marks a conversation that got no reply.
    scores: Mapped[dict[str, list[float | None]]] = mapped_column(
        Document(dict[str, list[float | None]])
    )
    error: Mapped[Problem | None] = mapped_column(Document(Problem))
