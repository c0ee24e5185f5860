"""Selects, starts and calls the one engine that a worker runs at a time."""

import asyncio
import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from modelyard.checks.engine_benchmark import best_time
from modelyard.core import machine
from modelyard.core.digest import digest_of
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.files import write_atomically
from modelyard.core.settings import Settings
from modelyard.engines.planning import LaunchRequest
from modelyard.engines.registry import ENGINES, engines_for, select_launches
from modelyard.packaging.formats import format_of
from modelyard.schemas.engine_benchmark import Workload
from modelyard.schemas.generation import Prepared, collect_replies
from modelyard.schemas.launch import AUTO_ENGINE, Launch
from modelyard.schemas.spec import Generation
from modelyard.schemas.tasks import ENCODING, GENERATING
from modelyard.schemas.workers import (
    STDERR_CHARACTERS,
    Assignment,
    ItemResult,
    SampledReply,
    WorkItem,
)
from modelyard.serving.background import in_background
from modelyard.serving.engine_endpoint import EngineEndpoint
from modelyard.serving.replica_manager import ReplicaManager
from modelyard.storage.artifacts import ArtifactStore
from modelyard.targets.local import LocalTarget

_SLOT_CHOICES = (8, 4, 2, 1)
_ENCODER_SLOTS = 32
_BENCHMARK_WORKLOAD = Workload(input_tokens=48, output_tokens=24, replies=8)


class WorkerEngine:
    launch: Launch | None = None

    def __init__(
        self,
        settings: Settings,
        store: ArtifactStore,
        socket_file: Path | None,
        requested_engine: str,
    ) -> None:
        settings = settings.model_copy(update={"target": "local"})
        self._settings, self._store, self._requested_engine = settings, store, requested_engine
        no_drain = settings.model_copy(update={"drain_seconds": 0})
        self._replica_manager = ReplicaManager(
            no_drain, store, LocalTarget(settings, socket_file=socket_file), socket_file
        )
        self._endpoint: EngineEndpoint | None = None
        self._generates = False
        self._stderr: list[str] = []

    @property
    def free_memory(self) -> int:
        """The memory that would be available with the current replica stopped."""
        own = self.launch.memory_bytes if self.launch else 0
        return min(machine.free_memory() + own, self._replica_manager.environment.capacity.memory)

    @property
    def formats(self) -> list[str]:
        """The formats that it can run. Naming one engine rules out other optional engines."""
        allowed = (
            engine(self._settings)
            for name, engine in ENGINES.items()
            if self._requested_engine in (AUTO_ENGINE, name) or not engine.is_optional
        )
        return sorted({each for e in allowed if e.is_installed() for each in e.formats})

    async def open(self, work: Assignment) -> Launch:
        """Start a replica for the assignment, unless the current one fits it."""
        current = self.launch and (self.launch.artifact, self.launch.context)
        if current != (work.manifest.digest, work.context):
            await self.stop()
            self._generates = work.manifest.task in GENERATING
            candidates = await asyncio.to_thread(self._candidates, work)
            await self._start(
                candidates[0] if len(candidates) == 1 else await self._fastest(candidates)
            )
        assert self.launch
        return self.launch

    async def run(self, item: WorkItem) -> ItemResult:
        """Run one item at background priority, which waits for a slot without a time limit."""
        return await in_background(lambda: self._run(item))

    def take_stderr(self) -> str:
        lines, self._stderr = self._stderr + self._log_lines(), []
        return "\n".join(lines)[-STDERR_CHARACTERS:]

    async def stop(self) -> None:
        self._stderr += self._log_lines()
        self.launch = self._endpoint = None
        await self._replica_manager.keep_only(())

    async def close(self) -> None:
        await self._replica_manager.close()

    async def _run(self, item: WorkItem) -> ItemResult:
        assert self.launch
        if not self._endpoint:
            tokens = sum(len(row.ids) for row in item.rows)
            return ItemResult(
                line=item.line,
                outputs=await self._replica_manager.pool(self.launch).predict(item.rows, tokens),
            )
        # A worker is not told whether the release allows speculation, and is seldom idle enough.
        options = replace(item.options, logprobs=0, every_token=True, speculative=False)
        replies = await collect_replies(self._endpoint.stream(Prepared(item.prompt), options))
        each = [
            SampledReply(ids=[t.id for t in r.tokens], logprobs=[t.logprob for t in r.tokens])
            for r in replies
        ]
        return ItemResult(line=item.line, replies=each)

    def _log_lines(self) -> list[str]:
        return [
            line for pool in self._replica_manager.pools.values() for line in pool.take_log_lines()
        ]

    def _candidates(self, work: Assignment) -> list[Launch]:
        """Return the launches to benchmark. They are untuned, as a worker cannot verify tuning."""
        manifest, free = work.manifest, self.free_memory
        if manifest.task not in (*GENERATING, *ENCODING):  # So a server cannot make it run code.
            raise ModelyardError(
                Code.UNSUPPORTED, f"A worker does not run the task {manifest.task}."
            )
        needs = {
            n: work.shape.replica_bytes(manifest.bytes, n * work.context, n) for n in _SLOT_CHOICES
        }
        slots = next((n for n in _SLOT_CHOICES if needs[n] <= free / 2), 1)
        request = LaunchRequest(
            shape=work.shape,
            weights_bytes=manifest.bytes,
            context=work.context,
            default_slots=slots if manifest.task in GENERATING else _ENCODER_SLOTS,
            artifact=manifest.digest,
            weights=manifest.weights,
        )
        format, weights = format_of(manifest).name, self._store.opener(manifest)
        engine = (
            self._requested_engine if self._requested_engine in engines_for(format) else AUTO_ENGINE
        )
        try:
            launches = select_launches(format, engine, request, weights, self._settings).untuned
        except ModelyardError:  # The worker's own choice of engine cannot run this artifact.
            launches = select_launches(
                format, AUTO_ENGINE, request, weights, self._settings
            ).untuned
        return [launch for launch in launches if launch.memory_bytes <= free] or launches[-1:]

    async def _fastest(self, candidates: list[Launch]) -> Launch:
        versions = [self._replica_manager.engine(launch).version() for launch in candidates]
        cache_file = (
            self._store.root
            / "races"
            / digest_of(candidates[0].artifact, versions, machine.hardware())
        )
        with suppress(OSError, StopIteration):
            return next(launch for launch in candidates if launch.engine == cache_file.read_text())
        times = dict.fromkeys(candidates, math.inf)
        for launch in candidates:
            try:
                await self._start(launch)
                assert self._endpoint
                times[launch] = (
                    await best_time(self._endpoint, _BENCHMARK_WORKLOAD, None) or math.inf
                )
            except ModelyardError as error:
                self._stderr.append(f"{launch.engine}: {error.message}")
        if math.inf not in times.values():  # A failure may be transient, so do not cache it.
            write_atomically(cache_file, min(candidates, key=times.__getitem__).engine)
        return min(candidates, key=times.__getitem__)

    async def _start(self, launch: Launch) -> None:
        if launch != self.launch:
            await self.stop()
            await self._replica_manager.pool(launch).ready()
            if self._generates:
                self._endpoint = await self._replica_manager.endpoint(launch, Generation())
            self.launch = launch
