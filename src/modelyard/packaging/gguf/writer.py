"""A streaming GGUF writer."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.progress import Meter, Progress
from modelyard.packaging.gguf.quantize import encode, max_magnitude, stored_bytes
from modelyard.packaging.streaming import encode_blocks, finite_absmax
from modelyard.packaging.tensor import Floats, LazyTensor


class GgufEntry(NamedTuple):
    name: str  # in the GGUF file
    source: str  # in the checkpoint, for messages
    tensor: LazyTensor
    type: Type
    encoded: Path | None = None  # a file with its blocks, if calibration has already chosen them


def write_gguf(
    file: Path,
    architecture: str,
    write_metadata: Callable[[gguf.GGUFWriter], None],
    entries: list[GgufEntry],
    progress: Progress,
) -> None:
    writer = gguf.GGUFWriter(file, architecture)
    write_metadata(writer)
    for name, _, tensor, type, _ in entries:
        size = stored_bytes(tensor.size, type)
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    meter = Meter(progress, sum(entry.tensor.size for entry in entries))
    with file.open("ab") as stream:
        for entry, start, stop, data in encode_blocks(entries, _encode_block):
            if start == 0:
                stream.write(bytes(-stream.tell() % writer.data_alignment))
                meter.detail = entry.name
            stream.write(data)
            meter.advance(entry.tensor.size * (stop - start) / entry.tensor.shape[0])
        stream.write(bytes(-stream.tell() % writer.data_alignment))


def require_encodable(entries: list[GgufEntry], progress: Progress) -> None:
    """Raise what `write_gguf` would, for a value that is not finite or overflows its type."""
    meter = Meter(progress, sum(entry.tensor.size for entry in entries), "checking the weights")
    for *_, rows in encode_blocks(entries, _checked_rows):
        meter.advance(rows.size)


def _encode_block(entry: GgufEntry, start: int, stop: int) -> bytes:
    if not entry.encoded:
        return encode(_checked_rows(entry, start, stop), entry.type)
    row_bytes = stored_bytes(entry.tensor.size, entry.type) // entry.tensor.shape[0]
    with entry.encoded.open("rb") as stream:
        stream.seek(start * row_bytes)
        return stream.read((stop - start) * row_bytes)


def _checked_rows(entry: GgufEntry, start: int, stop: int) -> Floats:
    absmax = finite_absmax(rows := entry.tensor.read(start, stop), entry.source)
    if absmax > max_magnitude(entry.type):
        raise ModelyardError(
            Code.UNSUPPORTED,
            f"The tensor {entry.source} contains {absmax:.3g}, "
            f"which overflows {entry.type.name.lower()}.",
            "Use --quant bf16.",
        )
    return rows
