"""Make an artifact's files in the work folder."""

import shutil

from modelyard.domain.artifact import Contents
from modelyard.domain.progress import Progress, part_of
from modelyard.jobs.orders import PACKAGED, Package, Place
from modelyard.packaging.package import adopt, convert
from modelyard.packaging.sources.view import fetch
from modelyard.storage.artifacts import ArtifactStore


def run(order: Package, place: Place, progress: Progress) -> Contents:
    store, folder = ArtifactStore(place.store), place.work / PACKAGED
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    checkpoint, original = order.inputs.checkpoint, order.inputs.original
    fetching = part_of(progress, 0, 0)
    view = fetch(checkpoint, place.work, store, fetching)
    if checkpoint.form != "gguf":
        return convert(view, order.quant, folder, progress, order.quantizer)
    parts = [view.folder / file.name for file in checkpoint.files]
    beside = fetch(original, place.work, store, fetching) if original else None
    return adopt(parts, beside, folder, progress)
