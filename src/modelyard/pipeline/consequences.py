"""Which release would be live after an action, so that a person can be told beforehand."""

from sqlalchemy.orm import Session

from modelyard.core.errors import ModelyardError
from modelyard.pipeline.promotion import auto_promotion_blocker, previous_promotion
from modelyard.pipeline.records import live_releases
from modelyard.storage.tables.releases import ReleaseRow


def after_rollback(session: Session, model: str) -> ReleaseRow | None:
    """Return the release that a rollback would give all traffic to, or None if it would fail."""
    live = live_releases(session, model)
    return live[0] if len(live) > 1 else previously_live(session, model)


def previously_live(session: Session, model: str) -> ReleaseRow | None:
    """Return the release that takes over if the primary one is cancelled or rolled back."""
    try:
        return session.get(ReleaseRow, previous_promotion(session, model).release_id)
    except ModelyardError:
        return None


def why_not_promoted(session: Session, row: ReleaseRow) -> str | None:
    """Return why the release would not go live on passing its checks, or None if it would."""
    return "it is only checked" if row.spec.check_only else auto_promotion_blocker(session, row)
