"""Images as people save them give the pixels that a viewer shows, or an error with the cause."""

import base64
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile

from modelyard import ModelyardError
from modelyard.packaging.image_processors import read_preprocessing
from modelyard.serving.image_decoding import preprocess
from tests.support.images import data_url, encoded, photo

STEPS = read_preprocessing({"size": 32}, "resnet", "It")
SMALL = photo("flower.jpg").resize((120, 80))
GREY = SMALL.convert("L")


def pixels(url):
    (row,) = preprocess([url], STEPS)
    return np.frombuffer(base64.b64decode(row), np.uint8).astype(float)


def rotated(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encoded(SMALL.transpose(Image.Transpose.ROTATE_90), format, exif=exif)


def with_hole(mode, **options):
    """Return a file whose left half is transparent over black, and what it looks like."""
    image, shown = SMALL.convert("RGBA"), SMALL.copy()
    image.paste((0, 0, 0, 0), (0, 0, 60, 80))
    shown.paste("white", (0, 0, 60, 80))
    is_grey = mode == "LA"
    return encoded(image.convert(mode), **options), shown.convert("L") if is_grey else shown


def png_header(width, height):
    """Return a PNG that claims this size, and has no pixels."""
    chunks = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0), b"IDAT"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each))
        for each in chunks
    )


SIXTEEN_BITS = np.asarray(GREY).astype(np.uint16) * 257
SAVED = {
    "progressive JPEG": (encoded(SMALL, "JPEG", progressive=True), SMALL),
    "JPEG with a preview": (encoded(SMALL, "MPO", save_all=True, append_images=[GREY]), SMALL),
    "BMP": (encoded(SMALL, "BMP"), SMALL),
    **{f"rotated {each}": (rotated(each), SMALL) for each in ("JPEG", "PNG", "WEBP", "TIFF")},
    **{f"transparent {mode}": with_hole(mode) for mode in ("RGBA", "LA", "P")},
    "transparent GIF": with_hole("RGBA", format="GIF"),
    "palette": (encoded(SMALL.quantize()), SMALL),
    "greyscale": (encoded(GREY, "JPEG"), GREY),
    "16-bit PNG": (encoded(Image.fromarray(SIXTEEN_BITS)), GREY),
    "16-bit big-endian TIFF": (encoded(Image.fromarray(SIXTEEN_BITS.astype(">u2")), "TIFF"), GREY),
    "CMYK": (encoded(SMALL.convert("CMYK"), "JPEG"), SMALL),
    "one pixel": (encoded(Image.new("RGB", (1, 1), "red")), Image.new("RGB", (9, 9), "red")),
    "strip": (encoded(Image.new("1", (300, 3), 1)), Image.new("RGB", (9, 9), "white")),
}


@pytest.mark.parametrize("name", SAVED)
def test_an_image_is_read_as_a_viewer_shows_it(name):
    data, shown = SAVED[name]

    error = pixels(data_url(data)) - pixels(data_url(encoded(shown.convert("RGB"))))

    assert np.abs(error).mean() < 5  # Of 255. Lossy formats stay under this.


def test_the_media_type_padding_and_line_breaks_do_not_matter():
    data = encoded(SMALL) + b"\0" * (1 - len(encoded(SMALL)) % 3 + 3)
    wrapped = base64.encodebytes(data).decode().rstrip("=\n")

    assert (pixels(f"data:text/plain;base64,{wrapped}") == pixels(data_url(data))).all()


REFUSED = {
    "never fetches": "http://127.0.0.1/cat.png",
    "not a base64 data: URL": "cat.png",
    "not valid base64": "data:image/png;base64,é!",
    "is empty": data_url(b""),
    "not an image file": data_url(b"%!PS-Adobe-3.0 EPSF-3.0"),
    "format HEIC": data_url(b"\0\0\0\x18ftypheic\0\0\0\0"),
    "format SVG": data_url(b'<?xml version="1.0"?>\n<svg/>'),
    "damaged: image file is truncated": data_url(encoded(SMALL, "JPEG")[:-500]),
    "damaged: its header": data_url(encoded(SMALL)[:12]),
    "truncated or damaged": data_url(encoded(SMALL, "WEBP")[:-500]),
    "several frames": data_url(encoded(SMALL, "GIF", save_all=True, append_images=[GREY])),
    "floating-point": data_url(encoded(GREY.convert("F"), "TIFF")),
    "aspect ratio of 100:1": data_url(png_header(1, 101)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_an_unusable_image_is_refused_with_its_index_and_the_cause(cause):
    with pytest.raises(ModelyardError, match=f"Input 1 .*{cause}") as caught:
        preprocess([data_url(encoded(SMALL)), REFUSED[cause]], STEPS)

    assert caught.value.code == "invalid_request"


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ([encoded(SMALL).ljust(5_000_001)], "5 MB"),
        ([png_header(10_000, 5001)], "50 megapixels"),
        ([png_header(10_000, 10_000)], "50 megapixels"),
        ([png_header(60_000, 60_000)], "50 megapixels"),
        ([png_header(10_000, 5000)] * 4, "200 megapixels"),
    ],
    ids=["bytes", "pixels", "Pillow's warning", "Pillow's limit", "pixels in all"],
)
def test_a_request_past_a_limit_is_refused_before_any_image_is_decoded(files, limit, monkeypatch):
    urls = [data_url(encoded(SMALL)), *map(data_url, files)]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("It was decoded."))

    with pytest.raises(ModelyardError, match=limit) as caught:
        preprocess(urls, STEPS)

    assert caught.value.code == "too_large"
