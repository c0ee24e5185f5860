"""An image classifier's configs are read as transformers reads them, or refused by name."""

import base64
import json

import numpy as np
import pytest
import transformers
from transformers.image_utils import load_image
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

from modelyard import ModelyardError
from modelyard.engines.onnx.pixels import build_pixel_values
from modelyard.jobs.specs import PackageAndStoreJob
from modelyard.kinds import kind_of
from modelyard.packaging.image_classifiers import read_head
from modelyard.packaging.image_processors import PROCESSORS, read_preprocessing
from modelyard.pipeline.planning import provenance_of
from modelyard.serving.image_decoding import preprocess
from tests.support import checkpoints
from tests.support.images import PROCESSOR, data_url, encoded, photo, write_classifier
from tests.support.packaged import inspect_checkpoint

CROP = {"do_center_crop": True, "crop_size": {"height": 31, "width": 40}}
SETTINGS = {
    "defaults": {},
    "numbers": {"size": 64, "crop_size": 56, "crop_pct": 0.7, "do_reduce_labels": True},
    "colours": {"resample": 0, "image_mean": 0.3, "image_std": [0.2, 0.3, 0.4]},
    "steps off": {"do_normalize": None, "include_top": False, "do_flip_channel_order": False},
    "shortest edge": CROP | {"size": {"shortest_edge": 50}},
    "padding": CROP | {"size": {"height": 20, "width": 61}, "do_rescale": False},
    "offset": CROP | {"size": [48, 48], "rescale_factor": 0.01, "rescale_offset": True},
}
# These would crop twice, or give images of different sizes.
REFUSED = {
    "ConvNext": ("shortest edge", "padding", "offset"),
    "Segformer": ("shortest edge",),
    "Siglip": ("numbers",),
}


@pytest.fixture(scope="module")
def urls():
    return [data_url(encoded(photo().resize(size))) for size in ((97, 64), (45, 130))]


def assert_same_pixel_values(config, processor, urls):
    steps = read_preprocessing(config, "", "It")
    ours = build_pixel_values(list(map(base64.b64decode, preprocess(urls, steps))), steps)
    theirs = processor(list(map(load_image, urls))).pixel_values
    np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())


@pytest.mark.parametrize("name", PROCESSORS)
def test_each_processor_gives_transformers_pixel_values(name, urls):
    reference = getattr(transformers, f"{name}ImageProcessorPil")
    for case, settings in SETTINGS.items():
        config = {"image_processor_type": f"{name}ImageProcessor"} | settings
        if case in REFUSED.get(name, ()):
            with pytest.raises(ModelyardError, match="not supported"):
                read_preprocessing(config, "", "It")
            continue
        processor = reference.from_dict(config)

        assert_same_pixel_values(config, processor, urls)
        assert_same_pixel_values(json.loads(processor.to_json_string()), processor, urls)


def test_a_config_that_names_no_processor_gets_that_of_its_model_type():
    for model_type in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        name = IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type, {}).get("pil") or ""
        if name.removesuffix("ImageProcessorPil") in PROCESSORS:
            named = read_preprocessing({"image_processor_type": name}, "", "It")
            assert read_preprocessing({}, model_type, "It") == named, model_type
        else:
            with pytest.raises(ModelyardError, match="image_processor_type"):
                read_preprocessing({}, model_type, "It")


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"image_processor_type": "Siglip2ImageProcessor"}, "image_processor_type"),
        ({"auto_map": {"AutoImageProcessor": "own.Processor"}}, "auto_map"),
        ({"do_pad": True}, "do_pad"),
        ({"do_resize": False}, "do_resize"),
        ({"size": {"shortest_edge": 224, "longest_edge": 400}}, "size"),
        ({"size": {"shortest_edge": 224}}, "do_center_crop"),
        ({"size": 5000}, "size"),
        ({"do_center_crop": True, "crop_size": {"shortest_edge": 8}}, "crop_size"),
        ({"image_std": 0}, "image_std"),
        ({"resample": 9}, "resample"),
    ],
)
def test_preprocessing_that_cannot_be_honoured_is_refused_by_name(config, key):
    with pytest.raises(ModelyardError, match=rf"\b{key}\b"):
        read_preprocessing(config, "vit", "It")


def test_classes_with_one_name_each_keep_their_score():
    head = read_head({"id2label": {"0": "crane", "1": "kite", "2": "crane"}}, "It")

    assert head.labels == ["crane (0)", "kite", "crane (2)"]


@pytest.mark.parametrize(
    ("config", "activation"),
    [
        ({}, "softmax"),
        ({"num_labels": 1}, "sigmoid"),
        ({"problem_type": "multi_label_classification"}, "sigmoid"),
        ({"problem_type": "regression"}, "none"),
    ],
)
def test_scores_have_the_activation_of_transformers_pipeline(config, activation):
    assert read_head(config, "It").activation == activation


@pytest.mark.parametrize(
    ("processor", "config", "keys", "message"),
    [
        (None, {}, {}, "no preprocessor_config.json"),
        (PROCESSOR | {"do_pad": True}, {}, {}, "do_pad"),
        (PROCESSOR, {"num_channels": 1}, {}, "num_channels"),
        (PROCESSOR, {"pretrained_cfg": {}}, {}, "timm"),
        (PROCESSOR, {}, {"quant": "int8"}, "quant int8"),
    ],
)
def test_a_checkpoint_that_cannot_be_served_is_refused_at_submission(
    processor, config, keys, message, tmp_path
):
    source = write_classifier(tmp_path / "source", processor)
    checkpoints.edit_json(source / "config.json", **config)

    with pytest.raises(ModelyardError, match=message):
        inspect_checkpoint(source, tmp_path, **keys)


def test_the_export_job_keeps_its_kind_on_the_way_to_a_cluster(tmp_path):
    _, inputs = inspect_checkpoint(write_classifier(tmp_path / "source"), tmp_path)
    packaging = kind_of(inputs).packaging_job(inputs, "f32", None)
    job = PackageAndStoreJob(packaging=packaging, provenance=provenance_of(inputs, "f32"))

    assert PackageAndStoreJob.model_validate_json(job.model_dump_json()) == job
