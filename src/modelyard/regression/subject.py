"""A model on jobs and replicas of a command's own, with no server and no database."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from modelyard.checks.catalog import Catalog
from modelyard.checks.subject import Subject
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.names import base_url
from modelyard.core.progress import Progress
from modelyard.core.settings import Settings
from modelyard.engines.registry import select_launches
from modelyard.jobs.runner import JobRunner
from modelyard.jobs.specs import StoreJob
from modelyard.kinds import inspect_source, kind_of
from modelyard.packaging.inspection import SubmittedSource
from modelyard.packaging.sources import Sources
from modelyard.pipeline import planning
from modelyard.pipeline.calibration import with_calibration
from modelyard.schemas.checkpoint import Checkpoint, Inputs
from modelyard.schemas.engine_benchmark import engine_label
from modelyard.schemas.evals import EvalFile
from modelyard.schemas.launch import Launch
from modelyard.schemas.quant import AUTO
from modelyard.schemas.spec import Spec
from modelyard.schemas.tasks import CUSTOM
from modelyard.serving.endpoint import Endpoint
from modelyard.serving.judge import BuiltInJudge
from modelyard.serving.replica_manager import ReplicaManager
from modelyard.serving.traffic import Traffic
from modelyard.storage.artifacts import ArtifactStore
from modelyard.targets.local import LocalTarget


class _ReadOnceCatalog(Catalog):
    """Reads each eval file once, so that the cases that were validated are those that run."""

    def __init__(self) -> None:
        self._files: dict[str, EvalFile] = {}

    async def eval_file(self, name: str) -> EvalFile:
        if name not in self._files:
            self._files[name] = await super().eval_file(name)
        return self._files[name]


class StandaloneSubject(Subject):
    launch: Launch

    def __init__(
        self, spec: Spec, replica_manager: ReplicaManager, jobs: JobRunner, progress: Progress
    ) -> None:
        self.spec, self.checks, self.jobs, self.progress = spec, spec.checks, jobs, progress
        self.replica_manager, self.settings = replica_manager, replica_manager.settings
        self.built_in_judge, self.traffic = BuiltInJudge(replica_manager), Traffic()
        self.catalog = _ReadOnceCatalog()
        self._sources = Sources(jobs.store, {}, is_admin=True)
        self._original = SubmittedSource(spec, self._sources)
        self._endpoint: Endpoint | None = None

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        spec: Spec,
        settings: Settings,
        store: ArtifactStore,
        work: Path,
        progress: Progress,
        log: Callable[[str], None] = lambda line: None,
        *,
        built: tuple[Inputs, Launch] | None = None,
    ) -> AsyncIterator[Self]:
        """Build the spec's artifact unless it is already `built`. Replicas stop on exit."""
        settings = settings.model_copy(update={"target": "local"})
        manager = ReplicaManager(settings, store, LocalTarget(settings, echo=log))
        try:
            jobs = JobRunner(manager.environment, manager.target, store, work, log)
            subject = cls(spec, manager, jobs, progress)
            subject.inputs, subject.launch = built or await subject._build()
            kind = kind_of(subject.inputs)
            subject.overrides = kind.standalone_checks
            if kind.runs_replicas:
                subject.process = _ReplicaProcess(manager, subject.launch)
            yield subject
        finally:
            await manager.close()

    async def endpoint(self) -> Endpoint:
        if not self._endpoint:
            kind = kind_of(self.inputs)
            opened = await kind.open("", self.spec, self.launch, self.replica_manager, None)
            self._endpoint = await kind.wait_until_ready(opened, self.jobs.log)
        return self._endpoint

    async def original(self) -> Checkpoint:
        original = self.inputs.original or await asyncio.to_thread(self._original.pin_original)
        assert original
        return original

    def facts(self) -> dict[str, str]:
        """Return what a suite reports about the model, so that it can say what has changed."""
        source, launch = self.spec.source, self.launch
        if not self.process:
            return {"server": base_url(source), "model": launch.weights}
        return {
            "source": Path(source).name if Path(source).is_absolute() else source,
            "artifact": launch.artifact[:19],
            "engine": engine_label(launch.engine, launch.tuning),
            "engine's version": self.replica_manager.engine(launch).version(),
            "launch": f"{launch.slots} slots of {launch.context} tokens",
        }

    async def _build(self) -> tuple[Inputs, Launch]:
        """Take the first engine that can run the artifact. A benchmark could vary between runs."""
        spec, settings = self.spec, self.settings
        inputs = await asyncio.to_thread(inspect_source, spec, self._sources, settings)
        if launch := kind_of(inputs).fixed_launch(spec):
            return inputs, launch
        if inputs.task in CUSTOM or spec.quant == AUTO or spec.generation.best_of > 1:
            message = "A case's source is a model with one quant, and no best_of."
            raise ModelyardError(Code.UNSUPPORTED, message, "For an ONNX file, use `onnx`.")
        inputs = with_calibration(spec, spec.checks.fidelity, inputs, self.jobs.environment)
        (quant,) = planning.quants_to_try(spec, inputs)
        packaging = kind_of(inputs).packaging_job(inputs, quant, settings)
        contents = await self.jobs.run(packaging, self.progress)
        storing = StoreJob(contents=contents, provenance=planning.provenance_of(inputs, quant))
        manifest = await self.jobs.run(storing, self.progress)
        request = planning.launch_request(spec, inputs, manifest)
        weights = self.jobs.store.opener(manifest)
        selection = select_launches(inputs.format, spec.engine, request, weights, settings)
        return inputs, selection.untuned[0]


def with_api_key(settings: Settings, spec: Spec, key: str | None) -> Settings:
    """Return settings under which `key`, if there is one, is sent to the spec's URL."""
    if not key:
        return settings
    return settings.model_copy(update={"outside_keys": {base_url(spec.source): key}})


@dataclass
class _ReplicaProcess:
    replica_manager: ReplicaManager
    launch: Launch

    @property
    def runs_on_cpu(self) -> bool:
        return not self.launch.device

    async def start(self) -> None:
        await self.replica_manager.pool(self.launch).ready()

    async def stop(self) -> None:
        await self.replica_manager.keep_only(())

    def peak_memory(self) -> int:
        """The replica is the largest child process, once the jobs have ended."""
        return max(map(_peak_memory_of, psutil.Process().children(recursive=True)))


def _peak_memory_of(process: psutil.Process) -> int:
    """Only Linux records another process's peak, so elsewhere this is its current memory."""
    with suppress(OSError):
        if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            return 1024 * int(peak[1])
    return int(process.memory_info().rss)
