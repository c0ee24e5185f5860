"""An image classifier served with dynamic batching.

It takes resized and cropped RGB pixels, and returns float32 logits, both in base64.
"""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modelyard.engines.batcher import DynamicBatcher, measure_cost
from modelyard.engines.onnx.pixels import build_pixel_values, count_patches
from modelyard.engines.onnx.session import open_session
from modelyard.schemas.images import PREPROCESSING_FILE, Preprocessing

_MAX_BATCH_PATCHES = 16 * 196  # Sixteen images of 224 by 224 pixels.


class ImageClassifierModel:
    def __init__(self, file: Path, threads: int) -> None:
        steps = Preprocessing.model_validate_json((file.parent / PREPROCESSING_FILE).read_bytes())
        self._steps, self._session = steps, open_session(file, threads)
        black, patches = bytes(3 * steps.crop.width * steps.crop.height), count_patches(steps)
        cost = measure_cost(
            lambda count: self._forward([black] * (count // patches)),
            patches,
            3 * patches,
            _MAX_BATCH_PATCHES,
        )
        self._batcher = DynamicBatcher(self._forward, lambda _: patches, cost)

    async def predict(self, images: Any, headers: Mapping[str, str]) -> list[str]:
        outputs = await self._batcher.submit([base64.b64decode(image) for image in images])
        return [base64.b64encode(output.astype("<f4").tobytes()).decode() for output in outputs]

    def _forward(self, images: Sequence[bytes]) -> list[NDArray[np.float32]]:
        inputs = {"pixel_values": build_pixel_values(images, self._steps)}
        return list(self._session.run(None, inputs)[0])
