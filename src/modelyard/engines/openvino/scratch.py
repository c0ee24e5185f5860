"""A memory-mapped temporary file for the graph's constants, so that weights are in memory once.

OpenVINO repacks each weight for its kernels, but keeps the original, and may read it again for a
new input shape. An original cannot be freed, therefore, but in a file it can be paged out.
"""

import mmap
import sys
import tempfile
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ALIGNMENT = 64  # In bytes. OpenVINO copies a constant that is not aligned.


class ScratchFile:
    def __init__(self, capacity: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._file.truncate(capacity)
        weakref.finalize(self, self._file.close)
        self._map, self._size = mmap.mmap(self._file.fileno(), capacity), 0

    def store(self, data: NDArray[Any]) -> NDArray[np.uint8]:
        """Append an array, and return its bytes as they are mapped. A full disk raises OSError."""
        start = self._file.seek(self._size + -self._size % _ALIGNMENT)
        self._size = start + self._file.write(np.ascontiguousarray(data).data)
        self._file.flush()
        return np.frombuffer(self._map, np.uint8, data.nbytes, start)

    def page_out(self) -> None:
        """Give up the pages that have been read. Any that is needed is read from the file again."""
        if sys.platform == "linux":
            self._map.madvise(mmap.MADV_DONTNEED)
