"""Promotion and rollback, which choose a model's live release, and changes to its policy."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from modelyard.checks import registry
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.validation import merged, parse
from modelyard.kinds import kind_of
from modelyard.pipeline.canaries import canary_of, end_canary
from modelyard.pipeline.records import find_model, live_releases, newest_version
from modelyard.pipeline.transitions import (
    add_history,
    change_status,
    give_traffic,
    mark_rolled_back,
    notify,
    remove_traffic,
)
from modelyard.schemas.policy import Policy
from modelyard.schemas.spec import Spec, model_of
from modelyard.schemas.status import Status
from modelyard.schemas.tasks import Task
from modelyard.storage import eval_files
from modelyard.storage.tables.releases import ModelRow, PromotionRow, ReleaseRow


def promote(session: Session, row: ReleaseRow, reason: str, by: str) -> None:
    """Make the release live. The previous one stays deployed, so that a rollback is instant."""
    if not row.is_primary:
        require_same_task(session, row.spec, row.task or row.inputs.task)
        _make_live(session, row, reason, by)
        session.add(PromotionRow(model=row.model, release_id=row.id))


def require_same_task(session: Session, spec: Spec, task: Task) -> None:
    """Raise if the live release's clients could not call this task, unless the spec allows it."""
    live = next(iter(live_releases(session, model_of(spec))), None)
    if not live or spec.change_task or task == live.task:
        return
    if (live.task, task) == ("completion", "chat"):  # A chat model serves completions too.
        return
    raise ModelyardError(
        Code.CONFLICT,
        f"Its task is {task}, but clients call the live release {live.ref} for {live.task}.",
        "Release it under another name. To change the task, an admin sets change_task=true.",
    )


def auto_promotion_blocker(session: Session, row: ReleaseRow) -> str | None:
    """Return why a release that has just passed its checks is not promoted, or None if it is."""
    mode = find_model(session, row.model).policy.promotion
    live = live_releases(session, row.model)
    if (kind := kind_of(row.inputs)).is_baseline:
        return f"it is {kind.description}, which is only a baseline"
    if row.rolled_back:
        return "it was rolled back"
    if mode == "arena":
        return f"arena votes will compare it with {live[0].ref}" if live else None
    if row.spec.sweep:
        return "it is part of a sweep"
    if mode != "auto":
        return f"promotion is {mode}"
    newer = [other for other in live if other.version > row.version]
    return f"{newer[0].ref} is newer" if newer else None


def stale_comparison(session: Session, row: ReleaseRow) -> str | None:
    """Return the first stage whose check compared the release with one that is no longer live."""
    if row.is_primary:
        return None
    live = next((each.ref for each in live_releases(session, row.model)), None)
    stale = {
        registry.named(each.name).stage
        for each in row.evidence
        if each.evidence.details.get("compared_with", live) != live
    }
    return next((stage.name for stage in row.stages if stage.name in stale), None)


def rollback(session: Session, model: str, by: str, expected: str | None = None) -> ReleaseRow:
    """End the canary, or else go back to the release that was live before this one.

    With `expected`, raise unless that is the release that would lose its traffic.
    """
    losing = live_releases(session, find_model(session, model).name)[-1:]
    if expected is not None and [each.ref for each in losing] != [expected]:
        actual = f"it would roll back from {losing[0].ref}" if losing else "no release is live"
        raise ModelyardError(
            Code.CONFLICT,
            f"The rollback expected {expected:.120}, but {actual}. Nothing was changed.",
            "Someone else may have rolled back already. See the model's releases.",
        )
    for each in losing:
        mark_rolled_back(each)
    if canary := canary_of(session, model):
        end_canary(session, canary, "Rolled back.", by, bench=True)
        return live_releases(session, model)[0]
    promotion = previous_promotion(session, model)
    row = session.get_one(ReleaseRow, promotion.release_id)
    later = PromotionRow.model == model, PromotionRow.id > promotion.id
    session.execute(delete(PromotionRow).where(*later))
    former = "".join(f", in place of {each.ref}" for each in live_releases(session, model))
    _make_live(session, row, f"Made live again by a rollback{former}.", by)
    return row


def previous_promotion(session: Session, model: str) -> PromotionRow:
    """Return the promotion that a rollback from the primary release returns to, or raise."""
    of_model = select(PromotionRow).where(PromotionRow.model == model)
    for promotion in session.scalars(of_model.order_by(PromotionRow.id.desc())):
        row = session.get_one(ReleaseRow, promotion.release_id)
        if row.cleared and not row.is_primary:
            return promotion
        if row.status is Status.INACTIVE and not _is_newest(session, promotion):
            raise ModelyardError(
                Code.CONFLICT,
                f"The release to go back to, {row.ref}, is inactive.",
                f"Run `modelyard redeploy {row.ref}` first.",
            )
    raise ModelyardError(
        Code.CONFLICT,
        f"{model} has no earlier live release to go back to.",
        "Promote one by its id.",
    )


def stop(session: Session, row: ReleaseRow, status: Status, reason: str, by: str) -> None:
    """Take a release out of service. Stopping the primary release also ends its canary."""
    if row.live and (canary := canary_of(session, row.model)):
        end_canary(session, canary, f"No longer a canary: {row.ref} is being stopped.", by)
    change_status(row, status, reason, by)


def withdraw(session: Session, row: ReleaseRow, status: Status, reason: str, by: str) -> None:
    """Abort a release's pipeline. If it has already gone live, roll back to the previous one."""
    was_live = row.is_primary
    stop(session, row, status, reason, by)
    if was_live:
        with suppress(ModelyardError):
            rollback(session, row.model, by)


def change_policy(session: Session, model: str, changes: Mapping[str, Any]) -> None:
    """Merge the changes into the model's policy. Create the model if it does not exist yet."""
    row = session.get(ModelRow, model) or ModelRow(name=model, policy=Policy())
    row.policy = parse(Policy, _without_nulls(merged(row.policy.model_dump(), changes)))
    registry.validate_limits(row.policy.checks)
    if file := row.policy.checks.eval.file:
        eval_files.load(session, file)
    session.add(row)


def delete_model_if_unused(session: Session, model: str) -> None:
    """Delete a model with no releases and the default policy, such as a mistyped name."""
    row = find_model(session, model)
    if row.policy == Policy() and not newest_version(session, model):
        session.delete(row)


def _without_nulls(table: Mapping[str, Any]) -> dict[str, Any]:
    """Drop each null, and each table that is then empty, so that their defaults apply."""
    cleaned = {k: _without_nulls(v) if isinstance(v, Mapping) else v for k, v in table.items()}
    return {key: value for key, value in cleaned.items() if value not in (None, {})}


def _is_newest(session: Session, promotion: PromotionRow) -> bool:
    later = select(PromotionRow.id).where(
        PromotionRow.model == promotion.model, PromotionRow.id > promotion.id
    )
    return session.scalar(later.limit(1)) is None


def _make_live(session: Session, row: ReleaseRow, reason: str, by: str) -> None:
    in_arena = find_model(session, row.model).policy.promotion == "arena"
    for former in live_releases(session, row.model):
        if former is not row:
            remove_traffic(former, bench=in_arena and former.is_primary)
            add_history(former, f"No longer live: {row.ref} took its place.", by)
            if former.version > row.version:
                mark_rolled_back(former)
    give_traffic(row, 100)
    add_history(row, reason, by)
    notify(row, "promoted", reason, by)
