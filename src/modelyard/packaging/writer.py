"""Writing a GGUF file while streaming: blocks of rows, quantized on every core, in order."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from modelyard import machine
from modelyard.domain.errors import Code, ModelyardError
from modelyard.domain.progress import Meter, Progress
from modelyard.packaging.quantize import encode, largest_weight, stored_bytes
from modelyard.packaging.tensor import Tensor

_MAX_THREADS = 16  # beyond this the disk is the limit


class Entry(NamedTuple):
    name: str  # in the GGUF file
    source: str  # in the checkpoint, for messages
    tensor: Tensor
    type: Type


def write_gguf(
    file: Path,
    architecture: str,
    describe: Callable[[gguf.GGUFWriter], None],
    entries: list[Entry],
    progress: Progress,
) -> None:
    writer = gguf.GGUFWriter(file, architecture)
    describe(writer)
    for name, _, tensor, type in entries:
        size = stored_bytes(tensor.size, type)
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    meter = Meter(progress, sum(entry.tensor.size for entry in entries))
    with file.open("ab") as stream:
        for entry, start, stop, data in _encoded_blocks(entries):
            if start == 0:
                stream.write(bytes(-stream.tell() % writer.data_alignment))
                meter.detail = entry.name
            stream.write(data)
            meter.advance(entry.tensor.size * (stop - start) / entry.tensor.shape[0])
        stream.write(bytes(-stream.tell() % writer.data_alignment))


def _encoded_blocks(entries: list[Entry]) -> Iterator[tuple[Entry, int, int, bytes]]:
    """Only a few blocks per thread exist at once, whatever the size of the model."""
    # glibc returns freed memory to the system until it has seen a block this large freed. Faulting
    # the same pages in again for every block of rows would take a third of the time.
    np.empty(30 << 20, np.uint8)
    threads = min(machine.cores(), _MAX_THREADS)
    running: deque[tuple[Entry, int, int, Future[bytes]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for entry in entries:
            for rows in entry.tensor.blocks():
                running.append((entry, *rows, pool.submit(_encode_block, entry, *rows)))
                if len(running) > 4 * threads:
                    oldest = running.popleft()
                    yield *oldest[:3], oldest[3].result()
        for entry, start, stop, future in running:
            yield entry, start, stop, future.result()


def _encode_block(entry: Entry, start: int, stop: int) -> bytes:
    rows = entry.tensor.read(start, stop)
    peak = float(np.maximum(rows.max(), -rows.min()))  # NaN carries through
    if not np.isfinite(peak):
        raise ModelyardError(
            Code.INVALID_CHECKPOINT,
            f"The tensor {entry.source} holds {'NaN' if np.isnan(peak) else 'infinity'}.",
            "Training diverged or overflowed; release an earlier checkpoint.",
        )
    if peak > largest_weight(entry.type):
        raise ModelyardError(
            Code.UNSUPPORTED,
            f"The tensor {entry.source} holds {peak:.3g}, "
            f"which overflows {entry.type.name.lower()}.",
            "Use --quant bf16.",
        )
    return encode(rows, entry.type)
