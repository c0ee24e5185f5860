"""Lazy tensors that are read one block of rows at a time, and lazy transforms of them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

FP8 = "F8_E4M3"  # the dtype of float8 values that have not been scaled yet
MXFP4 = "MXFP4"  # the dtype of dequantized values that MXFP4 holds exactly

# Small enough to stay in a core's CPU cache across the passes that quantization makes.
_BLOCK_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: str  # the stored dtype, such as F32, F16 or BF16
    read: Callable[[int, int], Floats]  # returns rows[start:stop] as float32
    row_alignment: int = 1  # reads must be aligned to this many rows

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read_all(self) -> Floats:
        return self.read(0, self.shape[0] if self.shape else 1)

    def blocks(self) -> Iterator[tuple[int, int]]:
        """Yield the (start, stop) row range of each block."""
        rows, alignment = self.shape[0], self.row_alignment
        count = max(_BLOCK_ELEMENTS // (self.size // rows) // alignment, 1) * alignment
        return ((start, min(start + count, rows)) for start in range(0, rows, count))

    def map(self, transform: Callable[[Floats], Floats]) -> "LazyTensor":
        return replace(self, read=lambda start, stop: transform(self.read(start, stop)))

    def reshaped(self, *row_shape: int) -> "LazyTensor":
        """Return the same rows, each with a new shape."""
        rows = self.map(lambda values: values.reshape(len(values), *row_shape))
        return replace(rows, shape=(self.shape[0], *row_shape))

    def equals(self, other: "LazyTensor") -> bool:
        return self is other or (
            self.shape == other.shape
            and all(np.array_equal(self.read(*rows), other.read(*rows)) for rows in self.blocks())
        )


def constant(values: list[float] | NDArray[np.floating]) -> LazyTensor:
    array = np.asarray(values, dtype=np.float32)
    return LazyTensor(array.shape, "F32", lambda start, stop: array[start:stop])


def transposed(tensor: LazyTensor) -> LazyTensor:
    """Transpose a matrix. It is read in one piece, so this suits only small matrices."""
    rows, columns = tensor.shape
    return LazyTensor(
        (columns, rows),
        tensor.dtype,
        lambda start, stop: np.ascontiguousarray(tensor.read_all().T[start:stop]),
        row_alignment=columns,
    )


def permuted(tensor: LazyTensor, order: NDArray[np.intp]) -> LazyTensor:
    """Reorder a tensor's rows. Each run of consecutive rows takes one read."""

    def read(start: int, stop: int) -> Floats:
        rows = order[start:stop]
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        return np.concatenate([tensor.read(int(run[0]), int(run[-1]) + 1) for run in runs])

    return replace(tensor, read=read)


def interleave_rotary(tensor: LazyTensor, head_size: int) -> LazyTensor:
    """Permute each head's rows from transformers' rotary halves to llama.cpp's adjacent pairs."""

    def interleave(rows: Floats) -> Floats:
        halves = rows.reshape(-1, 2, head_size // 2, *rows.shape[1:])
        return halves.swapaxes(1, 2).reshape(rows.shape)

    return replace(tensor.map(interleave), row_alignment=head_size)


def deinterleave_rotary(rows: Floats, head_size: int) -> Floats:
    """Undo `interleave_rotary`."""
    return rows.reshape(-1, head_size // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
