"""Package: quantize the checkpoint into the work folder."""

from pathlib import Path

from modelyard.domain.artifact import Manifest, Provenance
from modelyard.domain.checkpoint import Inputs
from modelyard.domain.text import size
from modelyard.files import write_atomically
from modelyard.jobs.orders import Adopt, Export, Make, Package
from modelyard.packaging.gguf.requantize import find_quantizer
from modelyard.pipeline import candidates
from modelyard.pipeline.run import Run, Skipped
from modelyard.settings import Settings


async def package(run: Run) -> str | Skipped:
    if await stored_artifact(run):
        return Skipped("The artifact is already stored.")
    contents_file(run).unlink(missing_ok=True)
    inputs, settings = run.release.inputs, run.services.settings
    order = order_for(inputs, quant := candidates.current(run.release.candidates).quant, settings)
    if settings.is_local:
        contents = await run.job(order)
        write_atomically(contents_file(run), contents.model_dump_json())
    else:  # its files go with its pod, so it stores them too
        contents = await run.job(Make(packaging=order, provenance=provenance_of(inputs, quant)))
        await run.remember(recipe_key(run), contents)
    return f"{contents.quant}, {size(contents.bytes)}."


def provenance_of(inputs: Inputs, quant: str) -> Provenance:
    checkpoint = inputs.checkpoint
    return Provenance(
        source=checkpoint.location,
        commit=checkpoint.commit,
        base=checkpoint.base.location if checkpoint.base else None,
        base_commit=checkpoint.base.commit if checkpoint.base else None,
        checkpoint=checkpoint.content,
        recipe=candidates.recipe_for(quant),
    )


def order_for(inputs: Inputs, quant: str, settings: Settings) -> Package | Export | Adopt:
    if inputs.encoding:
        return Export(checkpoint=inputs.checkpoint, encoding=inputs.encoding, quant=quant)
    if inputs.task:
        return Adopt(checkpoint=inputs.checkpoint, samples=inputs.samples)
    return Package(inputs=inputs, quant=quant, quantizer=find_quantizer(settings.tools))


def contents_file(run: Run) -> Path:
    """There only once the packaged files are whole."""
    return run.work / f"contents-{candidates.current(run.release.candidates).quant}.json"


def recipe_key(run: Run) -> str:
    return candidates.recipe_key(
        run.release.inputs, candidates.current(run.release.candidates).quant
    )


async def stored_artifact(run: Run) -> Manifest | None:
    store, key = run.services.store, recipe_key(run)
    return await run.services.database.read(lambda s: candidates.find_stored(s, store, key))
