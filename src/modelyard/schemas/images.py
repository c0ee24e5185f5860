"""Images as inputs: their `data:` URLs, their limits, and a classifier's preprocessing."""

import base64
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from pydantic import BaseModel

from modelyard.schemas.generation import Prompt
from modelyard.schemas.tasks import Task

PREPROCESSING_FILE = "preprocessing.json"

MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_ASPECT_RATIO = 5_000_000, 50_000_000, 100
MAX_REQUEST_IMAGES, MAX_REQUEST_PIXELS = 32, 200_000_000
INPUT_HINT = "Give either a prompt, or a file's path under `image`, whichever the model takes."

# The formats that are decoded, by their names in Pillow, with the bytes that start each one.
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "WEBP": rb"RIFF.{4}WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{4}\0\0\0\0",
    "TIFF": rb"II\*\0|MM\0\*",
}
# These are recognized only so that an error can name them.
_OTHER_SIGNATURES = {
    "AVIF": rb".{4}ftypavi",
    "HEIC": rb".{4}ftyp(?:he[iv]|m[is]f1)",
    "SVG": rb".{0,1000}<svg",
    "PDF": rb"%PDF",
}
_FORMATS = "JPEG, PNG, WebP, GIF, BMP or TIFF"
_IMAGE_URL = re.compile(r"data:image/[\w.+-]+(?:;name=([^;,]*))?;base64,")


class ImageSize(NamedTuple):
    width: int
    height: int


class Preprocessing(BaseModel, frozen=True):
    """The steps from an RGB image to a model's `pixel_values`, in order."""

    resize: ImageSize | int  # A number is the shorter edge, and keeps the aspect ratio.
    resample: int  # One of Pillow's filters.
    crop: ImageSize  # A centre crop, which pads with black if the image is smaller.
    # For each channel, value * scale + offset is the rescaled and normalized value.
    scale: list[float]
    offset: list[float]
    is_bgr: bool = False


class ImageOutputs(BaseModel):
    """What the source checkpoint's processor and model give for each image, without batching."""

    pixel_values: list[list[float]] = []  # Evenly spaced values of the flattened input.
    logits: list[list[float]] = []


class BadImageError(ValueError):
    """An image cannot be used. `problem` completes the sentence "The image ..."."""

    def __init__(self, problem: str, hint: str, is_too_large: bool = False) -> None:
        super().__init__(problem, hint, is_too_large)
        self.problem, self.hint, self.is_too_large = problem, hint, is_too_large


def image_format(data: bytes) -> str:
    """Return a file's format, judging by its content. Raise a BadImageError if it is refused."""
    if len(data) > MAX_IMAGE_BYTES:
        problem = f"is over the limit of {MAX_IMAGE_BYTES // 10**6} MB"
        raise BadImageError(problem, "Scale it down, or save it as JPEG.", is_too_large=True)
    signatures = (_SIGNATURES | _OTHER_SIGNATURES).items()
    name = next((name for name, start in signatures if re.match(start, data, re.DOTALL)), "")
    if name in _SIGNATURES:
        return name
    if name:
        raise BadImageError(f"is in the format {name}", f"Convert it to {_FORMATS}.")
    raise BadImageError("is not an image file" if data else "is empty", f"Use {_FORMATS}.")


def to_data_url(data: bytes, name: str = "") -> str:
    """Return an image file as a `data:` URL. Reports show `name` in place of the data."""
    parameter = f";name={quote(name, errors='replace')}" if name else ""
    media_type = f"image/{image_format(data).lower()}"
    return f"data:{media_type}{parameter};base64,{base64.b64encode(data).decode()}"


def from_data_url(url: str) -> bytes:
    """Return the bytes in a `data:` URL, whatever media type it claims."""
    refuse_remote_url(url)
    header, _, encoded = url.partition(",")
    if header[:5].lower() != "data:" or header[-7:].lower() != ";base64":
        hint = "Send the file's content as data:image/jpeg;base64,..."
        raise BadImageError("is not a base64 data: URL", hint)
    try:  # Some encoders wrap their lines, and some leave out the padding.
        encoded = encoded.replace("\n", "").replace("\r", "")
        return base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        raise BadImageError("is not valid base64", "Encode the file again.") from None


def refuse_remote_url(text: str) -> None:
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]{1,20}://", text):
        hint = "Download the image yourself, and give its content."
        raise BadImageError("is a URL, and Modelyard never fetches one", hint)


def is_image(prompt: Prompt) -> bool:
    return isinstance(prompt, str) and prompt.startswith("data:image/")


def abbreviated(prompt: Prompt) -> Prompt:
    """Return an image's name, or the start of its URL if it has none. Other prompts are kept."""
    if not (isinstance(prompt, str) and (match := _IMAGE_URL.match(prompt))):
        return prompt
    return unquote(match[1]) if match[1] else f"{match[0]}…"


def input_mismatch(prompt: Prompt, task: Task) -> str:
    """Return why a task cannot take a row's prompt, as the end of "FILE, line N, ...", or ""."""
    if task == "classify_image":
        return "" if is_image(prompt) else "has text, and the model takes images"
    return "has an image, and the model takes text" if is_image(prompt) else ""
