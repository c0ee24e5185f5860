"""Keeps an accepted baseline's artifact in the home, so that a later run can time it again.

Pairing hides whatever slows both replicas alike. So the baseline runs only where it would run
exactly as it did when it was accepted, and where the subject is not the very same thing.
"""

import asyncio
import shutil
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import datetime
from importlib import metadata
from pathlib import Path

from pydantic import BaseModel

from modelyard.checks.base import Skip
from modelyard.checks.subject import Subject
from modelyard.core.digest import digest_of
from modelyard.core.errors import ModelyardError
from modelyard.core.files import link_or_copy, write_atomically
from modelyard.core.settings import Settings
from modelyard.engines.registry import ENGINES
from modelyard.regression import baselines
from modelyard.regression.subject import StandaloneSubject
from modelyard.schemas.checkpoint import Inputs
from modelyard.schemas.launch import Launch
from modelyard.schemas.spec import Spec
from modelyard.storage.artifacts import ArtifactStore, damaged_error
from modelyard.targets.local import replica_environment

_RECORD = "baseline.json"
# The prefixes of the variables that tune the engines and their libraries.
_TUNING_VARIABLES = (
    *("CUDA_", "DNNL_", "GGML_", "GOMP_", "KMP_", "LD_", "MALLOC_", "MKL_", "OMP_"),
    *("ONEDNN_", "ORT_", "OV_", "PYTORCH_", "TBB_", "TORCH_", "VLLM_"),
)


class KeptBaseline(BaseModel):
    """How the accepted artifact was served, and on what."""

    spec: Spec
    inputs: Inputs
    launch: Launch
    runtime: dict[str, str]


def folder_for(home: Path, suite: str, case: str, accepted_at: datetime) -> Path:
    """Return the baseline's folder. It is outside the artifact store, so `gc` leaves it alone."""
    return home / "baselines" / suite / case / f"{accepted_at:%Y%m%d-%H%M%S-%f}"


def keep(subject: StandaloneSubject, folder: Path) -> None:
    """Put the subject's artifact in `folder`, as hard links where the disk allows."""
    source, launch = subject.jobs.store, subject.launch
    if not (manifest := source.manifest(launch.artifact)):
        raise damaged_error(source.location(launch.artifact))
    shutil.rmtree(folder, ignore_errors=True)  # An earlier try may have left it.
    (staging := folder / "staging").mkdir(parents=True)
    files = source.fetch(launch.artifact)
    for file in manifest.files:
        link_or_copy(files / file.name, staging / file.name)
    ArtifactStore(folder).adopt(staging, manifest)
    runtime = _runtime(launch, subject.settings)
    kept = KeptBaseline(spec=subject.spec, inputs=subject.inputs, launch=launch, runtime=runtime)
    write_atomically(folder / _RECORD, kept.model_dump_json())


def prune(folder: Path, *, is_accepted: bool) -> None:
    """Remove the case's earlier baselines if this one is accepted, and otherwise this one."""
    for each in folder.parent.glob("*"):
        if (each != folder) == is_accepted:
            shutil.rmtree(each, ignore_errors=True)


@asynccontextmanager
async def open_beside(subject: StandaloneSubject, folder: Path) -> AsyncIterator[Subject | Skip]:
    """Yield the baseline on a ready replica of its own, or the reason that it is not started."""
    async with AsyncExitStack() as stack:
        try:
            opened = await _start(subject, folder, stack)
        except ModelyardError as error:
            await stack.aclose()
            opened = Skip(f"the baseline's replica cannot start ({error.message:.200})")
        yield opened


async def _start(subject: StandaloneSubject, folder: Path, stack: AsyncExitStack) -> Subject | Skip:
    try:
        kept = KeptBaseline.model_validate_json((folder / _RECORD).read_bytes())
    except (OSError, ValueError):
        return Skip("this home does not have the baseline's artifact, which --accept keeps")
    store = ArtifactStore(folder)
    if reason := await asyncio.to_thread(_obstacle, subject, kept, store):
        return Skip(reason)
    await subject.endpoint()  # Its memory must be in use before the rest is counted.
    if not subject.replica_manager.environment.can_start_now(kept.launch):
        return Skip("a second replica does not fit in memory")
    built, progress, log = (kept.inputs, kept.launch), subject.progress, subject.jobs.log
    progress(0, "starting the baseline's replica")
    baseline = await stack.enter_async_context(
        StandaloneSubject.open(
            kept.spec, subject.settings, store, folder / "work", progress, log, built=built
        )
    )
    await baseline.endpoint()
    return baseline


def _obstacle(subject: StandaloneSubject, kept: KeptBaseline, store: ArtifactStore) -> str | None:
    """Return why pairing would be blind or impossible, if it would."""
    if kept.launch.engine not in ENGINES:
        return f"the baseline's engine, {kept.launch.engine}, is gone"
    before, now = kept.runtime, _runtime(kept.launch, subject.settings)
    if changed := [name for name in now | before if before.get(name) != now.get(name)]:
        more = f" and {len(changed) - 3} more" if changed[3:] else ""
        return f"pairing would hide the change in {', '.join(changed[:3])}{more}"
    if _served(kept.launch, kept.spec) == _served(subject.launch, subject.spec):
        return "the artifact, launch and software are unchanged"
    if kept.launch.gpus and subject.launch.gpus:
        return "a second replica is not started on the GPUs"
    if not store.is_usable(kept.launch.artifact):
        return "the baseline's artifact is missing or damaged"
    return None


def _served(launch: Launch, spec: Spec) -> object:
    return launch.model_dump(exclude={"owner", "memory_bytes"}), spec.generation


def _runtime(launch: Launch, settings: Settings) -> dict[str, str]:
    """Describe everything but the artifact that is known to bear on the launch's speed."""
    engine = ENGINES[launch.engine](settings)
    variables = replica_environment().items()
    command = engine.command(launch, Path())
    return (
        {"engine's version": engine.version(), "engine's command": digest_of(command)}
        | baselines.facts()
        | {str(each.name): str(each.version) for each in metadata.distributions()}
        | {name: digest_of(text) for name, text in variables if name.startswith(_TUNING_VARIABLES)}
    )
