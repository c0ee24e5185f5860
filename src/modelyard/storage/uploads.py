"""Resumable uploads from clients, named by their SHA-256."""

import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from modelyard.core import machine
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.files import fsync, sha256_of
from modelyard.core.text import format_bytes
from modelyard.schemas.checkpoint import Upload


class Uploads:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()

    def fetch(self, sha256: str, advance: Callable[[int], None] | None = None) -> Path:
        return self._folder / sha256

    def open(self, sha256: str) -> BinaryIO:
        return self.fetch(sha256).open("rb")

    def state(self, sha256: str) -> Upload:
        for path, complete in ((self.fetch(sha256), True), (self._partial_path(sha256), False)):
            try:
                return Upload(received=path.stat().st_size, complete=complete)
            except FileNotFoundError:
                continue
        return Upload(received=0, complete=False)

    def append(self, sha256: str, total: int, offset: int, data: bytes) -> Upload:
        """Append `data` if `offset` is the upload's current size, and return its state anyway."""
        with self._lock:
            state = self.state(sha256)
            if state.complete or offset != state.received:
                return state
            free = machine.free_disk(self._folder)[1]
            if total - offset > free:
                raise ModelyardError(
                    Code.DOES_NOT_FIT,
                    f"The upload needs {format_bytes(total - offset)}, "
                    f"and the server has {format_bytes(free)} free.",
                    "Free some disk space on the server, for example with `modelyard gc`.",
                )
            self._folder.mkdir(parents=True, exist_ok=True)
            with self._partial_path(sha256).open("ab") as stream:
                stream.write(data)
            if offset + len(data) >= total:
                self._finish(sha256)
            return self.state(sha256)

    def put(self, sha256: str, file: Path) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, self._partial_path(sha256))
        self._finish(sha256)

    def idle(self, seconds: float) -> dict[str, int]:
        """Return the size of each upload, complete or partial, not written to for `seconds`."""
        sizes = {}
        for path in self._folder.glob("*"):
            with suppress(FileNotFoundError):  # A partial upload is renamed when it ends.
                stat = path.stat()
                if not seconds or time.time() - stat.st_mtime >= seconds:
                    sizes[path.name] = stat.st_size
        return sizes

    def remove(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def _finish(self, sha256: str) -> None:
        partial = self._partial_path(sha256)
        if sha256_of(partial) != sha256:
            partial.unlink()
            raise checksum_mismatch()
        fsync(partial)  # An upload that has its final name is never sent again.
        partial.rename(self.fetch(sha256))

    def _partial_path(self, sha256: str) -> Path:
        return self._folder / f"{sha256}.partial"


def checksum_mismatch() -> ModelyardError:
    return ModelyardError(
        Code.INVALID_FILE,
        "An uploaded file does not match its checksum.",
        "It may have changed while it was being uploaded. Run the release again.",
    )
