"""The fidelity check for image classifiers. Both sides start from the same encoded files."""

import asyncio
import base64

import numpy as np

from modelyard.checks.fidelity.outputs import Context, OutputComparison, OutputFidelity, compare
from modelyard.checks.images import built_in_images
from modelyard.engines.onnx.pixels import build_pixel_values
from modelyard.jobs.specs import ClassifyImagesJob
from modelyard.schemas.evidence import Evidence, Verdict
from modelyard.serving.image_classifier import ImageClassifierEndpoint

_PIXEL_STRIDE = 101  # It is a prime, so the compared values fall in every row, column and channel.
_PIXEL_TOLERANCE = 1e-4  # Relative to the largest value. One of 256 levels is about 4e-3.


class ImageFidelity(OutputFidelity):
    tasks, unused_keys = ("classify_image",), ("max_kl", "prompts")
    inputs_noun = "images"

    async def measure(self, context: Context) -> OutputComparison:
        subject, images = context.subject, await asyncio.to_thread(built_in_images)
        classifier = await subject.endpoint_as(ImageClassifierEndpoint)
        job = ClassifyImagesJob(
            original=await subject.original(),
            encoding=classifier.encoding,
            images=list(images.values()),
            pixel_stride=_PIXEL_STRIDE,
        )
        original = await subject.jobs.run(job, subject.progress)
        rows = (await classifier.prepare_inputs(job.images)).rows
        # A model can be robust enough to hide the wrong filter or crop, so compare its inputs too.
        for name, row, theirs in zip(images, rows, original.pixel_values, strict=True):
            values = build_pixel_values([base64.b64decode(row)], classifier.preprocessing)
            ours, limit = values.ravel()[::_PIXEL_STRIDE], _PIXEL_TOLERANCE * np.abs(theirs).max()
            if len(ours) != len(theirs) or not np.abs(ours - theirs).max() <= limit:
                problem = f"The image '{name}' does not get the original's pixel values"
                return OutputComparison(texts=len(rows), problem=problem)
        alone = np.concatenate([(await classifier.run([row]))[0] for row in rows])
        batched = np.concatenate(await classifier.run(rows))
        labels = len(classifier.encoding.labels)
        return compare(alone, batched, np.concatenate(original.logits), labels, len(rows))

    def judge(self, context: Context, measurement: OutputComparison) -> Evidence:
        evidence = super().judge(context, measurement)
        if evidence.verdict is Verdict.FAILED:
            evidence.hint = "Check that the two are the same model, with the same image processor."
        return evidence
