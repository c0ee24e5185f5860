"""A GGUF header parser that works on any stream, so a file on the Hub need not be downloaded.

`gguf.GGUFReader` needs the whole file on local disk, and takes seconds to parse a vocabulary.
"""

import math
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.text import refuse_lfs_pointer
from modelyard.packaging.gguf.quantize import stored_bytes
from modelyard.packaging.safetensors import truncated_error

_STRING, _ARRAY = 8, 9
_STRUCT_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_MAX_HEADER_BYTES = 256_000_000
_MAX_DIMENSIONS = 4


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in GGML order: the row length comes first
    type: Type
    offset: int

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class Header(NamedTuple):
    fields: dict[str, Any]
    tensors: list[TensorInfo]
    data_offset: int = 0  # where tensor data starts in the file; tensor offsets are relative to it
    spans: Mapping[str, slice] = {}  # where each field is in the file
    tensor_infos: slice = slice(0, 0)  # where the list of tensors is

    def of_model(self, key: str, default: Any = None) -> Any:
        """Return a field in the architecture's namespace, such as `llama.context_length`."""
        return self.fields.get(f"{self.fields.get('general.architecture')}.{key}", default)


def read_header(stream: BinaryIO, name: str) -> Header:
    start = stream.read(64)
    refuse_lfs_pointer(start, name)
    if not b"GGUF".startswith(start[:4]):
        raise ModelyardError(
            Code.INVALID_CHECKPOINT, f"{name} is not a GGUF file.", "Download it again."
        )
    parser = _HeaderParser(stream, name)
    try:
        header = parser.header()
        alignment = header.fields.get("general.alignment", 32)
        if not (isinstance(alignment, int) and alignment > 0):
            raise ValueError(f"an alignment of {alignment!r:.20}")
        data_offset = stream.tell() + -stream.tell() % alignment
    except (KeyError, ValueError, RecursionError) as error:
        raise ModelyardError(
            Code.INVALID_CHECKPOINT,
            f"{name} is corrupt, or uses an unsupported variant of GGUF ({error}).",
            "Download it again, or release the checkpoint that it was made from.",
        ) from None
    ends = (
        data_offset + info.offset + stored_bytes(info.numel, info.type) for info in header.tensors
    )
    if (end := max(ends, default=0)) > parser.size:
        raise truncated_error(name, parser.size, end)
    return header._replace(data_offset=data_offset)


class _HeaderParser:
    def __init__(self, stream: BinaryIO, name: str) -> None:
        self.size = stream.seek(0, os.SEEK_END)
        self._position = stream.seek(0)
        self._stream = stream
        self._name = name

    def header(self) -> Header:
        _, version, tensor_count, field_count = self._unpack("IIQQ")
        if version not in (2, 3):
            raise ValueError(f"version {version}")
        fields, spans = {}, {}
        for _ in range(field_count):
            start, key = self._position, self._string()
            fields[key] = self._value(*self._unpack("I"))
            spans[key] = slice(start, self._position)
        start, tensors = self._position, [self._tensor() for _ in range(tensor_count)]
        return Header(fields, tensors, spans=spans, tensor_infos=slice(start, self._position))

    def _tensor(self) -> TensorInfo:
        name = self._string()
        if (dimensions := self._unpack("I")[0]) > _MAX_DIMENSIONS:
            raise ValueError(f"a tensor with {dimensions} dimensions")
        *shape, type, offset = self._unpack(f"{dimensions}QIQ")
        return TensorInfo(name, tuple(shape) or (1,), Type(type), offset)

    def _value(self, type: int) -> Any:
        if type == _STRING:
            return self._string()
        if type != _ARRAY:
            return self._unpack(_STRUCT_CODES[type])[0]
        item_type, count = self._unpack("IQ")
        if count > _MAX_HEADER_BYTES:
            raise ValueError(f"a list of {count} items")
        if item_type in _STRUCT_CODES:
            return list(self._unpack(f"{count}{_STRUCT_CODES[item_type]}"))
        return [self._value(item_type) for _ in range(count)]

    def _string(self) -> str:
        return self._read(int.from_bytes(self._read(8), "little")).decode(errors="replace")

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._read(struct.calcsize(f"<{layout}")))

    def _read(self, count: int) -> bytes:
        self._position += count
        if self._position > _MAX_HEADER_BYTES:
            raise ValueError("its header is too long")
        if self._position > self.size:
            raise truncated_error(self._name, self.size)
        return self._stream.read(count)


def mapped(file: Path, header: Header, info: TensorInfo) -> NDArray[np.uint8]:
    """Memory-map a tensor's raw rows. They are unmapped when the array is released."""
    shape = math.prod(info.shape[1:]), stored_bytes(info.shape[0], info.type)
    return np.asarray(np.memmap(file, np.uint8, "r", header.data_offset + info.offset, shape))
