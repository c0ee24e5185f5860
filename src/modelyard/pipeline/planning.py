"""Planning a release: the quantizations that it will try, and whether each can work here."""

from dataclasses import replace
from functools import partial

from sqlalchemy.orm import Session

from modelyard.core import machine
from modelyard.core.digest import digest_of
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.settings import Settings
from modelyard.core.text import format_bytes
from modelyard.engines.base import Engine
from modelyard.engines.planning import LaunchRequest
from modelyard.engines.registry import DRAFTING_ENGINE, default_engine
from modelyard.kinds import kind_of
from modelyard.kinds.base import overrides_of
from modelyard.packaging import PACKAGER_VERSION
from modelyard.packaging.formats import FORMATS
from modelyard.packaging.gguf.requantize import find_quantizer, missing_quantizer
from modelyard.packaging.sources.downloads import cache_folder
from modelyard.packaging.sources.view import bytes_to_download
from modelyard.pipeline import memory_claims
from modelyard.schemas.artifact import Manifest, Provenance, Recipe
from modelyard.schemas.calibration import MIXED_QUANTS
from modelyard.schemas.checkpoint import Candidate, Inputs
from modelyard.schemas.layout import is_weights
from modelyard.schemas.quant import AUTO
from modelyard.schemas.spec import Spec
from modelyard.serving.replica_manager import ReplicaManager
from modelyard.storage import result_cache
from modelyard.storage.artifacts import ArtifactStore
from modelyard.storage.database import Database

MANIFEST_CACHE = "Manifest"


def plan_candidates(
    database: Database, spec: Spec, inputs: Inputs, replica_manager: ReplicaManager
) -> list[Candidate]:
    """Return the quantizations to try, with those that cannot work marked. Raise if none can.

    This blocks on the store and on engines' programs, so call it outside any transaction.
    """
    store, candidates, errors = replica_manager.store, [], []
    for quant in quants_to_try(spec, inputs):
        candidate = Candidate(quant=quant, bytes=artifact_bytes(inputs, quant))
        key = recipe_key(inputs, quant)
        cached = database.read_now(
            partial(result_cache.get, name=MANIFEST_CACHE, key=key, model=Manifest)
        )
        try:
            _require_quant(spec, inputs, quant, replica_manager.settings)
            stored = cached if cached and store.manifest(cached.digest) else None
            _require_memory(database, replica_manager, spec, inputs, stored or candidate.bytes)
            if not stored:
                _require_quantizer(inputs, quant, replica_manager.settings)
            if not stored and replica_manager.environment.shares_filesystem:
                _require_disk(inputs, quant, store)
        except ModelyardError as error:
            errors.append(error)
            candidate = candidate.model_copy(update={"outcome": "skipped", "reason": error.message})
        candidates.append(candidate)
    if len(errors) == len(candidates):
        raise next((error for error in errors if not error.is_a(Code.TOOL_MISSING)), errors[0])
    return candidates


def quants_to_try(spec: Spec, inputs: Inputs) -> list[str]:
    """Return one quantization, or those that `auto` chooses from, smallest first."""
    format = FORMATS[inputs.format]
    if spec.quant != AUTO:
        return [inputs.ready_made or spec.quant or format.default_quant]
    if not spec.checks.fidelity.enabled:
        raise ModelyardError(
            Code.INVALID_SPEC,
            "quant = auto chooses by the fidelity check, which is turned off.",
            "Name a quant, or turn the check on.",
        )
    if inputs.calibration:  # The OpenVINO engine reads all of these, and no K-quant.
        smallest = MIXED_QUANTS if inputs.calibration.method == "gptq" else ("q4_0", "q5_0")
        return [*smallest, "q8_0", "bf16"]
    return sorted(format.auto_quants, key=lambda quant: artifact_bytes(inputs, quant))


def current_candidate(candidates: list[Candidate]) -> Candidate:
    """Return the one that is being tried or has passed, or the last if all have failed."""
    possible = [candidate for candidate in candidates if candidate.outcome != "skipped"]
    return next((each for each in possible if each.outcome != "failed"), possible[-1])


def artifact_bytes(inputs: Inputs, quant: str) -> int:
    """Estimate the size of the packaged weights."""
    if inputs.ready_made:
        return sum(file.bytes for file in inputs.checkpoint.files if is_weights(file.name))
    return FORMATS[inputs.format].estimate_bytes(inputs.shape, quant)


def recipe_key(inputs: Inputs, quant: str) -> str:
    """Return a digest of all that determines an artifact."""
    # A GGUF file takes its tokenizer from its original.
    is_gguf_file = inputs.checkpoint.form == "gguf"
    original = inputs.original.content if is_gguf_file and inputs.original else None
    recipe = Recipe(quant=quant, packager=PACKAGER_VERSION), *FORMATS[inputs.format].cache_key
    # Artifacts of the first revision were stored under a key without their encoding.
    encoding = [inputs.encoding] if inputs.encoding and inputs.encoding.revision else []
    draft = [{"draft": inputs.draft.checkpoint.content}] if inputs.draft else []
    calibration = [plan] if (plan := inputs.calibration_for(quant)) else []
    extras = *inputs.samples, *encoding, *draft, *calibration
    return digest_of(inputs.checkpoint.content, original, *recipe, *extras)


def provenance_of(inputs: Inputs, quant: str) -> Provenance:
    checkpoint, base = inputs.checkpoint, inputs.checkpoint.base
    return Provenance(
        source=checkpoint.location,
        commit=checkpoint.commit,
        base=base.location if base else None,
        base_commit=base.commit if base else None,
        checkpoint=checkpoint.content,
        recipe=Recipe(quant=quant, packager=PACKAGER_VERSION),
    )


def engine_to_plan_for(spec: Spec, inputs: Inputs, settings: Settings) -> Engine:
    return default_engine(inputs.format, DRAFTING_ENGINE if inputs.draft else spec.engine, settings)


def launch_request(spec: Spec, inputs: Inputs, artifact: Manifest | int) -> LaunchRequest:
    """Return the request to serve an artifact, or one that is known only by its estimated size."""
    if isinstance(artifact, int):
        return kind_of(inputs).launch_request(spec, inputs, artifact)
    request = kind_of(inputs).launch_request(spec, inputs, artifact.bytes)
    return replace(request, artifact=artifact.digest, weights=artifact.weights)


def _require_quant(spec: Spec, inputs: Inputs, quant: str, settings: Settings) -> None:
    if not inputs.ready_made:
        FORMATS[inputs.format].require_writable(inputs.shape, quant)
    elif inputs.format == "gguf":  # Its tensors' types have been checked, and they are what counts.
        return
    engine_to_plan_for(spec, inputs, settings).require_quant(quant, overrides_of(spec))


def _require_memory(
    database: Database,
    replica_manager: ReplicaManager,
    spec: Spec,
    inputs: Inputs,
    artifact: Manifest | int,
) -> None:
    request = launch_request(spec, inputs, artifact)
    engine = engine_to_plan_for(spec, inputs, replica_manager.settings)
    launch = engine.place(engine.plan(request), request.overrides)

    def require_fit(session: Session) -> None:
        others = memory_claims.claimed_by_others(session, None)
        may_share_a_replica = launch.artifact and any(
            (other.artifact, other.context) == (launch.artifact, launch.context)
            and spec.slots in (None, other.slots)
            for other in others
        )
        if not may_share_a_replica:
            memory_claims.require_fit(session, replica_manager, spec, launch, others)

    database.read_now(require_fit)


def _needs_quantizer(inputs: Inputs, quant: str) -> bool:
    return not inputs.ready_made and FORMATS[inputs.format].needs_quantizer(quant)


def _require_quantizer(inputs: Inputs, quant: str, settings: Settings) -> None:
    if _needs_quantizer(inputs, quant) and not find_quantizer(settings.tools):
        raise missing_quantizer(quant)


def _require_disk(inputs: Inputs, quant: str, store: ArtifactStore) -> None:
    packaging = artifact_bytes(inputs, quant) + (inputs.draft.bytes if inputs.draft else 0)
    if inputs.calibration_for(quant):  # Calibrated tensors wait in scratch files.
        packaging += artifact_bytes(inputs, quant)
    if _needs_quantizer(inputs, quant):  # A K-quant is made from a temporary unquantized copy.
        packaging += inputs.checkpoint.parts[0].loaded_bytes
    needs = {cache_folder(): sum(map(bytes_to_download, inputs.parts)), store.root: packaging}
    disks = {folder: machine.free_disk(folder) for folder in needs}
    for folder, (device, free) in disks.items():
        needed = sum(count for other, count in needs.items() if disks[other][0] == device)
        if needs[folder] and needed > free:
            raise ModelyardError(
                Code.DOES_NOT_FIT,
                f"The release needs {format_bytes(needed)} on the disk that holds {folder}, "
                f"which has {format_bytes(free)} free.",
                "Free some space, perhaps with `modelyard gc`, "
                "or move HF_HOME or MODELYARD_ARTIFACTS.",
            )
