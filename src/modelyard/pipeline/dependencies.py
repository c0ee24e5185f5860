"""Dependencies between releases: a flow's models, a reward model and a safety judge."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from modelyard.core.errors import Code, ModelyardError
from modelyard.pipeline import records
from modelyard.schemas.checks import is_url
from modelyard.schemas.spec import Spec, dependencies_of
from modelyard.schemas.status import ACTIVE
from modelyard.schemas.tasks import ALL_TASKS, Task
from modelyard.storage.tables.releases import ReleaseRow

_CALLABLE_BY_FLOWS = tuple(task for task in ALL_TASKS if task != "flow")


def require_dependencies(session: Session, spec: Spec) -> None:
    for name in spec.flow.models:
        require_serving(session, "flow.models", name, _CALLABLE_BY_FLOWS)
    if spec.generation.reward:
        require_serving(session, "generation.reward", spec.generation.reward, ("rerank",))
    if (safety := spec.checks.safety).judge and not is_url(safety.judge):
        judge = require_serving(session, "checks.safety.judge", safety.judge, ("classify", "chat"))
        if (judge.task == "classify") != bool(safety.unsafe_labels):
            message = f"'checks.safety.judge' names {safety.judge}, whose task is {judge.task}."
            hint = "Set checks.safety.unsafe_labels if, and only if, the judge is a classifier."
            raise ModelyardError(Code.INVALID_SPEC, message, hint)
        encoding = judge.inputs.encoding
        if encoding and not set(safety.unsafe_labels) <= set(encoding.labels):
            message = f"The labels of {safety.judge} are: {', '.join(encoding.labels)}."
            raise ModelyardError(Code.INVALID_SPEC, message, "Choose unsafe_labels from those.")


def callers_of(session: Session, row: ReleaseRow) -> list[str]:
    names = {row.ref, *([row.model] if row.is_primary else [])}
    others = session.scalars(select(ReleaseRow).where(ReleaseRow.status.in_(ACTIVE)))
    return [other.ref for other in others if names & set(dependencies_of(other.spec))]


def require_no_callers(session: Session, row: ReleaseRow) -> None:
    if (callers := callers_of(session, row)) and row.status in ACTIVE:
        raise ModelyardError(
            Code.CONFLICT,
            f"{row.ref} is needed by {', '.join(callers):.300}.",
            "Stop those first, or promote another release. With --force, their requests will fail.",
        )


def require_serving(session: Session, key: str, name: str, tasks: tuple[Task, ...]) -> ReleaseRow:
    """Return the release that the spec's `key` names. Raise unless it serves one of `tasks`."""
    try:
        row = records.find(session, name)
    except ModelyardError as error:
        message = f"'{key}' names {name}. {error.message}"
        raise ModelyardError(Code.INVALID_SPEC, message, "Release that first.") from None
    if not row.cleared:
        message = f"'{key}' names {name}, which is {row.status} and not serving."
        raise ModelyardError(Code.INVALID_SPEC, message, "It must pass its checks first.")
    if row.task not in tasks:
        message = f"'{key}' names {name}, whose task is {row.task}."
        raise ModelyardError(Code.INVALID_SPEC, message, f"Allowed tasks: {', '.join(tasks)}.")
    return row
