"""Editing a GGUF file's metadata. Tensor offsets are relative, so the tensors need no change."""

import struct
from collections.abc import Mapping
from typing import BinaryIO

from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from modelyard.packaging.gguf.header import Header

_FIELD_COUNT_OFFSET = 16  # after the magic, the version and the number of tensors


class TokenId(int):
    """An integer that is stored unsigned. Any other is stored signed."""


Value = str | bool | int | float | list[int]


def edited_header(stream: BinaryIO, header: Header, changes: Mapping[str, Value | None]) -> bytes:
    """Return the bytes to put before the file's tensor data. A value of None removes a field."""
    stream.seek(0)
    old = stream.read(header.tensor_infos.stop)
    fields = [old[span] for key, span in header.spans.items() if key not in changes]
    fields += [_string(key) + _typed(value) for key, value in changes.items() if value is not None]
    count = struct.pack("<Q", len(fields))
    new = b"".join([old[:_FIELD_COUNT_OFFSET], count, *fields, old[header.tensor_infos]])
    return new + bytes(-len(new) % header.fields.get("general.alignment", GGUF_DEFAULT_ALIGNMENT))


def _typed(value: Value) -> bytes:
    match value:
        case str():
            return struct.pack("<I", GGUFValueType.STRING) + _string(value)
        case bool():
            return struct.pack("<I?", GGUFValueType.BOOL, value)
        case TokenId():
            return struct.pack("<II", GGUFValueType.UINT32, value)
        case int():
            return struct.pack("<Ii", GGUFValueType.INT32, value)
        case float():
            return struct.pack("<If", GGUFValueType.FLOAT32, value)
        case list():
            types = GGUFValueType.ARRAY, GGUFValueType.INT32
            return struct.pack(f"<IIQ{len(value)}i", *types, len(value), *value)


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(data := text.encode())) + data
