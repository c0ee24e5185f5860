"""Images and tiny image classifiers, made as a test needs them."""

import base64
import json
from functools import cache
from io import BytesIO

from PIL import Image

LABELS = ("cat", "dog", "<b>bird</b>")
PROCESSOR = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 32}


@cache
def photo(name="china.jpg"):
    """Return one of the photographs that scikit-learn ships: china.jpg or flower.jpg."""
    from sklearn.datasets import load_sample_image

    return Image.fromarray(load_sample_image(name))


def encoded(image, format="PNG", **options):
    image.save(file := BytesIO(), format, **options)
    return file.getvalue()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def write_classifier(folder, processor=PROCESSOR, **config):
    """Save a random ResNet, with a processor config in the old form that resnet-50 has."""
    import torch
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    sizes = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
    config = ResNetConfig(**{"id2label": dict(enumerate(LABELS))} | sizes | config)
    ResNetForImageClassification(config).save_pretrained(folder)
    if processor:
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder
