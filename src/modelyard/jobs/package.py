"""Make the files of a model that generates, in the work folder."""

from modelyard.domain.artifact import Contents
from modelyard.domain.progress import Progress, beforehand
from modelyard.jobs.orders import Package, Place, empty_packaged
from modelyard.packaging import for_gguf, for_vllm
from modelyard.packaging.sources.view import fetch


def run(order: Package, place: Place, progress: Progress) -> Contents:
    store, folder = place.open_store(), empty_packaged(place)
    checkpoint, original = order.inputs.checkpoint, order.inputs.original
    fetching = beforehand(progress)
    view = fetch(checkpoint, place.work, store, fetching)
    if order.inputs.for_vllm and (method := order.inputs.ready_made):
        return for_vllm.adopt(view, method, order.inputs.shape, folder, progress)
    if order.inputs.for_vllm:
        return for_vllm.convert(view, order.quant, folder, progress)
    if checkpoint.form != "gguf":
        return for_gguf.convert(view, order.quant, folder, progress, order.quantizer)
    parts = [view.folder / file.name for file in checkpoint.files]
    beside = fetch(original, place.work, store, fetching) if original else None
    return for_gguf.adopt(parts, beside, folder, progress)
