"""Users' actions on a release. Each only changes the database; the reconciler does the rest."""

from collections.abc import Callable

from sqlalchemy.orm import Session

from modelyard.core.errors import Code, ModelyardError
from modelyard.kinds import kind_of
from modelyard.pipeline import transitions
from modelyard.pipeline.canaries import set_canary_share
from modelyard.pipeline.dependencies import require_dependencies, require_no_callers
from modelyard.pipeline.promotion import promote, stale_comparison, stop, withdraw
from modelyard.pipeline.records import policy_of
from modelyard.pipeline.stages import stage_named, stage_names
from modelyard.pipeline.submission import effective_checks, fingerprint_of, require_role
from modelyard.schemas.keys import Caller, Role
from modelyard.schemas.status import StageStatus, Status
from modelyard.storage.tables.releases import ReleaseRow

_HINT_BY_STATUS = {
    Status.PENDING: "Wait for it to finish, or cancel it.",
    Status.DEPLOYED: "It can be promoted, deactivated or torn down.",
    Status.FAILED: "It can be retried or torn down.",
    Status.CANCELLED: "It can be retried or torn down.",
    Status.INACTIVE: "It can be redeployed or torn down.",
    Status.TORNDOWN: "Release its checkpoint again.",
}


def cancel(session: Session, row: ReleaseRow, caller: Caller) -> None:
    _require_owner_or_admin(row, caller)
    _require(row, row.next_stage is not None, "has no stage left to cancel")
    withdraw(session, row, Status.CANCELLED, "Cancelled.", caller.name)


def stop_measuring(session: Session, row: ReleaseRow, caller: Caller) -> None:
    _require_owner_or_admin(row, caller)
    _require(row, row.is_past_promotion, "has not passed its gates, which cannot be skipped")
    _require(row, row.next_stage is not None, "has no measurement left to stop")
    transitions.stop_measuring(row, caller.name)


def retry(session: Session, row: ReleaseRow, caller: Caller) -> None:
    _require_owner_or_admin(row, caller)
    _require(row, row.status in (Status.FAILED, Status.CANCELLED), "cannot be retried")
    stopped_at = next(stage.name for stage in row.stages if not stage.status.finished)
    _restart_from(session, row, stopped_at, "Retried", caller)


def deactivate(session: Session, row: ReleaseRow, caller: Caller) -> None:
    caller.require(Role.ADMIN)
    _require(row, row.status is Status.DEPLOYED, "cannot be deactivated")
    stop(session, row, Status.INACTIVE, f"Deactivated{_while_live(row)}.", caller.name)


def redeploy(session: Session, row: ReleaseRow, caller: Caller) -> None:
    caller.require(Role.ADMIN)
    _require(row, row.status is Status.INACTIVE, "cannot be redeployed")
    _restart_from(session, row, "verify", "Redeployed", caller)


def teardown(session: Session, row: ReleaseRow, caller: Caller) -> None:
    caller.require(Role.ADMIN)
    if row.status is not Status.TORNDOWN:
        stop(session, row, Status.TORNDOWN, f"Torn down{_while_live(row)}.", caller.name)


def promote_manually(session: Session, row: ReleaseRow, caller: Caller, share: int = 100) -> None:
    caller.require(Role.ADMIN)
    _require(row, row.cleared, "has not passed its checks")
    if share == 100:
        is_stale = stale_comparison(session, row)
        note = " Its checks compared it with another live release." if is_stale else ""
        promote(session, row, f"Promoted.{note}", caller.name)
    else:
        set_canary_share(session, row, share, caller.name)


def ensure_live(session: Session, row: ReleaseRow, caller: Caller) -> None:
    """Promote the release, or first queue its comparison with the live release if that is stale.

    A submitter may do this under `auto`, where submitting the spec anew would make it live too.
    """
    _require_owner_or_admin(row, caller)
    if row.is_primary or row.next_stage:
        return
    _require(row, row.cleared, "has not passed its checks")
    if not caller.is_admin and (row.benched or row.is_canary or row.rolled_back):
        message = f"{row.ref} is a canary, or was rolled back."
        raise ModelyardError(Code.FORBIDDEN, message, "An admin can promote it.")
    mode = policy_of(session, row.model).promotion
    if not caller.is_admin and (mode != "auto" or kind_of(row.inputs).is_baseline):
        message = f"{row.ref} passed its checks, but promotion is {mode}, so it is not live."
        raise ModelyardError(Code.FORBIDDEN, message, "An admin can promote it.")
    if effective_checks(session, row.spec, row.inputs) != row.checks:
        message = f"The policy of {row.model} has changed since {row.ref} was checked."
        raise ModelyardError(Code.CONFLICT, message, "Submit its spec again.")
    if stale := stale_comparison(session, row):
        transitions.rewind(row, stale)
        transitions.add_history(row, "Comparing it with the live release again.", caller.name)
    else:
        promote(session, row, "Promoted, to ensure that it is live.", caller.name)


ACTIONS: dict[str, Callable[[Session, ReleaseRow, Caller], None]] = {
    "cancel": cancel,
    "stop-measuring": stop_measuring,
    "retry": retry,
    "deactivate": deactivate,
    "redeploy": redeploy,
    "teardown": teardown,
    "ensure-live": ensure_live,
}


def apply_action(
    session: Session, row: ReleaseRow, action: str, caller: Caller, *, force: bool
) -> None:
    """Apply one of `ACTIONS`. Only an admin's `force` stops a release that others depend on."""
    if action in ("cancel", "deactivate", "teardown") and not (force and caller.is_admin):
        require_no_callers(session, row)
    ACTIONS[action](session, row, caller)


def _restart_from(session: Session, row: ReleaseRow, stage: str, verb: str, caller: Caller) -> None:
    """Run the pipeline again under the current policy. If a limit changed, rerun the checks."""
    _require(row, not row.swapping, "the release that its swap stopped is still restarting")
    require_dependencies(session, row.spec)
    require_role(row.spec, policy_of(session, row.model).checks, caller)
    checks = effective_checks(session, row.spec, row.inputs)
    latest = "deploy" if checks == row.checks else "verify"  # Its replica must restart.
    names = stage_names(row.spec, row.inputs, checks)
    stage = min(stage if stage in names else latest, latest, key=names.index)
    if stage == "verify" and "tune" in names:  # Reconsider every engine; the machine may differ.
        stage = "tune"
    transitions.set_checks(row, checks, fingerprint_of(row.spec, checks, row.inputs))
    transitions.set_stages(row, names)
    transitions.rewind(row, stage)
    if "baseline" in names:  # The live release may have changed.
        transitions.mark_stage(row, "baseline", StageStatus.WAITING)
    rerun = (stage_named(name).check for name in names[names.index(stage) :])
    transitions.drop_evidence(row, set(filter(None, rerun)))
    transitions.change_status(row, Status.PENDING, f"{verb} from {stage}.", caller.name)


def _while_live(row: ReleaseRow) -> str:
    return " while it was live" if row.is_primary else ""


def _require(row: ReleaseRow, condition: bool, problem: str) -> None:
    if not condition:
        raise ModelyardError(
            Code.CONFLICT, f"{row.ref} is {row.status}, and {problem}.", _HINT_BY_STATUS[row.status]
        )


def _require_owner_or_admin(row: ReleaseRow, caller: Caller) -> None:
    caller.require(Role.SUBMITTER if row.created_by == caller.name else Role.ADMIN)
