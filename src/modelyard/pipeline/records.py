"""Queries for releases and models, and their conversion to the API's schemas."""

from collections import defaultdict

from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session, selectinload

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.names import Ref
from modelyard.schemas.policy import Policy
from modelyard.schemas.release import Artifact, Event, Model, Release, Stage
from modelyard.schemas.status import ACTIVE, Status
from modelyard.schemas.tasks import Task
from modelyard.storage.tables.releases import LiveRow, ModelRow, ReleaseRow


def select_releases() -> Select[ReleaseRow]:
    parts = (ReleaseRow.stages, ReleaseRow.evidence, ReleaseRow.history, ReleaseRow.live)
    return select(ReleaseRow).options(*map(selectinload, parts))


def find(session: Session, text: str) -> ReleaseRow:
    ref = Ref.parse(text)
    query = select_releases().where(ReleaseRow.model == ref.model)
    if ref.version is None:
        query = query.join(LiveRow).where(~LiveRow.canary)
    else:
        query = query.where(ReleaseRow.version == ref.version)
    if row := session.scalar(query.limit(1)):
        return row
    newest = newest_version(session, find_model(session, ref.model).name)
    raise ModelyardError(
        Code.MODEL_NOT_FOUND,
        f"{ref.model} has no live release." if ref.version is None else f"There is no {ref}.",
        f"Its newest release is {Ref(ref.model, newest)}." if newest else "It has no releases yet.",
    )


def find_model(session: Session, name: str) -> ModelRow:
    if model := session.get(ModelRow, name):
        return model
    raise ModelyardError(
        Code.MODEL_NOT_FOUND, f"There is no model named {name:.120}.", "See `modelyard list`."
    )


def policy_of(session: Session, model: str) -> Policy:
    """Return the model's policy, which is the default one if the model does not exist yet."""
    row = session.get(ModelRow, model)
    return row.policy if row else Policy()


def newest_version(session: Session, model: str) -> int:
    versions = select(ReleaseRow.version).where(ReleaseRow.model == model)
    return session.scalar(versions.order_by(ReleaseRow.version.desc()).limit(1)) or 0


def cleared_releases(session: Session, model: str) -> list[ReleaseRow]:
    """Return the releases that have passed every gate. Filtering by status uses an index."""
    active = select(ReleaseRow.id).where(ReleaseRow.status.in_(ACTIVE))
    query = select(ReleaseRow).where(ReleaseRow.id.in_(active), ReleaseRow.cleared)
    query = query.where(ReleaseRow.model == model).options(selectinload(ReleaseRow.live))
    return list(session.scalars(query))


def live_releases(session: Session, model: str) -> list[ReleaseRow]:
    """Return the model's primary release, followed by its canary if it has one."""
    query = select_releases().join(LiveRow).where(LiveRow.model == model)
    return list(session.scalars(query.order_by(LiveRow.canary)))


def list_releases(
    session: Session, model: str | None, status: Status | None, after: str | None, limit: int
) -> list[Release]:
    """Return a page of releases, newest first. `after` is the last id of the previous page."""
    age = ReleaseRow.version if model else ReleaseRow.id  # Same order; use whichever is indexed.
    query = select_releases().order_by(age.desc()).limit(limit)
    if model:
        query = query.where(ReleaseRow.model == find_model(session, model).name)
    if status:
        query = query.where(ReleaseRow.status == status)
    if after:
        query = query.where(ReleaseRow.id < find(session, after).id)
    return [to_release(row) for row in session.scalars(query)]


def model_names(session: Session, limit: int) -> list[str]:
    """Return the names of the `limit` most recently released models, sorted."""
    newest = select(ReleaseRow.model).group_by(ReleaseRow.model)
    return sorted(session.scalars(newest.order_by(func.max(ReleaseRow.id).desc()).limit(limit)))


def list_models(session: Session, after: str | None, limit: int, search: str = "") -> list[Model]:
    """Return a page of models in name order. `after` is the last name of the previous page."""
    query = select(ModelRow).order_by(ModelRow.name).limit(limit)
    if search:
        query = query.where(ModelRow.name.icontains(search.replace("\0", ""), autoescape=True))
    rows = session.scalars(query.where(ModelRow.name > after) if after else query).all()
    live = defaultdict(list)
    versions = select(ReleaseRow.model, ReleaseRow.version).join(LiveRow).order_by(LiveRow.canary)
    for model, version in session.execute(versions.where(LiveRow.model.in_(r.name for r in rows))):
        live[model].append(str(Ref(model, version)))
    return [Model(name=row.name, live=live[row.name], policy=row.policy) for row in rows]


def tasks_of(session: Session, models: list[Model]) -> dict[str, Task]:
    """Return the task of each model's live release, or else of its newest."""
    live = select(LiveRow.release_id).where(
        LiveRow.model.in_(model.name for model in models if model.live), ~LiveRow.canary
    )
    newest = select(func.max(ReleaseRow.id)).group_by(ReleaseRow.model)
    newest = newest.where(ReleaseRow.model.in_(model.name for model in models if not model.live))
    rows = session.scalars(select(ReleaseRow).where(ReleaseRow.id.in_(live.union(newest))))
    return {row.model: row.task or row.inputs.task for row in rows}


def to_model(session: Session, name: str) -> Model:
    live = [row.ref for row in live_releases(session, name)]
    return Model(name=name, live=live, policy=find_model(session, name).policy)


def to_release(row: ReleaseRow) -> Release:
    manifest, launch, checkpoint = row.manifest, row.launch, row.inputs.checkpoint
    return Release(
        id=row.ref,
        model=row.model,
        version=row.version,
        status=row.status,
        finished=row.next_stage is None and not row.swapping,
        live=row.live is not None,
        share=row.live.share if row.live else 0,
        canary=row.is_canary,
        task=row.task,
        engine=launch.engine if launch else None,
        tuning=launch.tuning if launch else "",
        device=launch.device if launch else "",
        memory_bytes=launch.memory_bytes if launch else 0,
        gpus=launch.gpus if launch else 0,
        gpu_bytes=launch.gpu_bytes if launch else 0,
        swap=row.swap,
        context=(launch and launch.context) or None,
        slots=launch.slots if launch else None,
        context_note=row.inputs.shape.context_note,
        source=row.spec.source,
        checkpoint=checkpoint.location,
        base=checkpoint.base.location if checkpoint.base else None,
        commit=checkpoint.commit,
        source_warnings=row.inputs.warnings,
        artifact=Artifact.model_validate(manifest, from_attributes=True) if manifest else None,
        candidates=row.candidates,
        race=row.race,
        stages=[Stage.model_validate(stage, from_attributes=True) for stage in row.stages],
        checks={check.name: check.evidence for check in row.evidence},
        error=row.error,
        spec=row.spec.model_dump(mode="json", exclude_defaults=True),
        created_at=row.created_at,
        created_by=row.created_by,
        history=[Event.model_validate(event, from_attributes=True) for event in row.history],
    )
