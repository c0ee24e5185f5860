"""The built-in images that checks send. They are drawn from fixed seeds."""

from functools import cache
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, ImageDraw

from modelyard.schemas.images import to_data_url

# Each has a size, a mode and a format. Together they take every path through resizing and cropping.
_IMAGES = {
    "landscape": ((640, 480), "RGB", "JPEG"),
    "portrait": ((375, 500), "RGB", "JPEG"),
    "rotated by EXIF": ((500, 333), "RGB", "JPEG"),
    "square": ((301, 301), "RGB", "PNG"),
    "thumbnail": ((57, 41), "RGB", "PNG"),
    "panorama": ((900, 150), "RGB", "WEBP"),
    "greyscale": ((400, 263), "L", "JPEG"),
    "palette": ((199, 320), "P", "GIF"),
}


@cache
def built_in_images() -> dict[str, str]:
    """Return each image's `data:` URL by its name. The first call takes a moment."""
    urls = {}
    for seed, (name, (size, mode, format)) in enumerate(_IMAGES.items()):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6 if "EXIF" in name else 1
        _draw(size, seed).convert(mode).save(file := BytesIO(), format, exif=exif)
        urls[name] = to_data_url(file.getvalue())
    return urls


def _draw(size: tuple[int, int], seed: int) -> Image.Image:
    """Draw shapes and noise at several scales, so that any change in resampling shows."""
    rng = np.random.default_rng(seed)

    def noise(cells: int) -> Image.Image:
        colours = rng.integers(256, size=(cells, cells, 3), dtype=np.uint8)
        return Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC)

    image = noise(3)
    canvas = ImageDraw.Draw(image)
    for corners in rng.integers(size, size=(4 + 3 * seed, 3, 2)):
        colour = tuple(rng.integers(256, size=3).tolist())
        if seed % 2:
            canvas.polygon(corners.ravel().tolist(), colour)
        else:
            canvas.ellipse(np.sort(corners[:2], axis=0).ravel().tolist(), colour)
    return Image.blend(Image.blend(image, noise(24), 0.15), noise(200), 0.1)
