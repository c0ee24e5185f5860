"""A safetensors reader that uses plain reads, since a memory map would inflate the RSS."""

import json
import math
import os
from functools import cache, partial
from pathlib import Path
from typing import Annotated, BinaryIO, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, TypeAdapter

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.text import refuse_lfs_pointer
from modelyard.packaging.tensor import FP8, Floats, LazyTensor

_NUMPY_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", FP8: "u1", "U8": "u1"}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MAX_ELEMENTS = 2**48
_Size = Annotated[int, Field(strict=True, ge=0)]


class TensorLocation(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    offset: int


class _HeaderEntry(BaseModel):
    dtype: str
    shape: tuple[_Size, ...] = Field(max_length=16)
    data_offsets: tuple[_Size, _Size]

    @property
    def has_right_size(self) -> bool:
        """Whether reading its shape stays within its own bytes. Other dtypes are never read."""
        start, end = self.data_offsets
        if math.prod(filter(None, self.shape)) > _MAX_ELEMENTS or start > end:
            return False
        dtype = _NUMPY_DTYPES.get(self.dtype)
        return not dtype or end - start == math.prod(self.shape) * np.dtype(dtype).itemsize


_ENTRIES = TypeAdapter(dict[str, _HeaderEntry])


def read_header(stream: BinaryIO, name: str) -> dict[str, TensorLocation]:
    """Return each tensor's location. Raise if the file is truncated or is not safetensors."""
    start = stream.read(64)
    refuse_lfs_pointer(start, name)
    file_size = stream.seek(0, os.SEEK_END)
    length = int.from_bytes(start[:8], "little")
    if file_size > 8 and (length > _MAX_HEADER_BYTES or start[8:9] != b"{"):
        raise _invalid_file_error(name)
    if file_size <= 8 or file_size < 8 + length:
        raise truncated_error(name, file_size)
    stream.seek(8)
    try:
        header = json.loads(stream.read(length))
        header.pop("__metadata__", None)
        entries = _ENTRIES.validate_python(header)
    except (ValueError, RecursionError):
        raise _invalid_file_error(name) from None
    for key, entry in entries.items():
        if not entry.has_right_size:
            message = f"{name} is corrupt: the size of {key!r:.200} does not match its shape."
            raise ModelyardError(Code.INVALID_CHECKPOINT, message, "Download or save it again.")
    data_start = 8 + length
    end = data_start + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if file_size < end:
        raise truncated_error(name, file_size, end)
    return {
        key: TensorLocation(entry.dtype, entry.shape, data_start + entry.data_offsets[0])
        for key, entry in entries.items()
    }


def open_safetensors(file: Path) -> dict[str, LazyTensor]:
    with file.open("rb") as stream:
        entries = read_header(stream, file.name)
    return {
        name: LazyTensor(entry.shape, entry.dtype, partial(_read_rows, file, name, entry))
        for name, entry in entries.items()
    }


def truncated_error(name: str, file_size: int, expected_size: int | None = None) -> ModelyardError:
    return ModelyardError(
        Code.INVALID_CHECKPOINT,
        f"{name} is truncated: it ends after {file_size:,} bytes"
        + (f" of {expected_size:,}." if expected_size else "."),
        "Download or copy it again.",
    )


def non_float_error(name: str, dtype: str) -> ModelyardError:
    return ModelyardError(
        Code.UNSUPPORTED,
        f"The tensor {name} is stored as {dtype}, so it is already quantized or is not a weight.",
        "Release the float32, float16 or bfloat16 checkpoint that it was made from.",
    )


def _read_rows(file: Path, name: str, entry: TensorLocation, start: int, stop: int) -> Floats:
    if entry.dtype not in _NUMPY_DTYPES:
        raise non_float_error(name, entry.dtype)
    dtype = np.dtype(_NUMPY_DTYPES[entry.dtype])
    row_size = math.prod(entry.shape[1:])
    offset = entry.offset + start * row_size * dtype.itemsize
    values = np.fromfile(file, dtype, count=(stop - start) * row_size, offset=offset)
    if entry.dtype == "BF16":  # the upper half of a float32
        values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    elif entry.dtype == FP8:
        values = _fp8_values().take(values)
    return values.astype(np.float32, copy=False).reshape(stop - start, *entry.shape[1:])


@cache
def _fp8_values() -> Floats:
    from ml_dtypes import float8_e4m3fn  # Importing it takes most of a second.

    return np.asarray(np.arange(256, dtype=np.uint8).view(float8_e4m3fn), np.float32)


def _invalid_file_error(name: str) -> ModelyardError:
    return ModelyardError(
        Code.INVALID_CHECKPOINT, f"{name} is not a safetensors file.", "Download or save it again."
    )
