"""Jobs and replicas of a command's own, with no server and no database."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from pydantic import BaseModel

from modelyard.checks import fidelity
from modelyard.checks.transcribed import Transcribed
from modelyard.domain.artifact import Provenance
from modelyard.domain.checkpoint import Checkpoint, Inputs
from modelyard.domain.checks import DEFAULT_MAX_KL, FidelityCheck
from modelyard.domain.errors import Code, ModelyardError
from modelyard.domain.evidence import Evidence
from modelyard.domain.launch import Launch, Wishes
from modelyard.domain.progress import Progress
from modelyard.domain.spec import Spec
from modelyard.engines.registry import ENGINES, engines_for
from modelyard.jobs.orders import PACKAGED, FetchTokenizer, Order, Score, Store
from modelyard.packaging.sources import Sources
from modelyard.packaging.survey import survey, survey_original
from modelyard.pipeline import candidates, planning
from modelyard.pipeline.formats import with_format
from modelyard.pipeline.job import run_job
from modelyard.pipeline.stages.package import order_for
from modelyard.serving.fleet import Fleet
from modelyard.serving.outside import Outside
from modelyard.serving.text_model import TextModel
from modelyard.settings import Settings
from modelyard.storage.artifacts import ArtifactStore
from modelyard.targets.local import LocalTarget

M = TypeVar("M", bound=BaseModel)


@dataclass(frozen=True)
class Workshop:
    settings: Settings
    store: ArtifactStore
    target: LocalTarget
    fleet: Fleet
    work: Path
    progress: Progress
    log: Callable[[str], None]

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        settings: Settings,
        store: ArtifactStore,
        work: Path,
        progress: Progress,
        log: Callable[[str], None],
    ) -> AsyncIterator[Self]:
        settings = settings.model_copy(update={"target": "local"})
        fleet = Fleet(settings, store, target := LocalTarget(settings, echo=log))
        try:
            yield cls(settings, store, target, fleet, work, progress, log)
        finally:
            await fleet.close()

    async def job(self, order: Order[M], progress: Progress | None = None) -> M:
        return await run_job(self, self.work, order, progress or self.progress, self.log)

    async def package(self, spec: Spec) -> tuple[Inputs, Launch]:
        """With no race, so each night has one engine: the spec's, or the first that can run it."""
        inputs = with_format(
            spec, await asyncio.to_thread(survey, spec, self._sources), self.settings
        )
        if inputs.task in ("flow", "tensor") or spec.quant == "auto" or spec.generation.best_of > 1:
            message = "A case's source is a model with one quant, and no best_of."
            raise ModelyardError(Code.UNSUPPORTED, message, "For an ONNX file, use `onnx`.")
        (quant,) = candidates.quants_for(spec, inputs)
        contents = await self.job(order_for(inputs, quant, self.settings))
        origin = Provenance(
            source=spec.source, commit=None, checkpoint="", recipe=candidates.recipe_for(quant)
        )
        manifest = await self.job(Store(contents=contents, provenance=origin))
        engines = engines_for(manifest.task, inputs.for_vllm)
        *others, last = engines if spec.engine == "auto" else [spec.engine]
        planned = planning.first_launch(spec, inputs, manifest.bytes, self.settings, manifest)

        def plain(engine: str) -> Launch:
            weights = self.store.opener(manifest)
            wishes = Wishes(spec.slots, spec.gpus)
            return ENGINES[engine](self.settings).launches(planned, weights, wishes)[0]

        for engine in others if not self.settings.llama_server else ():
            with suppress(ModelyardError):
                return inputs, plain(engine)
        return inputs, plain(last)

    async def divergence(
        self,
        model: TextModel,
        original: Checkpoint,
        check: FidelityCheck,
        window: int | None = None,
    ) -> Evidence:
        max_kl = check.max_kl or DEFAULT_MAX_KL
        figures = await fidelity.measure(
            model,
            lambda question, progress: self.job(
                Score(original=original, question=question), progress
            ),
            max_kl,
            self.progress,
            prompts=check.prompts,
            sliding_window=window,
        )
        if isinstance(model, Transcribed):
            figures.problems += model.misread[:1]
            unsure = "The server takes no top_k or min_p, so any filter of its own stayed on."
            figures.warnings += [unsure] * ("top_k" in model.manners.refused)
        return fidelity.conclude(figures, max_kl)

    async def divergence_at(self, outside: Outside, spec: Spec, check: FidelityCheck) -> Evidence:
        assert spec.original
        original = await asyncio.to_thread(survey_original, spec.original, spec, self._sources)
        await self.job(FetchTokenizer(checkpoint=original))
        model = await asyncio.to_thread(Transcribed.of, outside, self.work / PACKAGED)
        return await self.divergence(model, original, check)

    @property
    def _sources(self) -> Sources:
        return Sources(self.store, {}, is_admin=True)
