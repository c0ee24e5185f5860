"""The input and result of each kind of job. The server imports this, but never a job's module."""

import shutil
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from pydantic import BaseModel

from modelyard.packaging.calibration_cost import estimate_memory
from modelyard.packaging.formats import FORMATS
from modelyard.schemas.artifact import Contents, Manifest, Provenance
from modelyard.schemas.audit import AuditResult, AuditSample
from modelyard.schemas.calibration import CalibrationPlan
from modelyard.schemas.checkpoint import Checkpoint, Inputs
from modelyard.schemas.encoding import Encoding
from modelyard.schemas.images import ImageOutputs
from modelyard.schemas.release import Problem
from modelyard.schemas.scoring import EncoderOutputs, ScoringRequest, ScoringResult
from modelyard.storage.artifacts import ArtifactStore
from modelyard.storage.stores import store_at

R = TypeVar("R", bound=BaseModel)
_TORCH_BYTES = 2_000_000_000


def memory_to_load(*checkpoints: Checkpoint) -> int:
    """Estimate the memory of a job that imports torch and loads these checkpoints."""
    return _TORCH_BYTES + sum(part.loaded_bytes for each in checkpoints for part in each.parts)


def _file_bytes(*checkpoints: Checkpoint) -> int:
    files = (file for checkpoint in checkpoints for part in checkpoint.parts for file in part.files)
    return sum(file.bytes for file in files)


class JobSpec(BaseModel, Generic[R]):
    """A job's input. The module named `kind` has a `run(job, paths, progress)` that returns `R`."""

    kind: ClassVar[str]
    result: ClassVar[type[BaseModel]]

    @property
    def memory_bytes(self) -> int:
        return memory_to_load(*self._checkpoints())

    @property
    def disk_bytes(self) -> int:
        """The scratch space that it needs if it shares no files with the server."""
        return _file_bytes(*self._checkpoints())

    @property
    def gpus(self) -> int:
        return 0

    def with_gpu(self) -> Self:
        """Return the same job on a GPU, if it can use one."""
        return self

    def _checkpoints(self) -> list[Checkpoint]:
        return [value for _, value in self if isinstance(value, Checkpoint)]


class JobPaths(BaseModel):
    store: Path
    work: Path
    bucket: str | None = None

    def open_store(self) -> ArtifactStore:
        return store_at(self.store, self.bucket)


class JobProgress(BaseModel):
    """A line of progress on standard output. Any other line goes to the release's log."""

    progress: float
    detail: str


class JobOutcome(BaseModel, Generic[R]):
    result: R | None = None
    error: Problem | None = None
    peak_memory: int = 0


class Fetched(BaseModel):
    downloaded: int


class FetchJob(JobSpec[Fetched]):
    kind, result = "fetch", Fetched

    checkpoints: list[Checkpoint]


class PackageJob(JobSpec[Contents]):
    kind, result = "package", Contents

    inputs: Inputs
    quant: str
    quantizer: str | None

    @property
    def calibration(self) -> CalibrationPlan | None:
        return self.inputs.calibration_for(self.quant)

    @property
    def memory_bytes(self) -> int:
        """Converters stream the weights, but transformers loads them whole."""
        if self.calibration:
            working = estimate_memory(self.inputs.shape, self.calibration.method)
            return memory_to_load(self.inputs.checkpoint) + working
        is_loaded = self.inputs.format == "transformers"
        return memory_to_load(self.inputs.checkpoint) if is_loaded else memory_to_load()

    @property
    def gpus(self) -> int:
        return int(bool(self.calibration and self.calibration.on_gpu))

    @property
    def disk_bytes(self) -> int:
        inputs, format = self.inputs, FORMATS[self.inputs.format]
        source = _file_bytes(inputs.checkpoint)
        draft = _file_bytes(inputs.draft.checkpoint) + inputs.draft.bytes if inputs.draft else 0
        if inputs.ready_made:  # The files are copied, and the original may give the tokenizer.
            return 2 * source + draft + (_file_bytes(inputs.original) if inputs.original else 0)
        needs_copy = format.needs_quantizer(self.quant)
        unquantized_copy = inputs.checkpoint.parts[0].loaded_bytes if needs_copy else 0
        copies = 2 if self.calibration else 1  # Calibrated tensors wait in scratch files.
        packaged = copies * format.estimate_bytes(inputs.shape, self.quant)
        return source + draft + unquantized_copy + packaged


class ExportJob(JobSpec[Contents]):
    kind, result = "export", Contents

    checkpoint: Checkpoint
    encoding: Encoding
    quant: str

    @property
    def disk_bytes(self) -> int:
        """A 16-bit checkpoint doubles as a float32 graph, which may then be quantized."""
        return 4 * _file_bytes(self.checkpoint)


class ExportImageClassifierJob(JobSpec[Contents]):
    kind, result = "export_image_classifier", Contents

    checkpoint: Checkpoint
    encoding: Encoding

    @property
    def disk_bytes(self) -> int:
        """A 16-bit checkpoint doubles as a float32 graph."""
        return 3 * _file_bytes(self.checkpoint)


class AdoptJob(JobSpec[Contents]):
    kind, result = "adopt", Contents

    checkpoint: Checkpoint
    samples: list[Any]

    @property
    def disk_bytes(self) -> int:
        return 2 * _file_bytes(self.checkpoint)


PackagingJob = PackageJob | ExportJob | ExportImageClassifierJob | AdoptJob


class StoreJob(JobSpec[Manifest]):
    kind, result = "store", Manifest

    contents: Contents
    provenance: Provenance


class PackageAndStoreJob(JobSpec[Manifest]):
    kind, result = "make", Manifest

    packaging: PackagingJob
    provenance: Provenance

    @property
    def memory_bytes(self) -> int:
        return self.packaging.memory_bytes

    @property
    def disk_bytes(self) -> int:
        return self.packaging.disk_bytes

    @property
    def gpus(self) -> int:
        return self.packaging.gpus


class ScoreJob(JobSpec[ScoringResult]):
    kind, result = "score", ScoringResult

    original: Checkpoint
    question: ScoringRequest
    on_gpu: bool = False

    @property
    def gpus(self) -> int:
        return int(self.on_gpu)

    def with_gpu(self) -> Self:
        return self.model_copy(update={"on_gpu": True})


class EncodeJob(JobSpec[EncoderOutputs]):
    kind, result = "encode", EncoderOutputs

    original: Checkpoint
    encoding: Encoding
    texts: list[list[str]]  # Each item is one text or a pair.


class ClassifyImagesJob(JobSpec[ImageOutputs]):
    kind, result = "classify_images", ImageOutputs

    original: Checkpoint
    encoding: Encoding
    images: list[str]  # Each is a `data:` URL.
    pixel_stride: int  # One in so many pixel values is returned.


class AuditJob(JobSpec[AuditResult]):
    kind, result = "audit", AuditResult

    manifest: Manifest
    original: Checkpoint | None  # Only its architecture is used.
    noise: float
    attempts: list[list[AuditSample]]

    @property
    def disk_bytes(self) -> int:
        return super().disk_bytes + self.manifest.bytes


class FetchTokenizerJob(JobSpec[Fetched]):
    kind, result = "fetch_tokenizer", Fetched

    checkpoint: Checkpoint


JOB_SPECS = {
    spec.kind: spec
    for spec in (
        FetchJob,
        PackageJob,
        ExportJob,
        ExportImageClassifierJob,
        AdoptJob,
        StoreJob,
        PackageAndStoreJob,
        ScoreJob,
        EncodeJob,
        ClassifyImagesJob,
        AuditJob,
        FetchTokenizerJob,
    )
}
PACKAGED = "packaged"  # The subfolder of the work folder that `package` fills and `store` reads.


def reset_packaged_folder(paths: JobPaths) -> Path:
    shutil.rmtree(folder := paths.work / PACKAGED, ignore_errors=True)
    folder.mkdir()
    return folder
