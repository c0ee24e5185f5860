"""The job that packages a generative model in the work folder."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from modelyard.core.progress import Progress, keep_alive
from modelyard.jobs.specs import JobPaths, PackageJob, reset_packaged_folder
from modelyard.packaging import to_gguf
from modelyard.packaging.sources.view import CheckpointView, fetch
from modelyard.schemas.artifact import Contents
from modelyard.schemas.checkpoint import DRAFT_QUANT, DRAFT_WEIGHTS, Checkpoint

Download = Callable[[Checkpoint], CheckpointView]


def run(job: PackageJob, paths: JobPaths, progress: Progress) -> Contents:
    def download(checkpoint: Checkpoint) -> CheckpointView:
        return fetch(checkpoint, paths.work, paths.open_store(), keep_alive(progress))

    folder = reset_packaged_folder(paths)
    if job.inputs.draft:
        _add_draft(download(job.inputs.draft.checkpoint), folder, keep_alive(progress))
    return _PACKAGERS[job.inputs.format](job, download, folder, progress)


def _add_draft(view: CheckpointView, folder: Path, progress: Progress) -> None:
    """Keep only the draft model's weights, since it shares the served model's tokenizer."""
    with TemporaryDirectory(dir=folder) as scratch:
        contents = to_gguf.convert(view, DRAFT_QUANT, Path(scratch), progress)
        Path(scratch, contents.weights).rename(folder / DRAFT_WEIGHTS)


def _gguf(job: PackageJob, download: Download, folder: Path, progress: Progress) -> Contents:
    checkpoint, original = job.inputs.checkpoint, job.inputs.original
    view = download(checkpoint)
    if not job.inputs.ready_made:
        calibrate = _calibrator(job, view)
        return to_gguf.convert(view, job.quant, folder, progress, job.quantizer, calibrate)
    parts = [view.folder / file.name for file in checkpoint.files]
    return to_gguf.adopt(parts, download(original) if original else None, folder, progress)


def _calibrator(job: PackageJob, view: CheckpointView) -> to_gguf.Calibrate | None:
    if not job.calibration:
        return None
    from modelyard.jobs.calibration import calibrate  # It imports torch, which rounding does not.

    return partial(calibrate, view, job.calibration, job.quant)


def _safetensors(job: PackageJob, download: Download, folder: Path, progress: Progress) -> Contents:
    from modelyard.packaging import to_safetensors  # Importing ml_dtypes takes most of a second.

    view = download(job.inputs.checkpoint)
    if method := job.inputs.ready_made:
        return to_safetensors.adopt(view, method, job.inputs.shape, folder, progress)
    return to_safetensors.convert(view, job.quant, folder, progress)


def _pretrained(job: PackageJob, download: Download, folder: Path, progress: Progress) -> Contents:
    from modelyard.jobs.resave import resave  # It imports torch, which the others do not need.

    return resave(download(job.inputs.checkpoint), job.quant, folder, progress)


_PACKAGERS = {"gguf": _gguf, "safetensors": _safetensors, "transformers": _pretrained}
