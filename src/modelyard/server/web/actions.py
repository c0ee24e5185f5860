"""The buttons that change a release, each with a sentence on what will be live afterwards."""

from collections.abc import Iterator
from typing import NamedTuple

from sqlalchemy.orm import Session

from modelyard.core.errors import Code, ModelyardError
from modelyard.pipeline import consequences, records
from modelyard.schemas.keys import Caller
from modelyard.schemas.status import Status
from modelyard.storage.tables.releases import ReleaseRow


class Action(NamedTuple):
    name: str  # The last part of its path.
    label: str
    consequence: str
    question: str = ""  # It is asked first, followed by the consequence.
    style: str = ""


def release_actions(session: Session, row: ReleaseRow, caller: Caller) -> dict[str, Action]:
    """Return the actions that this caller can take on the release now, by name."""
    live = next((each.ref for each in records.live_releases(session, row.model)), None)
    found: list[Action] = []
    if caller.is_admin:
        found += _traffic_actions(row, live)
    if caller.is_admin or caller.name == row.created_by:
        found += _pipeline_actions(session, row, live, is_admin=caller.is_admin)
    if caller.is_admin:
        found += _stopping_actions(row, live)
    return {action.name: action for action in found}


def rollback_action(session: Session, model: str) -> Action | None:
    if not (target := consequences.after_rollback(session, model)):
        return None
    consequence = f"{target.ref} will get all of {model}'s traffic."
    return Action("rollback", f"Roll back to {target.ref}", consequence, f"Roll {model} back?")


def require_as_shown(action: Action | None, consequence: str | None) -> None:
    """Raise if a button's page promised another consequence than the action would now have."""
    if consequence and not (action and action.consequence == consequence):
        message = "Something changed after that page was shown, so nothing was done."
        raise ModelyardError(Code.CONFLICT, message, "Go back, and see what the button does now.")


def _traffic_actions(row: ReleaseRow, live: str | None) -> Iterator[Action]:
    if row.cleared and not row.is_primary:
        replacing = f", in place of {live}" if live else ""
        yield Action("promote", "Promote", f"{row.ref} will be live{replacing}.", style="primary")
    if row.is_canary:
        yield Action("end-canary", "End canary", f"{live} will get all of the traffic.")


def _pipeline_actions(
    session: Session, row: ReleaseRow, live: str | None, *, is_admin: bool
) -> Iterator[Action]:
    if row.next_stage:
        if row.is_past_promotion:
            yield Action("stop-measuring", "Stop measuring", "It goes on serving as it does now.")
        previous = consequences.previously_live(session, row.model) if row.is_primary else None
        after = f"{previous.ref} will be live again." if previous else _once_stopped(row, live)
        question = f"Cancel {row.ref}, and stop serving it?" if row.live else ""
        yield Action("cancel", "Cancel", after, question)
    elif row.status in (Status.FAILED, Status.CANCELLED):
        yield _restart(session, row, live, "Retry")
    elif row.status is Status.INACTIVE and is_admin:
        yield _restart(session, row, live, "Redeploy")


def _restart(session: Session, row: ReleaseRow, live: str | None, label: str) -> Action:
    if why_not := consequences.why_not_promoted(session, row):
        not_promoted = f"{row.ref} will not be promoted, because {why_not}."
        return Action(label.lower(), label, f"{_unchanged(row, live)} {not_promoted}")
    replacing = f", in place of {live}" if live else ""
    consequence = f"If it passes its checks, {row.ref} will be live{replacing}."
    return Action(label.lower(), label, consequence, f"{label} {row.ref}?")


def _stopping_actions(row: ReleaseRow, live: str | None) -> Iterator[Action]:
    after = _once_stopped(row, live)
    if row.status is Status.DEPLOYED:
        yield Action("deactivate", "Deactivate", after, f"Stop serving {row.ref}?")
    if row.status is not Status.TORNDOWN:
        yield Action("teardown", "Tear down", after, f"End {row.ref} for good?", "danger")


def _once_stopped(row: ReleaseRow, live: str | None) -> str:
    if row.is_primary:
        return f"{row.model} will have no live release."
    return f"{live} will get all of the traffic." if row.is_canary else _unchanged(row, live)


def _unchanged(row: ReleaseRow, live: str | None) -> str:
    return f"{live} stays live." if live else f"{row.model} will still have no live release."
