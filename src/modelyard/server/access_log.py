"""A line of JSON on standard error for each inference request."""

import os
import threading
import time
from contextlib import suppress
from queue import Queue
from typing import Any

from pydantic_core import to_json

_BACKLOG_BYTES = 16_000_000
_GATHER_SECONDS = 0.02


class AccessLog:
    """Written from a thread, and dropped past a backlog: a full pipe must not stop the serving."""

    def __init__(self) -> None:
        self._lines: Queue[bytes | None] = Queue()
        self._queued = self._written = 0
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def write(self, fields: dict[str, Any]) -> None:
        if self._queued - self._written < _BACKLOG_BYTES:
            line = to_json(fields, ensure_ascii=True) + b"\n"
            self._queued += len(line)
            self._lines.put(line)

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(1)

    def _keep_writing(self) -> None:
        lines: list[bytes | None] = []
        while None not in lines:
            lines = [self._lines.get()]
            time.sleep(_GATHER_SECONDS)
            lines += [self._lines.get() for _ in range(self._lines.qsize())]
            text = b"".join(line for line in lines if line)
            # A stream of its own, so that being stuck here holds no lock that others need.
            with suppress(OSError), os.fdopen(2, "wb", closefd=False) as stream:
                stream.write(text)
            self._written += len(text)
