"""Reads the config of one of transformers' image processors as preprocessing steps.

The steps must give every image one size, so that any images can share a batch.
"""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, PositiveInt

from modelyard.core.errors import Code, ModelyardError
from modelyard.packaging.config import parse_config
from modelyard.schemas.images import ImageSize, Preprocessing

MAX_INPUT_EDGE = 1024

_Positive = Annotated[FiniteFloat, Field(gt=0)]
_Size = PositiveInt | tuple[PositiveInt, PositiveInt] | dict[str, PositiveInt | None]


class _Settings(BaseModel):
    """The settings of the supported processors. The defaults are those that most of them have."""

    do_resize: bool | None = True
    size: _Size = 224
    default_to_square: bool | None = True  # Whether a number is both edges, or the shorter one.
    resample: Literal[0, 1, 2, 3, 4, 5] = 3
    crop_pct: Annotated[float, Field(ge=0.1, le=10)] | None = None
    do_center_crop: bool | None = False
    crop_size: _Size | None = 224
    do_rescale: bool | None = True
    rescale_factor: _Positive = 1 / 255
    rescale_offset: bool | None = False
    do_normalize: bool | None = True
    image_mean: FiniteFloat | tuple[FiniteFloat, FiniteFloat, FiniteFloat] = 0.5
    image_std: _Positive | tuple[_Positive, _Positive, _Positive] = 0.5
    include_top: bool | None = False
    do_flip_channel_order: bool | None = False


_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_OPENAI = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_CROPPING = {"default_to_square": False, "do_center_crop": True}
# Each processor's own defaults, by its class name without "ImageProcessor".
PROCESSORS: dict[str, dict[str, Any]] = {
    "Beit": {},
    "Bit": _CROPPING | _OPENAI,
    "CLIP": _CROPPING | _OPENAI,
    "ConvNext": {"size": 384, "default_to_square": False, "crop_pct": 0.875},
    "DeiT": {"size": 256, "do_center_crop": True},
    "EfficientNet": {"size": 346, "crop_size": 289, "rescale_offset": False, "include_top": True},
    "Levit": _CROPPING | _IMAGENET,
    "MobileNetV1": _CROPPING | {"size": 256, "resample": 2},
    "MobileNetV2": _CROPPING | {"size": 256, "resample": 2},
    "MobileViT": _CROPPING | {"crop_size": 256, "do_flip_channel_order": True},
    "PoolFormer": _CROPPING | _IMAGENET | {"crop_pct": 0.9},
    "Pvt": _IMAGENET,
    "Segformer": _IMAGENET | {"size": 512, "resample": 2},
    "Siglip": {"size": (224, 224), "default_to_square": False},
    "ViT": {"resample": 2},
}
# The processors that transformers gives to model types with another name, if the config names none.
_BY_MODEL_TYPE = {
    model_type: name
    for name, model_types in {
        "Beit": "data2vec-vision",
        "Bit": "dinov2 focalnet hiera",
        "CLIP": "metaclip_2",
        "ConvNext": "convnextv2 cvt regnet resnet",
        "MobileNetV1": "mobilenet_v1",
        "MobileNetV2": "mobilenet_v2",
        "MobileViT": "mobilevitv2",
        "Pvt": "pvt_v2",
        "ViT": "dinat ijepa swiftformer swin swinv2 vit_msn",
    }.items()
    for model_type in model_types.split()
} | {name.lower(): name for name in PROCESSORS}
# As in transformers, only a processor that has a default for one of these reads it.
_OPT_IN = ("crop_pct", "rescale_offset", "include_top", "do_flip_channel_order")
_SKIPPED_STEP = {"MobileViT": "do_normalize", "Segformer": "do_center_crop"}
# These do not change the pixel values of an RGB image.
_WITHOUT_EFFECT = (
    *("image_processor_type", "feature_extractor_type", "processor_class", "_processor_class"),
    *("_valid_processor_keys", "do_convert_rgb", "do_reduce_labels", "reduce_labels"),
    *("do_flip_channels", "data_format", "device", "disable_grouping", "return_tensors"),
)


def read_preprocessing(config: dict[str, Any], model_type: str, where: str) -> Preprocessing:
    """Return the steps that `config` describes. Raise, naming the setting, if one is unknown."""
    name = _processor_name(config, model_type, where)
    for key, value in config.items():
        if value and key not in (*_Settings.model_fields, *_WITHOUT_EFFECT):
            raise _unsupported(where, key, value)
    defaults = PROCESSORS[name]
    given = {key: value for key, value in config.items() if key in defaults or key not in _OPT_IN}
    skipped = {_SKIPPED_STEP[name]: False} if name in _SKIPPED_STEP else {}
    settings = parse_config(_Settings, defaults | given | skipped, where)
    resize, crop = _geometry(name, settings, where)
    scale = np.full(3, settings.rescale_factor if settings.do_rescale else 1)
    offset = np.full(3, -1 if settings.do_rescale and settings.rescale_offset else 0)
    if settings.do_normalize:
        scale, offset = (
            scale / settings.image_std,
            (offset - settings.image_mean) / settings.image_std,
        )
    if settings.include_top:  # EfficientNet divides by the standard deviation a second time.
        scale, offset = scale / settings.image_std, offset / settings.image_std
    return Preprocessing(
        resize=resize,
        resample=settings.resample,
        crop=crop,
        scale=scale.tolist(),
        offset=offset.tolist(),
        is_bgr=bool(settings.do_flip_channel_order),
    )


def _processor_name(config: dict[str, Any], model_type: str, where: str) -> str:
    for key in ("image_processor_type", "feature_extractor_type"):
        if value := config.get(key):
            name = str(value).partition("ImageProcessor")[0].removesuffix("FeatureExtractor")
            if name not in PROCESSORS:
                raise _unsupported(where, key, value)
            return name
    if model_type not in _BY_MODEL_TYPE:
        raise _unsupported(where, "image_processor_type", None, f" for the model {model_type}")
    return _BY_MODEL_TYPE[model_type]


def _geometry(name: str, settings: _Settings, where: str) -> tuple[ImageSize | int, ImageSize]:
    """Return the size to resize to, and the size to crop to."""
    if not settings.do_resize:
        raise _unsupported(where, "do_resize", settings.do_resize)
    resize = _read_size(settings.size, bool(settings.default_to_square))
    crop = _read_crop(settings, where) if settings.do_center_crop else None
    if resize is None or np.max(resize) > MAX_INPUT_EDGE:
        raise _unsupported(where, "size", settings.size)

    if name == "ConvNext":  # Its resize step crops too. From 384 pixels up, it warps instead.
        if not isinstance(resize, int):
            raise _unsupported(where, "size", settings.size)
        if crop not in (None, square := ImageSize(resize, resize)):
            raise _unsupported(where, "crop_size", settings.crop_size)
        if resize >= 384:
            return square, square
        if not settings.crop_pct:
            raise _unsupported(where, "crop_pct", settings.crop_pct)
        return int(resize / settings.crop_pct), square
    if name == "Levit" and isinstance(resize, int):
        resize = int(256 / 224 * resize)
    elif share := settings.crop_pct:
        if isinstance(resize, int) or resize.width == resize.height:
            resize = int(np.max(resize) / share)
        else:
            resize = ImageSize(int(resize.width / share), int(resize.height / share))
    if crop:
        return resize, crop
    if isinstance(resize, int):
        why = " with a `size` that keeps the aspect ratio"
        raise _unsupported(where, "do_center_crop", settings.do_center_crop, why)
    return resize, resize


def _read_crop(settings: _Settings, where: str) -> ImageSize:
    crop = _read_size(settings.crop_size, is_square=True)
    if not isinstance(crop, ImageSize) or max(crop) > MAX_INPUT_EDGE:
        raise _unsupported(where, "crop_size", settings.crop_size)
    return crop


def _read_size(size: _Size | None, is_square: bool) -> ImageSize | int | None:
    """Return a width and height, or the shorter edge, or None for any other kind of size."""
    if isinstance(size, int):
        return ImageSize(size, size) if is_square else size
    if isinstance(size, tuple):
        return ImageSize(size[1], size[0])
    edges = {key: value for key, value in (size or {}).items() if value}
    if edges.keys() == {"width", "height"}:
        return ImageSize(**edges)
    return edges["shortest_edge"] if edges.keys() == {"shortest_edge"} else None


def _unsupported(where: str, key: str, value: Any, context: str = "") -> ModelyardError:
    return ModelyardError(
        Code.UNSUPPORTED,
        f"{where} has {key:.60} = {value!r:.100}, which is not supported{context:.100}.",
        f"Images must be resized, and perhaps cropped, to one size of up to {MAX_INPUT_EDGE:,} "
        "pixels a side. Otherwise export the model to ONNX, and release that file.",
    )
