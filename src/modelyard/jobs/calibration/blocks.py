"""GGML's 4-bit and 5-bit block types in torch: fitting their scales, rounding, and packing."""

from typing import NamedTuple

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

BLOCK = 32
# Each type's lowest and highest code. A type whose codes start at 0 stores an offset too.
CODE_RANGES = {Type.Q4_0: (-8, 7), Type.Q5_0: (-16, 15), Type.Q4_1: (0, 15), Type.Q5_1: (0, 31)}
_STRETCHES = np.linspace(-0.9, 1.5, 13).tolist()  # Codes by which a trial widens a block's range.
_BLOCKS_PER_SEARCH = {"cpu": 1 << 12, "cuda": 1 << 20}  # On a CPU, a search stays in the cache.
_TINY = 1e-30


class Grid(NamedTuple):
    """The values that a matrix can store: `scale * code + offset`, for each block of a row."""

    type: Type
    scales: Tensor  # (rows, blocks), exact in float16, as are the offsets
    offsets: Tensor

    def round(self, matrix: Tensor) -> Tensor:
        """Return the nearest codes."""
        steps = (_blocks(matrix) - self.offsets[..., None]) * reciprocal(self.scales)[..., None]
        return steps.round_().clamp_(*CODE_RANGES[self.type]).flatten(1)

    def values(self, codes: Tensor) -> Tensor:
        return (_blocks(codes) * self.scales[..., None] + self.offsets[..., None]).flatten(1)

    def pack(self, codes: Tensor) -> bytes:
        """Return the blocks as a GGUF file stores them."""
        low, high = CODE_RANGES[self.type]
        unsigned = (codes - low).reshape(-1, BLOCK).to(torch.uint8).cpu().numpy()
        halves = [self.scales] if low else [self.scales, self.offsets]
        fields = [half.reshape(-1, 1).half().cpu().numpy().view(np.uint8) for half in halves]
        if high - low > 15:
            fields.append(np.packbits(unsigned >> 4, axis=1, bitorder="little"))
        fields.append(unsigned[:, :16] & 0xF | unsigned[:, 16:] << 4)
        return np.hstack(fields).tobytes()


def fit_grid(matrix: Tensor, importance: Tensor, type: Type) -> Grid:
    """Search for the scales with the least squared error, weighting each column by `importance`."""
    weights = _blocks(importance[None])
    weights = weights / weights.sum(-1, keepdim=True)
    rows = max(_BLOCKS_PER_SEARCH[matrix.device.type] // weights.shape[1], 1)
    fits = [_search(part, weights, *CODE_RANGES[type]) for part in _blocks(matrix).split(rows)]
    scales, offsets = (torch.cat(parts).half().float() for parts in zip(*fits, strict=True))
    return Grid(type, scales, offsets)


def reciprocal(scales: Tensor) -> Tensor:
    return torch.where(scales.abs() > _TINY, 1 / scales, 0)


def _search(blocks: Tensor, weights: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    """Round with several trial scales, refit each by least squares, and keep each block's best."""
    smallest, largest = blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)
    if low:  # The value of the largest magnitude takes the lowest code, which has no opposite.
        mean = torch.zeros_like(largest)
        unit = blocks * -reciprocal(torch.where(largest > -smallest, largest, smallest))
    else:
        mean = (blocks * weights).sum(-1, keepdim=True)
        unit = (blocks - (smallest + largest) / 2) * reciprocal(largest - smallest)
    weighted, fits = (blocks - mean) * weights, []
    for stretch in _STRETCHES:
        trial = unit * (stretch - low) if low else unit * (stretch + high) + high / 2
        codes, mean_code = trial.round_().clamp_(low, high), torch.zeros_like(mean)
        if not low:
            codes -= (mean_code := (codes * weights).sum(-1, keepdim=True))
        covariance = (codes * weighted).sum(-1)
        scale = covariance / (codes.square_().mul_(weights).sum(-1) + _TINY)
        fits.append(torch.stack([scale * covariance, scale, mean_code[..., 0]]))
    explained, scales, mean_codes = torch.stack(fits, -1)
    best = explained.argmax(-1, keepdim=True)
    scale = scales.gather(-1, best)
    return scale[..., 0], (mean - scale * mean_codes.gather(-1, best))[..., 0]


def _blocks(matrix: Tensor) -> Tensor:
    return matrix.unflatten(1, (-1, BLOCK))
