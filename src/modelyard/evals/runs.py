"""The queue behind `modelyard eval`. The leader runs one at a time, and resumes after a crash."""

import asyncio
import logging
from functools import partial

from sqlalchemy import select
from sqlalchemy.orm import Session

from modelyard.checks import registry
from modelyard.checks.catalog import ServedModel
from modelyard.checks.runner import error_evidence, run_check
from modelyard.checks.subject import Subject
from modelyard.core.errors import Code, ModelyardError, as_known_error
from modelyard.pipeline import records
from modelyard.pipeline.dependencies import require_serving
from modelyard.pipeline.services import Services
from modelyard.runtime.scheduler import WAITING_FOR
from modelyard.schemas.checks import Checks
from modelyard.schemas.evals import EvalRequest, EvalRun
from modelyard.schemas.evidence import Evidence
from modelyard.schemas.keys import INTERNAL_CALLER, Caller, Role
from modelyard.schemas.tasks import ALL_TASKS
from modelyard.serving.endpoint import Endpoint
from modelyard.storage.tables.evals import EvalRunRow
from modelyard.storage.tables.releases import ReleaseRow

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 0.5
_UNFINISHED = select(EvalRunRow).where(~EvalRunRow.finished).order_by(EvalRunRow.id).limit(1)


async def start(services: Services, request: EvalRequest, caller: Caller) -> EvalRun:
    """Validate the request as a submission would, and queue it."""
    check, config, catalog = registry.named("eval"), request.eval, services.catalog
    if not (config.file and config.enabled):
        raise ModelyardError(Code.INVALID_REQUEST, "An eval needs a file.", "Set eval.file.")
    if check.needs_admin(config):
        caller.require(Role.ADMIN)
    row = await services.database.read(
        lambda s: require_serving(s, "release", request.release, ALL_TASKS)
    )
    against = (
        await catalog.release("against", request.against, ALL_TASKS) if request.against else None
    )
    if against and not against.can_replace(row.inputs.task):
        message = f"{row.ref} has the task {row.task}, but {against.name} has {against.task}."
        raise ModelyardError(Code.INVALID_REQUEST, message, "Compare releases with the same task.")
    if not against and (config.strict or config.max_drop is not None):
        message = "A limit on the drop needs a release to compare with."
        raise ModelyardError(Code.INVALID_REQUEST, message, "Add --against REF.")
    await check.validate_references(config, row.inputs, catalog, services.settings)

    def add(session: Session) -> EvalRun:
        names = {"release": row.ref, "against": against and against.name}
        session.add(run := EvalRunRow(**names, config=config, created_by=caller.name))
        session.flush()
        return show(session, run.id)

    return await services.database.write(add)


def show(session: Session, id: int) -> EvalRun:
    run = EvalRun.model_validate(_find(session, id), from_attributes=True)
    if not run.evidence and (first := session.scalar(_UNFINISHED)) and first.id != id:
        run.detail = f"{WAITING_FOR}the eval of {first.release}."
    return run


def cancel(session: Session, id: int, caller: Caller) -> EvalRun:
    row = _find(session, id)
    caller.require(Role.SUBMITTER if row.created_by == caller.name else Role.ADMIN)
    _finish(row, error_evidence(ModelyardError(Code.CANCELLED, "The eval was cancelled.")))
    return show(session, id)


async def run_pending(services: Services) -> None:
    while row := await services.database.read(lambda session: session.scalar(_UNFINISHED)):
        await _run(services, row)


async def _run(services: Services, row: EvalRunRow) -> None:
    """Run one eval until it ends or is cancelled, saving its progress meanwhile."""
    database, progress = services.database, (0.0, "")

    def on_progress(share: float, detail: str) -> None:
        nonlocal progress
        progress = share, detail

    async def evaluate() -> Evidence:
        try:
            release = await database.read(lambda session: records.find(session, row.release))
            subject = _DeployedSubject(services, release, row)
            subject.progress = on_progress
            return (await run_check("eval", subject, Checks(eval=row.config))).evidence
        except Exception as error:
            if not (known := as_known_error(error)):
                logger.exception("The eval of %s crashed.", row.release)
            message = f"The eval crashed: {type(error).__name__}."
            return error_evidence(known or ModelyardError(Code.INTERNAL, message))

    def save(session: Session, evidence: Evidence | None) -> bool:
        current = _find(session, row.id)
        if not current.finished:
            current.progress, current.detail = progress
        if evidence:
            _finish(current, evidence)
        return current.finished

    work = services.scheduler.run_preemptible(evaluate, lambda why: on_progress(progress[0], why))
    task = asyncio.create_task(work)
    try:
        while True:
            await asyncio.wait([task], timeout=_PROGRESS_SECONDS)
            result = task.result() if task.done() else None
            if await database.write(partial(save, evidence=result)):
                return
    finally:
        task.cancel()
        await asyncio.wait([task])  # Its cleanup must end before the next eval starts.


class _DeployedSubject(Subject):
    """A release that is already serving. It has no jobs, and only the eval check is run on it."""

    def __init__(self, services: Services, release: ReleaseRow, run: EvalRunRow) -> None:
        self.settings, self.cache, self.traffic = (
            services.settings,
            services.result_cache,
            services.traffic,
        )
        self.spec, self.inputs, self.overrides = release.spec, release.inputs, {}
        self.catalog = self._catalog = services.catalog.comparing_with(run.against, (-run.id, 0))
        self._router, self._ref = services.router, release.ref

    async def as_served_model(self) -> ServedModel:
        return await self._catalog.served(await self._router.route(self._ref, INTERNAL_CALLER))

    async def endpoint(self) -> Endpoint:
        return await (await self.as_served_model()).open()


def _find(session: Session, id: int) -> EvalRunRow:
    if not (row := session.get(EvalRunRow, id)):
        raise ModelyardError(Code.NOT_FOUND, f"There is no eval {id}.", "Start one.")
    return row


def _finish(row: EvalRunRow, evidence: Evidence) -> None:
    if not row.finished:
        row.finished, row.evidence, row.progress, row.detail = True, evidence, 1, ""
