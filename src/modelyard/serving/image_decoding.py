"""Decodes, resizes and crops a request's images. The gateway runs this in a helper process."""

import base64
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO

import numpy as np
from PIL import Image, ImageOps

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.images import (
    MAX_ASPECT_RATIO,
    MAX_IMAGE_PIXELS,
    MAX_REQUEST_PIXELS,
    BadImageError,
    Preprocessing,
    from_data_url,
    image_format,
)

_PIXEL_LIMIT = f"the limit of {MAX_IMAGE_PIXELS // 10**6} megapixels"


def preprocess(urls: Sequence[str], steps: Preprocessing) -> list[str]:
    """Return each image's cropped RGB pixels, in base64. All headers are checked first."""
    files, total_pixels = [], 0
    for index, url in enumerate(urls):
        with _naming_input(index):
            files.append(from_data_url(url))
            # No image is kept open, since opening a WebP reserves the memory for its pixels.
            total_pixels += math.prod(_open(files[-1]).size)
    if total_pixels > MAX_REQUEST_PIXELS:
        message = f"The request's images have over {MAX_REQUEST_PIXELS // 10**6} megapixels in all."
        raise ModelyardError(Code.TOO_LARGE, message, "Scale them down, or send fewer at once.")
    rows = []
    for index, data in enumerate(files):
        with _naming_input(index):
            pixels = _resize_and_crop(_upright_rgb(_open(data)), steps).tobytes()
        rows.append(base64.b64encode(pixels).decode())
    return rows


@contextmanager
def _naming_input(index: int) -> Iterator[None]:
    """Turn whatever is wrong with an image into an error that says which input it is."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except BadImageError as error:
        code = Code.TOO_LARGE if error.is_too_large else Code.INVALID_REQUEST
        raise ModelyardError(code, f"Input {index} {error.problem}.", error.hint) from None
    except Image.DecompressionBombError:
        message = f"Input {index} is over {_PIXEL_LIMIT}."
        raise ModelyardError(Code.TOO_LARGE, message, "Scale it down.") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise errors of many types.
        message = f"Input {index} is truncated or damaged: {str(error).rstrip('.'):.200}."
        raise ModelyardError(Code.INVALID_REQUEST, message, "Save or copy it again.") from None


def _open(data: bytes) -> Image.Image:
    """Read an image's header, and raise if it is not to be decoded."""
    try:
        image = Image.open(BytesIO(data), formats=[format := image_format(data)])
    except OSError:  # The WebP decoder fails in the same way if it cannot reserve its memory.
        detail = f", or over {_PIXEL_LIMIT}" if format == "WEBP" else ": its header cannot be read"
        raise BadImageError(f"is truncated or damaged{detail}", "Save or copy it again.") from None
    size = f"is {image.width:,} by {image.height:,} pixels"
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise BadImageError(f"{size}, over {_PIXEL_LIMIT}", "Scale it down.", is_too_large=True)
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise BadImageError(f"{size}, over the aspect ratio of {MAX_ASPECT_RATIO}:1", "Crop it.")
    # Cameras add a preview or a depth map to a JPEG, which Pillow counts as a frame of an MPO.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        raise BadImageError("has several frames or pages", "Send each one as an image.")
    if image.mode in ("I", "F"):
        problem = "has signed, 32-bit or floating-point pixels, whose range is unknown"
        raise BadImageError(problem, "Save it with 8 or 16 unsigned bits for each channel.")
    return image


def _upright_rgb(image: Image.Image) -> Image.Image:
    """Decode the image as a viewer would show it on a white page."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips these to white.
        values = np.asarray(image)
        is_transparent = values == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(is_transparent, 255, values >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    page, image = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    page.paste(image, mask=image)
    return page


def _resize_and_crop(image: Image.Image, steps: Preprocessing) -> Image.Image:
    if isinstance(steps.resize, int):
        width, height = (steps.resize * edge // min(image.size) for edge in image.size)
    else:
        width, height = steps.resize
    left, top = (width - steps.crop.width) // 2, (height - steps.crop.height) // 2
    box = left, top, left + steps.crop.width, top + steps.crop.height
    return image.resize((width, height), steps.resample).crop(box)
