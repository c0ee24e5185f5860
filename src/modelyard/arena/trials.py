"""Trials under the `arena` policy, in which votes promote or retire each challenger."""

from typing import get_args

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from modelyard.arena import ACTOR, screenings, sequential, tallies
from modelyard.arena.eligibility import competing_releases
from modelyard.arena.sequential import Decision, Score
from modelyard.core.text import pluralize
from modelyard.kinds import kind_of
from modelyard.pipeline import promotion
from modelyard.pipeline.dependencies import callers_of
from modelyard.pipeline.records import find_model
from modelyard.pipeline.transitions import add_history, bench
from modelyard.schemas.arena import TrialResult
from modelyard.schemas.status import Status
from modelyard.storage.tables.arena import TrialRow
from modelyard.storage.tables.releases import ReleaseRow


def reconcile(session: Session, model: str) -> list[TrialRow]:
    """Start and conclude every trial that is due, and return the trials that remain open."""
    policy = find_model(session, model).policy
    while policy.promotion == "arena":
        trials = _update_open_trials(session, model, policy.arena.max_challengers)
        for trial in trials:
            score = score_of(session, trial)
            if outcome := sequential.decide(score, trial.number, policy.arena.max_votes):
                _conclude(session, trial, score, outcome)
                break
        else:
            return trials
    return []


def open_trials(session: Session, model: str) -> list[TrialRow]:
    query = select(TrialRow).where(TrialRow.model == model, TrialRow.outcome.is_(None))
    return list(session.scalars(query.order_by(TrialRow.id)))


def results(session: Session, model: str, limit: int) -> list[TrialResult]:
    """Return the trials that votes have ended, newest first."""
    ended = select(TrialRow).where(
        TrialRow.model == model, TrialRow.outcome.in_(get_args(Decision))
    )
    return [
        TrialResult.model_validate(
            {
                "challenger": session.get_one(ReleaseRow, trial.challenger_id).ref,
                "live": session.get_one(ReleaseRow, trial.live_id).ref,
                **{key: getattr(trial, key) for key in ("outcome", "wins", "losses", "ties")},
            }
        )
        for trial in session.scalars(ended.order_by(TrialRow.id.desc()).limit(limit)).all()
    ]


def score_of(session: Session, trial: TrialRow) -> Score:
    """Return the pair's votes, excluding those that decided an earlier trial."""
    same_pair = (TrialRow.challenger_id == trial.challenger_id) & (
        TrialRow.live_id == trial.live_id
    )
    sums = map(func.sum, (TrialRow.wins, TrialRow.losses, TrialRow.ties))
    spent = session.execute(select(*sums).where(same_pair)).one()
    total = tallies.head_to_head(session, trial.challenger_id, trial.live_id)
    return Score(*(count - int(used) for count, used in zip(total, spent, strict=True)))


def _update_open_trials(session: Session, model: str, limit: int) -> list[TrialRow]:
    """Drop obsolete trials, start new ones up to the limit, and return all that are open."""
    rows = competing_releases(session, model)
    live = rows[0] if rows and rows[0].is_primary else None
    waiting = {
        row.id: row
        for row in rows[1:]
        if live and not (row.benched or row.rolled_back or kind_of(row.inputs).is_baseline)
    }
    trials: list[TrialRow] = []
    for trial in open_trials(session, model):
        if live and trial.live_id == live.id and trial.challenger_id in waiting:
            trials.append(trial)
            del waiting[trial.challenger_id]
        else:
            trial.outcome = "dropped"
    if not (live and waiting and len(trials) < limit):
        return trials
    win_rates = screenings.win_rates(session, model)
    queue = sorted(waiting.values(), key=lambda row: (not row.live, -win_rates.get(row.ref, 0.5)))
    past_trials = session.scalar(select(func.count()).where(TrialRow.live_id == live.id)) or 0
    for number, row in enumerate(queue[: limit - len(trials)], past_trials + 1):
        trials.append(TrialRow(model=model, challenger_id=row.id, live_id=live.id, number=number))
        session.add(trials[-1])
        add_history(row, f"Started a trial against {live.ref}.", ACTOR)
    return trials


def _conclude(session: Session, trial: TrialRow, score: Score, outcome: Decision) -> None:
    row, live = (session.get_one(ReleaseRow, id) for id in (trial.challenger_id, trial.live_id))
    trial.outcome, (trial.wins, trial.losses, trial.ties) = outcome, score
    votes = f"won {score.wins:,}, lost {score.losses:,}, tied {score.ties:,}"
    if outcome == "better":
        test = _describe_evidence(score.wins, score.losses, sequential.promote_at(trial.number))
        benched = [
            other
            for other in competing_releases(session, row.model)
            if other.benched and not kind_of(other.inputs).is_baseline
        ]
        promotion.promote(session, row, f"Voted better than {live.ref}: {votes}; {test}.", ACTOR)
        for other in benched:
            _retire(
                session, other, f"No longer needed, since {live.ref} is now the rollback target"
            )
    elif outcome == "worse":
        test = _describe_evidence(score.losses, score.wins, sequential.RETIRE_AT)
        _retire(session, row, f"Voted worse than {live.ref}: {votes}; {test}")
    else:
        total = pluralize(sum(score), "vote")
        _retire(session, row, f"Undecided against {live.ref} after {total}: {votes}")


def _describe_evidence(wins: int, losses: int, threshold: float) -> str:
    ratio = sequential.evidence(wins, losses)
    return f"the likelihood ratio is {ratio:.3g}, and the threshold is {threshold:g}"


def _retire(session: Session, row: ReleaseRow, reason: str) -> None:
    if callers := callers_of(session, row):
        bench(row)
        add_history(row, f"{reason}. It stays deployed for {callers[0]}, which calls it.", ACTOR)
    else:
        promotion.stop(session, row, Status.INACTIVE, f"{reason}.", ACTOR)
