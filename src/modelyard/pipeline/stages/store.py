"""Store: put the artifact in the store, and settle how it will be launched."""

from modelyard.domain.artifact import Contents, Manifest, Provenance
from modelyard.domain.launch import Launch
from modelyard.engines import DEFAULT_ENGINE
from modelyard.jobs.orders import Store
from modelyard.pipeline import planning
from modelyard.pipeline.candidates import recipe_for
from modelyard.pipeline.run import Rewind, Run, Skipped
from modelyard.pipeline.stages.package import contents_file, recipe_key, stored_artifact


async def store(run: Run) -> str | Skipped:
    known = await stored_artifact(run)
    manifest = known or await _publish(run)
    spec, memory = run.release.spec, run.services.settings.memory_bytes
    launch = Launch(
        artifact=manifest.digest,
        weights=manifest.weights,
        engine=DEFAULT_ENGINE if spec.engine == "auto" else spec.engine,
        **planning.fit(spec, run.release.inputs.shape, manifest.bytes, memory)._asdict(),
    )
    await run.set(manifest=manifest, launch=launch, needs_replica=False)
    return Skipped("The artifact is already stored.") if known else manifest.digest[:19]


async def _publish(run: Run) -> Manifest:
    if not contents_file(run).exists():
        raise Rewind("package", "The packaged files are gone.")
    contents = Contents.model_validate_json(contents_file(run).read_bytes())
    checkpoint = run.release.inputs.checkpoint
    provenance = Provenance(
        source=checkpoint.location,
        commit=checkpoint.commit,
        base=checkpoint.base.location if checkpoint.base else None,
        base_commit=checkpoint.base.commit if checkpoint.base else None,
        checkpoint=checkpoint.content,
        recipe=recipe_for(contents.quant),
    )
    manifest = await run.job(Store(contents=contents, provenance=provenance))
    await run.remember(recipe_key(run), manifest)
    return manifest
