"""Measures how far the server's own engine is from the reference model, once for each artifact.

This happens before workers get any of the artifact's units. It sets the limits for their audits,
and shows that the reference model can load the artifact.
"""

import asyncio
from functools import partial

from sqlalchemy import ColumnElement, or_, select, update
from sqlalchemy.orm import Session

from modelyard.batches.answering import vocabulary_at
from modelyard.checks.fidelity.sampling import draw_short
from modelyard.checks.prompts import short_prompts
from modelyard.core.digest import digest_of
from modelyard.core.errors import ModelyardError
from modelyard.core.progress import Meter, ignore_progress
from modelyard.engines.vocabulary import Vocabulary
from modelyard.jobs.runner import JobRunner
from modelyard.jobs.specs import AuditJob
from modelyard.pipeline.services import Services
from modelyard.schemas.audit import METHOD_VERSION, Agreement, AuditSample, Calibration
from modelyard.schemas.generation import Options
from modelyard.schemas.keys import INTERNAL_CALLER
from modelyard.schemas.spec import Generation
from modelyard.schemas.workers import SampledReply
from modelyard.serving.encoder import EncoderEndpoint
from modelyard.serving.engine_endpoint import EngineEndpoint
from modelyard.storage.tables.batches import BatchRow, UnitRow
from modelyard.storage.tables.releases import ReleaseRow

_CACHE_NAME = "Calibration"
_CALIBRATION_TOKENS = 1024
_MAX_NOISE = 0.03
_CALIBRATING_NOTE = "Workers are waiting for the server to calibrate audits for this artifact."


async def calibrate(services: Services) -> None:
    """Decide, for every unit that is still undecided, whether workers may take it."""
    query = select(ReleaseRow).join(UnitRow).join(UnitRow.batch)
    query = query.where(UnitRow.portable.is_(None), BatchRow.status == "in_progress").limit(1)
    while release := await services.database.read(lambda session: session.scalar(query)):
        await services.database.write(partial(_set_note, release=release, note=_CALIBRATING_NOTE))
        result = await calibration_of(services, release)
        await services.database.write(partial(_apply, release=release, result=result))


async def calibration_of(services: Services, release: ReleaseRow) -> Calibration:
    assert release.manifest
    key = digest_of(METHOD_VERSION, release.manifest.digest)
    if cached := await services.result_cache.get(_CACHE_NAME, key, Calibration):
        return cached
    try:
        result = await services.scheduler.run_preemptible(partial(_measure, services, release))
    except ModelyardError as error:
        return Calibration(problem=str(error))
    await services.result_cache.put(_CACHE_NAME, key, result)
    return result


async def vocabulary_of(services: Services, release: ReleaseRow) -> Vocabulary:
    assert release.manifest
    folder = await services.replica_manager.metadata_folder(release.manifest.digest)
    return await asyncio.to_thread(vocabulary_at, folder, release.inputs.shape.vocabulary)


async def audit(
    services: Services, release: ReleaseRow, noise: float, attempts: list[list[AuditSample]]
) -> list[Agreement]:
    """Score each attempt's replies with the reference model, in one job."""
    assert release.manifest
    job = AuditJob(
        manifest=release.manifest, original=release.inputs.original, noise=noise, attempts=attempts
    )
    try:
        work = services.store.work_folder("batches")
        jobs = JobRunner(services.environment, services.target, services.store, work)
        return (await jobs.run(job, ignore_progress)).each
    finally:
        await asyncio.to_thread(services.store.remove_work, "batches")


async def _measure(services: Services, release: ReleaseRow) -> Calibration:
    served = await services.router.open(await services.router.route(release.ref, INTERNAL_CALLER))
    if isinstance(served, EncoderEndpoint):
        (row,) = (await served.prepare_inputs(["a"])).rows
        (output,) = await served.run([row])
        return Calibration(
            outputs=len(output) // (len(row.ids) if release.task == "entities" else 1)
        )
    if not isinstance(served, EngineEndpoint):
        return Calibration(problem=f"Workers do not run the task {release.task}.")
    try:
        await vocabulary_of(services, release)
    except ValueError as error:
        return Calibration(problem=f"The server cannot detokenize its output: {error!s:.200}")
    endpoint = served.with_settings(Generation())
    draws = await draw_short(
        endpoint, short_prompts(endpoint), 0, _CALIBRATION_TOKENS, Meter(ignore_progress, 1)
    )
    samples = [
        AuditSample(
            prompt=d.sample.prompt,
            options=Options(),
            reply=SampledReply(ids=d.sample.reply, logprobs=d.logprobs),
        )
        for d in draws
    ]
    (result,) = await audit(services, release, 0, [samples])
    if (noise := result.disagreement / max(result.tokens, 1)) > _MAX_NOISE or not result.tokens:
        return Calibration(
            problem=f"Its replica differs from the reference model by {noise:.2g} per token."
        )
    return Calibration(noise=noise)


def _apply(session: Session, release: ReleaseRow, result: Calibration) -> None:
    note = f"Work on {release.ref} cannot be audited, so it stays on the server. {result.problem}"
    _set_note(session, release, note if result.problem else None)
    session.execute(
        update(UnitRow).where(*_undecided_units(release)).values(portable=not result.problem)
    )


def _set_note(session: Session, release: ReleaseRow, note: str | None) -> None:
    """Set the note of each batch that waits for this release, unless it has a different note."""
    is_affected = BatchRow.id.in_(select(UnitRow.batch_id).where(*_undecided_units(release)))
    has_no_other_note = or_(BatchRow.note.is_(None), BatchRow.note == _CALIBRATING_NOTE)
    session.execute(update(BatchRow).where(is_affected, has_no_other_note).values(note=note))


def _undecided_units(release: ReleaseRow) -> tuple[ColumnElement[bool], ...]:
    return UnitRow.release_id == release.id, UnitRow.portable.is_(None)
