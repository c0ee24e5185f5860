"""Compute reference logits from encoded images, with transformers' own loader and processor."""

import torch
from transformers import AutoImageProcessor
from transformers.image_utils import load_image

from modelyard.core.progress import Meter, Progress, keep_alive
from modelyard.jobs.reference.encoder import load_encoder
from modelyard.jobs.specs import ClassifyImagesJob, JobPaths
from modelyard.packaging.sources.view import fetch
from modelyard.schemas.images import ImageOutputs


def run(job: ClassifyImagesJob, paths: JobPaths, progress: Progress) -> ImageOutputs:
    folder = fetch(job.original, paths.work, paths.open_store(), keep_alive(progress)).folder
    model = load_encoder(folder, job.encoding)
    processor = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    meter = Meter(progress, len(job.images), "running the source checkpoint")
    result = ImageOutputs()
    for url in job.images:
        pixel_values = processor(load_image(url), return_tensors="pt").pixel_values.float()
        with torch.inference_mode():
            result.logits.append(model(pixel_values=pixel_values).logits[0].tolist())
        result.pixel_values.append(pixel_values.flatten()[:: job.pixel_stride].tolist())
        meter.advance(1)
    return result
