"""Detection of image classifiers, and of their labels and preprocessing, from their configs."""

from collections.abc import Callable, Collection
from typing import Any

from modelyard.core.errors import Code, ModelyardError
from modelyard.packaging.config import HeadConfig, parse_config
from modelyard.packaging.image_processors import read_preprocessing
from modelyard.schemas.encoding import Encoding
from modelyard.schemas.images import Preprocessing
from modelyard.schemas.layout import CONFIG, PREPROCESSOR_CONFIG, PROCESSOR_CONFIG

_EXPORT_HINT = "Export it to ONNX and release that file, or wrap it in a flow."


class _ClassifierConfig(HeadConfig):
    num_channels: int = 3


def read_head(config: dict[str, Any], where: str) -> Encoding:
    """Return the labels, and the activation that transformers' pipeline would apply."""
    if "pretrained_cfg" in config:
        raise ModelyardError(Code.UNSUPPORTED, f"{where} is a timm model.", _EXPORT_HINT)
    if config.get("auto_map"):
        message = f"{where} needs its own Python code, which its auto_map names."
        raise ModelyardError(Code.UNSUPPORTED, message, _EXPORT_HINT)
    head = parse_config(_ClassifierConfig, config, f"{CONFIG} in {where}")
    if head.num_channels != 3:
        message = f"{where} has num_channels = {head.num_channels}, and only RGB is supported."
        raise ModelyardError(Code.UNSUPPORTED, message, _EXPORT_HINT)
    labels = head.distinct_labels
    is_independent = head.problem_type == "multi_label_classification" or len(labels) == 1
    encoding = Encoding(task="classify_image", max_tokens=0, labels=labels)
    if head.problem_type == "regression":
        return encoding
    return encoding.model_copy(update={"activation": "sigmoid" if is_independent else "softmax"})


def find_preprocessing(
    where: str, names: Collection[str], read_json: Callable[[str], dict[str, Any]]
) -> Preprocessing:
    """Read the image processor's config from the file that transformers would read it from."""
    model_type = str(read_json(CONFIG).get("model_type"))
    nested = PROCESSOR_CONFIG in names and read_json(PROCESSOR_CONFIG).get("image_processor")
    if isinstance(nested, dict):
        return read_preprocessing(nested, model_type, f"{PROCESSOR_CONFIG} in {where}")
    if PREPROCESSOR_CONFIG not in names:
        raise ModelyardError(
            Code.INVALID_CHECKPOINT,
            f"{where} has no {PREPROCESSOR_CONFIG}.",
            "Save it there with image_processor.save_pretrained.",
        )
    config = read_json(PREPROCESSOR_CONFIG)
    return read_preprocessing(config, model_type, f"{PREPROCESSOR_CONFIG} in {where}")
