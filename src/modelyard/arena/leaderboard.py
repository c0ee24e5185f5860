"""A model's leaderboard: its releases' ratings, trials, feedback and latest screening."""

from collections import defaultdict

from sqlalchemy import select
from sqlalchemy.orm import Session, selectinload

from modelyard.arena import feedback, ratings, screenings, sequential, tallies, trials
from modelyard.kinds import kind_of
from modelyard.pipeline.records import cleared_releases, find_model
from modelyard.schemas.arena import Board, Entry, Trial, VoteCounts
from modelyard.schemas.spec import describe_variation
from modelyard.storage.tables.releases import ReleaseRow

MAX_RELEASES = 300  # Serving releases come first, and then the newest of the rest.
_MAX_COMMENTS = _MAX_TRIALS = 10


def build_leaderboard(session: Session, model: str, anchor: str | None = None) -> Board:
    policy = find_model(session, model).policy
    query = select(ReleaseRow).filter_by(model=model).options(selectinload(ReleaseRow.live))
    newest = session.scalars(query.order_by(ReleaseRow.version.desc()).limit(MAX_RELEASES))
    serving = sorted(cleared_releases(session, model), key=lambda row: -row.id)
    rows = [*serving, *(row for row in newest if not row.cleared)][:MAX_RELEASES]
    votes = tallies.among(session, {row.id: row.ref for row in rows})
    rating_of = {rating.name: rating for rating in ratings.rank(votes, anchor)}
    records = _records(votes)
    means = feedback.means(session, [row.id for row in rows])
    in_arena, on_trial = policy.promotion == "arena", {}
    for trial in trials.open_trials(session, model) if in_arena else ():
        score = trials.score_of(session, trial)
        needed = sequential.votes_needed(score, trial.number, policy.arena.max_votes)
        on_trial[trial.challenger_id] = Trial(**score._asdict(), votes_needed=needed)
    entries = [
        Entry(
            release=row.ref,
            standing=_standing(row, is_on_trial=row.id in on_trial, in_arena=in_arena),
            share=row.live.share if row.live else 0,
            about=describe_variation(row.spec),
            rating=rating_of.get(row.ref),
            record=records[row.ref],
            trial=on_trial.get(row.id),
            feedback=means.get(row.id, {}),
        )
        for row in rows
        if row.cleared or row.ref in rating_of or row.id in means
    ]
    ranks = {ref: rank for rank, ref in enumerate(rating_of)}
    return Board(
        model=model,
        promotion=policy.promotion,
        votes=sum(tally.wins + tally.losses + tally.ties for tally in votes),
        entries=sorted(entries, key=lambda entry: ranks.get(entry.release, len(ranks))),
        decided=trials.results(session, model, _MAX_TRIALS),
        comments=feedback.newest_comments(session, model, _MAX_COMMENTS),
        screening=screenings.latest(session, model),
    )


def _records(votes: list[ratings.Tally]) -> dict[str, VoteCounts]:
    records = defaultdict[str, VoteCounts](VoteCounts)
    for left, right, _, wins, losses, ties in votes:
        for name, won, lost in ((left, wins, losses), (right, losses, wins)):
            records[name].wins += won
            records[name].losses += lost
            records[name].ties += ties
    return records


def _standing(row: ReleaseRow, *, is_on_trial: bool, in_arena: bool) -> str:
    if row.is_primary:
        return "live"
    if row.cleared and kind_of(row.inputs).is_baseline:
        return "baseline"
    if is_on_trial:
        return "challenger"
    if in_arena and row.cleared and row.task == "chat":
        return "benched" if row.benched else "waiting"
    return "canary" if row.live else row.status
