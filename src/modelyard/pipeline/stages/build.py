"""The stages that build a release's artifact: fetch, package and store."""

import asyncio
from pathlib import Path

from modelyard.checks.subject import Cache
from modelyard.core.files import write_atomically
from modelyard.core.text import format_bytes
from modelyard.jobs.runner import JobRunner
from modelyard.jobs.specs import FetchJob, PackageAndStoreJob, PackagingJob, StoreJob
from modelyard.kinds import kind_of
from modelyard.pipeline import planning, transitions
from modelyard.pipeline.recorder import ReleaseRecorder
from modelyard.pipeline.stages.outcomes import Rewind, Skipped, StageOutcome
from modelyard.runtime.scheduler import Needs
from modelyard.schemas.artifact import Contents, Manifest
from modelyard.storage.tables.releases import ReleaseRow
from modelyard.targets.base import Environment

_ALREADY_STORED = Skipped("The artifact is already stored.")


def fetch_needs(release: ReleaseRow, environment: Environment) -> Needs:
    """Return needs that conflict only with another download of the same files."""
    downloads = (part.content for part in release.inputs.parts if part.origin == "hub")
    return Needs("none", keys=frozenset(downloads))


def job_needs(release: ReleaseRow, environment: Environment) -> Needs:
    if not environment.jobs_share_cores:
        return Needs("none")
    return Needs(memory_bytes=_packaging_job(release, environment).memory_bytes)


async def fetch(recorder: ReleaseRecorder, jobs: JobRunner, cache: Cache) -> StageOutcome:
    """Download the checkpoint and its original, and verify their checksums."""
    if await _stored_artifact(recorder.release, jobs, cache):
        return _ALREADY_STORED
    if not jobs.environment.shares_filesystem:
        return Skipped("Each job downloads what it needs.")
    inputs = recorder.release.inputs
    checkpoints = [inputs.checkpoint]
    if inputs.original and inputs.original != inputs.checkpoint:
        checkpoints.append(inputs.original)
    if inputs.draft:
        checkpoints.append(inputs.draft.checkpoint)
    result = await jobs.run(FetchJob(checkpoints=checkpoints), recorder.progress)
    if result.downloaded:
        return f"Downloaded {format_bytes(result.downloaded)}."
    return f"Checked {format_bytes(sum(f.bytes for part in inputs.parts for f in part.files))}."


async def package(recorder: ReleaseRecorder, jobs: JobRunner, cache: Cache) -> StageOutcome:
    """Quantize the checkpoint into the work folder."""
    release = recorder.release
    if await _stored_artifact(release, jobs, cache):
        return _ALREADY_STORED
    _contents_file(release, jobs).unlink(missing_ok=True)
    job = _packaging_job(release, jobs.environment)
    if jobs.environment.shares_filesystem:
        contents = await jobs.run(job, recorder.progress)
        write_atomically(_contents_file(release, jobs), contents.model_dump_json())
    else:  # The job's files end with it, so it must store them too.
        provenance = planning.provenance_of(release.inputs, _quant(release))
        both = PackageAndStoreJob(packaging=job, provenance=provenance)
        contents = await jobs.run(both, recorder.progress)
        await cache.put(planning.MANIFEST_CACHE, _recipe_key(release), contents)
    return f"{contents.quant}, {format_bytes(contents.bytes)}."


async def store(recorder: ReleaseRecorder, jobs: JobRunner, cache: Cache) -> StageOutcome:
    """Move the packaged files into the artifact store, and plan the release's first launch."""
    release, file = recorder.release, _contents_file(recorder.release, jobs)
    manifest = stored = await _stored_artifact(release, jobs, cache)
    if not manifest:
        if not file.exists():
            return Rewind("package", "The packaged files are gone.")
        contents = Contents.model_validate_json(file.read_bytes())
        provenance = planning.provenance_of(release.inputs, contents.quant)
        job = StoreJob(contents=contents, provenance=provenance)
        manifest = await jobs.run(job, recorder.progress)
        await cache.put(planning.MANIFEST_CACHE, _recipe_key(release), manifest)
    engine = planning.engine_to_plan_for(release.spec, release.inputs, jobs.environment.settings)
    request = planning.launch_request(release.spec, release.inputs, manifest)
    launch = await asyncio.to_thread(engine.plan, request)
    await recorder.apply(transitions.attach_artifact, manifest, launch)
    return _ALREADY_STORED if stored else manifest.digest[:19]


async def _stored_artifact(release: ReleaseRow, jobs: JobRunner, cache: Cache) -> Manifest | None:
    """Return the artifact that the same recipe gave before, if it is still in the store, whole."""
    cached = await cache.get(planning.MANIFEST_CACHE, _recipe_key(release), Manifest)
    if not cached:
        return None
    return cached if await asyncio.to_thread(jobs.store.is_usable, cached.digest) else None


def _packaging_job(release: ReleaseRow, environment: Environment) -> PackagingJob:
    inputs = release.inputs
    return kind_of(inputs).packaging_job(inputs, _quant(release), environment.settings)


def _contents_file(release: ReleaseRow, jobs: JobRunner) -> Path:
    """Return the file that is written once the packaged files are complete."""
    return jobs.work / f"contents-{_quant(release)}.json"


def _recipe_key(release: ReleaseRow) -> str:
    return planning.recipe_key(release.inputs, _quant(release))


def _quant(release: ReleaseRow) -> str:
    return planning.current_candidate(release.candidates).quant
