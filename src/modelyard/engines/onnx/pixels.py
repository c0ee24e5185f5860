"""Normalization and collation of an image classifier's inputs."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from modelyard.schemas.images import Preprocessing


def build_pixel_values(images: Sequence[bytes], steps: Preprocessing) -> NDArray[np.float32]:
    """Turn cropped 8-bit RGB images into one normalized batch, with channels first."""
    pixels = np.frombuffer(b"".join(images), np.uint8)
    pixels = pixels.reshape(len(images), steps.crop.height, steps.crop.width, 3)
    values = pixels * np.array(steps.scale, np.float32) + np.array(steps.offset, np.float32)
    values = values[..., ::-1] if steps.is_bgr else values
    return np.ascontiguousarray(values.transpose(0, 3, 1, 2), np.float32)


def count_patches(steps: Preprocessing) -> int:
    """Return an image's cost in patches of 16 by 16 pixels, which batching treats as tokens."""
    return max(steps.crop.width * steps.crop.height // 256, 1)
