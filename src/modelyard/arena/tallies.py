"""Running totals of human votes. A reward model's scores are never counted here."""

from collections.abc import Collection, Mapping

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from modelyard.arena.pairing import Pair
from modelyard.arena.ratings import Tally, length_bucket
from modelyard.arena.sequential import Score
from modelyard.schemas.arena import VoteCounts
from modelyard.storage.tables.arena import BattleRow, TallyRow


def add(session: Session, battle: BattleRow) -> None:
    key = {"left_id": battle.left_id, "right_id": battle.right_id}
    key["lean"] = length_bucket(battle.left_length, battle.right_length)
    row = session.get(TallyRow, key) or TallyRow(**key, wins=0, losses=0, ties=0)
    row.wins += battle.winner == "left"
    row.losses += battle.winner == "right"
    row.ties += battle.winner in ("tie", "both_bad")
    session.add(row)


def among(session: Session, refs: Mapping[int, str]) -> list[Tally]:
    return [
        Tally(refs[row.left_id], refs[row.right_id], row.lean, row.wins, row.losses, row.ties)
        for row in session.scalars(_select_among(refs))
    ]


def pairwise_scores(session: Session, ids: Collection[int]) -> dict[Pair, Score]:
    """Return the score of each pair that has met, from the side of its lower id, which is first."""
    scores: dict[Pair, Score] = {}
    for row in session.scalars(_select_among(ids)):
        pair, won, lost = (row.left_id, row.right_id), row.wins, row.losses
        if row.left_id > row.right_id:
            pair, won, lost = (row.right_id, row.left_id), lost, won
        wins, losses, ties = scores.get(pair, Score())
        scores[pair] = Score(wins + won, losses + lost, ties + row.ties)
    return scores


def head_to_head(session: Session, id: int, other: int) -> Score:
    wins, losses, ties = next(iter(pairwise_scores(session, (id, other)).values()), Score())
    return Score(wins, losses, ties) if id < other else Score(losses, wins, ties)


def votes_against(session: Session, id: int, other: int) -> VoteCounts:
    return VoteCounts(**head_to_head(session, id, other)._asdict())


def _select_among(ids: Collection[int]) -> Select[TallyRow]:
    right = TallyRow.right_id + 0  # Without the + 0, SQLite would look up every possible pair.
    return select(TallyRow).where(TallyRow.left_id.in_(list(ids)), right.in_(list(ids)))
