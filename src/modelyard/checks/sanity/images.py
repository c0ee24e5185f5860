"""The sanity check of image classifiers: constant outputs, and labels that are lost.

The built-in images are unlike any model's training data, so two sound models may well disagree on
them. Agreement is therefore reported, and never fails a release.
"""

import asyncio
from typing import Any

import numpy as np
from pydantic import BaseModel

from modelyard.checks.base import CheckContext
from modelyard.checks.cached_work import with_retries
from modelyard.checks.catalog import ServedModel
from modelyard.checks.images import built_in_images
from modelyard.checks.sanity.base import BaseSanity, Findings
from modelyard.serving.image_classifier import ImageClassifierEndpoint

_MIN_SPREAD = 1e-4  # Relative to the largest logit. Logits that vary less are constant.


class ImageProbe(BaseModel):
    labels: list[str]
    is_constant: bool
    predictions: dict[str, tuple[str, float]]  # The top label and its score, by the image's name.

    def describe(self, name: str) -> str:
        label, score = self.predictions[name]
        return f"{label} ({score:.2f})"


class ImageSanity(BaseSanity[ImageProbe]):
    tasks, probe_type = ("classify_image",), ("ImageProbe", ImageProbe)

    async def probe(self, context: CheckContext[Any, Any], model: ServedModel) -> ImageProbe:
        classifier, images = await model.open(), await asyncio.to_thread(built_in_images)
        assert isinstance(classifier, ImageClassifierEndpoint)
        rows = (await classifier.prepare_inputs(list(images.values()))).rows
        # Logits are judged, since a sound model's scores may saturate on all of these images.
        logits = np.array(await with_retries(classifier.run, rows))
        labels = classifier.encoding.labels
        return ImageProbe(
            labels=labels,
            predictions={
                name: (labels[scores.argmax()], float(scores.max()))
                for name, scores in zip(images, classifier.activated(logits), strict=True)
            },
            is_constant=bool(np.ptp(logits, axis=0).max() <= _MIN_SPREAD * np.abs(logits).max()),
        )

    def compare(self, probe: ImageProbe, live: ImageProbe | None) -> Findings:
        count = len(probe.predictions)
        problems = ["its output is the same for every image"] if probe.is_constant else []
        rows = [f"outputs {'do not vary' if probe.is_constant else 'vary'} over {count} images"]
        outputs = [
            {
                "prompt": name,
                "reply": probe.describe(name),
                "live_reply": live.describe(name) if live else None,
                "note": "Built-in image",
            }
            for name in probe.predictions
        ]
        if not live:
            return Findings(problems, {}, rows, outputs)
        if lost := sorted({*live.labels} - {*probe.labels}):
            problems.append(f"it lacks the labels {', '.join(lost):.200}")
        added = sorted({*probe.labels} - {*live.labels})
        warnings = (f"It has new labels: {', '.join(added):.200}.",) if added else ()
        same = sum(top[0] == live.predictions[name][0] for name, top in probe.predictions.items())
        rows.append(f"the live release's label for {same} of {count} images")
        metrics = {"agreement": same / count}
        return Findings(problems, metrics, rows, outputs, not live.is_constant, warnings)
