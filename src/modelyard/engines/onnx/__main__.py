"""The entry point of an ONNX Runtime replica."""

from pathlib import Path
from typing import Any

from modelyard.engines.onnx.encoder import EncoderModel
from modelyard.engines.onnx.image_classifier import ImageClassifierModel
from modelyard.engines.onnx.tensors import TensorModel
from modelyard.engines.replica_server import Predict, serve_predictions
from modelyard.schemas.encoding import ENCODING_FILE
from modelyard.schemas.images import PREPROCESSING_FILE

# The first of these files that an artifact has decides how it is served.
_MODELS: dict[str, Any] = {PREPROCESSING_FILE: ImageClassifierModel, ENCODING_FILE: EncoderModel}


async def start(file: Path, threads: int) -> Predict:
    found = (model for name, model in _MODELS.items() if (file.parent / name).exists())
    predict: Predict = next(found, TensorModel)(file, threads).predict
    return predict


if __name__ == "__main__":
    serve_predictions(start)
