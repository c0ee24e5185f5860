"""The pipeline's real parts without its processes, to try many checkpoints quickly."""

import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

from modelyard.checks import fidelity
from modelyard.client.specs import make_spec
from modelyard.domain.artifact import Provenance, Recipe
from modelyard.domain.launch import Wishes
from modelyard.domain.progress import unreported
from modelyard.engines.registry import ENGINES
from modelyard.jobs import package, score, store
from modelyard.jobs.orders import Package, Place, Score, Store
from modelyard.packaging.sources import Sources
from modelyard.packaging.survey import survey
from modelyard.pipeline import planning
from modelyard.serving.fleet import Fleet
from modelyard.settings import Settings
from modelyard.storage.artifacts import ArtifactStore
from modelyard.targets.local import LocalTarget


def surveyed(source, folder, **keys):
    spec = make_spec({"source": source, **keys})
    return spec, survey(spec, Sources(ArtifactStore(folder), {}, is_admin=True))


class Packaged:
    def __init__(self, source, scratch, *, quantizer=None, **keys):
        root = Path(tempfile.mkdtemp(dir=scratch))
        self.store = ArtifactStore(root)
        self.spec, self.inputs = surveyed(source, root, **keys)
        if self.spec.engine == "vllm":
            self.inputs = self.inputs.model_copy(update={"for_vllm": True})
        self.place = Place(store=root, work=self.store.work_folder("test"))
        self.place.work.mkdir(parents=True)
        quant = self.inputs.ready_made or self.spec.quant or "f32"
        order = Package(inputs=self.inputs, quant=quant, quantizer=quantizer and str(quantizer))
        contents = package.run(order, self.place, unreported)
        origin = Provenance(
            source="test", commit=None, checkpoint="", recipe=Recipe(quant=quant, packager=0)
        )
        self.manifest = store.run(
            Store(contents=contents, provenance=origin), self.place, unreported
        )
        self.folder = self.store.folder(self.manifest.digest)
        self.file = self.folder / self.manifest.weights

    def launch(self, slots=None, engine="llamacpp", settings=None, **changes):
        settings = settings or Settings(memory_gb=8)
        spec = self.spec.model_copy(update={"slots": slots or self.spec.slots})
        planned = planning.first_launch(
            spec, self.inputs, self.manifest.bytes, settings, self.manifest
        )
        weights = self.store.opener(self.manifest)
        plain, *_ = ENGINES[engine](settings).launches(planned, weights, Wishes(slots))
        return plain.model_copy(update=changes)

    @asynccontextmanager
    async def served(self, launch=None, **settings):
        fleet = Fleet(settings := Settings(**settings), self.store, LocalTarget(settings))
        try:
            yield await fleet.endpoint(launch or self.launch(), self.spec.generation)
        finally:
            await fleet.close()

    async def reference(self, question, progress):
        return score.run(
            Score(original=self.inputs.original, question=question), self.place, progress
        )

    async def verified(self, max_kl=0.002, launch=None, **options):
        """The default limit is far under the product's, as suits weights that lost nothing."""
        async with self.served(launch) as endpoint:
            window = self.inputs.shape.sliding_window
            figures = await fidelity.measure(
                endpoint, self.reference, max_kl, unreported, sliding_window=window, **options
            )
        return fidelity.conclude(figures, max_kl)
