"""The ways in which a release's artifact could be run here."""

import asyncio

from modelyard.domain.artifact import Manifest
from modelyard.domain.launch import Launch
from modelyard.domain.race import Entrant
from modelyard.engines import ENGINES, engines_for
from modelyard.pipeline import planning
from modelyard.pipeline.run import Run


def planned(run: Run, manifest: Manifest) -> Launch:
    """On the engine that runs every artifact of its task. The others start from this."""
    release, memory = run.release, run.services.settings.memory_bytes
    fit = planning.fit(release.spec, release.inputs, manifest.bytes, memory)
    return Launch(
        artifact=manifest.digest,
        weights=manifest.weights,
        engine=engines_for(manifest.task)[-1],
        **fit._asdict(),
    )


async def on_engine(run: Run, engine: str) -> list[Launch]:
    """The plain one first."""
    manifest, _ = run.artifact()
    return await asyncio.to_thread(
        ENGINES[engine](run.services.settings).launches,
        planned(run, manifest),
        run.services.store.folder(manifest.digest),
        run.release.spec.slots,
    )


async def of_entrant(run: Run, entrant: Entrant) -> Launch:
    plain, *_ = await on_engine(run, entrant.engine)
    return plain.model_copy(update={"tuning": entrant.tuning})
