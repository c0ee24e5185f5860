"""Make a GGUF artifact's files in the work folder."""

from modelyard.domain.artifact import Contents
from modelyard.domain.progress import Progress, part_of
from modelyard.jobs.orders import Package, Place, empty_packaged
from modelyard.packaging.package import adopt, convert
from modelyard.packaging.sources.view import fetch
from modelyard.storage.artifacts import ArtifactStore


def run(order: Package, place: Place, progress: Progress) -> Contents:
    store, folder = ArtifactStore(place.store), empty_packaged(place)
    checkpoint, original = order.inputs.checkpoint, order.inputs.original
    fetching = part_of(progress, 0, 0)
    view = fetch(checkpoint, place.work, store, fetching)
    if checkpoint.form != "gguf":
        return convert(view, order.quant, folder, progress, order.quantizer)
    parts = [view.folder / file.name for file in checkpoint.files]
    beside = fetch(original, place.work, store, fetching) if original else None
    return adopt(parts, beside, folder, progress)
