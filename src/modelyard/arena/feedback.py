"""Feedback on replies outside battles: thumbs, comments and numeric outcomes."""

import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from sqlalchemy import Select, case, func, select
from sqlalchemy.orm import Session

from modelyard.arena import ACTOR
from modelyard.arena.canary_rule import thumbs_reason
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.intervals import wilson
from modelyard.pipeline.canaries import end_canary
from modelyard.pipeline.records import live_releases
from modelyard.schemas.arena import COMMENT, MAX_OUTCOMES, THUMB, Feedback, Mean, Remark
from modelyard.schemas.keys import Caller
from modelyard.serving.reply_ids import is_reply_of, read_reply_id
from modelyard.storage.tables.arena import FeedbackRow
from modelyard.storage.tables.base import now
from modelyard.storage.tables.releases import ReleaseRow


def record(session: Session, feedback: Feedback, caller: Caller) -> list[Remark]:
    """Store the feedback. An item that is sent again replaces the old one, so it counts once."""
    reply, release = _release_of(session, feedback.reply, caller)
    _enforce_outcome_limit(session, release, feedback.outcomes)
    items: dict[str, Any] = {name: (value, None) for name, value in feedback.outcomes.items()}
    if feedback.thumb:
        items[THUMB] = feedback.thumb == "up", None
    if feedback.comment:
        items[COMMENT] = None, feedback.comment.replace("\0", "")
    existing = {r.name: r for r in session.scalars(select(FeedbackRow).filter_by(reply=reply))}
    for name, (value, text) in items.items():
        row = existing.get(name) or FeedbackRow(reply=reply, name=name, release_id=release.id)
        row.value = None if value is None else float(value)
        row.is_boolean, row.text, row.at, row.by = isinstance(value, bool), text, now(), caller.name
        session.add(row)
    if feedback.thumb:
        _judge_canary(session, release.model)
    return _remarks(session, _feedback_query(None).where(FeedbackRow.reply == reply))


def means(session: Session, ids: Collection[int]) -> dict[int, dict[str, Mean]]:
    """Return each release's means by name. The mean of booleans is a proportion."""
    value, by = FeedbackRow.value, (FeedbackRow.release_id, FeedbackRow.name)
    is_boolean = func.coalesce(FeedbackRow.is_boolean, value.in_((0, 1)))
    nonbinary = func.sum(case((is_boolean, 0), else_=1))
    query = select(*by, func.count(), func.avg(value), func.avg(value * value), nonbinary)
    result: dict[int, dict[str, Mean]] = defaultdict(dict)
    query = query.where(FeedbackRow.release_id.in_(list(ids)), value.is_not(None)).group_by(*by)
    for id, name, n, mean, square, any_nonbinary in session.execute(query):
        result[id][name] = (
            _t_interval(n, mean, square) if any_nonbinary else proportion(mean * n, n)
        )
    return result


def proportion(successes: float, count: int) -> Mean:
    low, high = wilson(successes, count)
    return Mean(count=count, mean=successes / count, low=low, high=high, is_share=True)


def newest_comments(session: Session, model: str, limit: int) -> list[Remark]:
    query = _feedback_query(model).where(FeedbackRow.name == COMMENT)
    return _remarks(session, query.order_by(FeedbackRow.at.desc()).limit(limit))


def list_feedback(session: Session, model: str | None, after: int, limit: int) -> list[Remark]:
    query = _feedback_query(model).where(FeedbackRow.id > after)
    return _remarks(session, query.order_by(FeedbackRow.id).limit(limit))


def _judge_canary(session: Session, model: str) -> None:
    """Roll back a canary whose thumbs are worse than the live release's over the same period."""
    if len(live := live_releases(session, model)) < 2:
        return
    primary, canary = live

    def thumbs(row: ReleaseRow) -> tuple[int, int]:
        query = select(FeedbackRow.value, func.count()).filter_by(release_id=row.id, name=THUMB)
        query = query.where(FeedbackRow.at >= canary.created_at).group_by(FeedbackRow.value)
        counts = dict(session.execute(query).all())
        return counts.get(1, 0), counts.get(0, 0)

    if reason := thumbs_reason(thumbs(canary), thumbs(primary)):
        end_canary(session, canary, f"Rolled back as a canary: {reason}.", ACTOR, bench=True)


def _t_interval(count: int, mean: float, mean_square: float) -> Mean:
    from scipy.special import stdtrit  # SciPy is slow to import.

    if count == 1:
        return Mean(count=count, mean=mean, low=None, high=None, is_share=False)
    margin = stdtrit(count - 1, 0.975) * math.sqrt(max(mean_square - mean**2, 0) / (count - 1))
    return Mean(count=count, mean=mean, low=mean - margin, high=mean + margin, is_share=False)


def _release_of(session: Session, text: str, caller: Caller) -> tuple[str, ReleaseRow]:
    reply, id = read_reply_id(text) or ("", 0)
    row = session.get(ReleaseRow, id) if id < 2**31 else None
    if not (row and is_reply_of(reply, row.created_at) and caller.may_call(row.model)):
        hint = "Give the reply's `id`, or its x-modelyard-reply header."
        raise ModelyardError(Code.NOT_FOUND, f"{text!r} is not a reply id from this server.", hint)
    return reply, row


def _enforce_outcome_limit(session: Session, release: ReleaseRow, names: Collection[str]) -> None:
    stored = select(FeedbackRow.name).where(FeedbackRow.release_id == release.id)
    if all(session.scalar(stored.where(FeedbackRow.name == name).limit(1)) for name in names):
        return
    if len({*session.scalars(stored.distinct()), *names} - {THUMB, COMMENT}) > MAX_OUTCOMES:
        message = f"A release can have at most {MAX_OUTCOMES} outcome names."
        raise ModelyardError(Code.TOO_LARGE, message, "Do not put ids or values in the names.")


def _feedback_query(model: str | None) -> Select[FeedbackRow, str, int]:
    query = select(FeedbackRow, ReleaseRow.model, ReleaseRow.version).join(ReleaseRow)
    return query.where(ReleaseRow.model == model) if model else query


def _remarks(session: Session, query: Select[FeedbackRow, str, int]) -> list[Remark]:
    keys = "reply", "at", "by", "name", "value", "text"
    return [
        Remark(number=row.id, release=f"{model}:v{version}", **{k: getattr(row, k) for k in keys})
        for row, model, version in session.execute(query)
    ]
