"""An image classifier release. Its replica maps pixels to logits, and the rest happens here."""

from collections.abc import Callable, Sequence
from pathlib import Path

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.isolation import OverLimitError, call_isolated
from modelyard.core.lanes import run_in_lane
from modelyard.engines.onnx.pixels import count_patches
from modelyard.schemas.images import MAX_REQUEST_IMAGES, PREPROCESSING_FILE, Preprocessing
from modelyard.schemas.launch import Launch
from modelyard.serving.encoder import BaseEncoderEndpoint, Floats, PreparedRows, Results
from modelyard.serving.image_decoding import preprocess
from modelyard.serving.pool import ReplicaPool
from modelyard.storage.artifacts import read_part

MAX_DECODE_SECONDS = 30  # Of CPU time, for all of a request's images.
_IMAGES_PER_CALL = 8  # This keeps a call within a replica's limit on the size of a body.


class ImageClassifierEndpoint(BaseEncoderEndpoint):
    """Each input is a `data:` URL, and each row is an image's cropped pixels in base64."""

    def __init__(self, launch: Launch, pool: Callable[[], ReplicaPool], folder: Path) -> None:
        super().__init__(launch, pool, folder)
        self.preprocessing = Preprocessing.model_validate_json(
            read_part(folder, PREPROCESSING_FILE)
        )

    async def prepare_inputs(self, urls: Sequence[str]) -> PreparedRows[Floats]:
        if len(urls) > MAX_REQUEST_IMAGES:
            message = (
                f"The request has {len(urls):,} images, and the limit is {MAX_REQUEST_IMAGES}."
            )
            raise ModelyardError(Code.TOO_LARGE, message, "Split it into several requests.")

        async def postprocess(outputs: list[Floats]) -> Results[Floats]:
            return Results(list(map(self.activated, outputs)), 0, [False] * len(outputs))

        return PreparedRows(await run_in_lane("images", self._decode, urls), postprocess)

    async def run(self, rows: Sequence[str]) -> list[Floats]:
        outputs = []
        for start in range(0, len(rows), _IMAGES_PER_CALL):
            images = rows[start : start + _IMAGES_PER_CALL]
            outputs += await self._predict(images, len(images) * count_patches(self.preprocessing))
        return outputs

    def _decode(self, urls: Sequence[str]) -> list[str]:
        """A small file can keep a decoder busy, or crash it, so decoding has its own process."""
        try:
            return call_isolated(MAX_DECODE_SECONDS, preprocess, urls, self.preprocessing)
        except OverLimitError as limit:
            message = f"The request's images need {limit} to decode."
            raise ModelyardError(Code.TOO_LARGE, message, "Scale them down.") from None
