"""The input and output files of batches, written atomically."""

import os
import secrets
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

STRAY_SECONDS = 86_400


class Files:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def fetch(self, name: str) -> Path:
        return self._folder / name

    def names(self) -> list[str]:
        return [path.name for path in self._folder.glob("file-*")]

    def draft(self) -> Path:
        """Return a temporary path to write a file to, before passing it to `keep`."""
        self._folder.mkdir(parents=True, exist_ok=True)
        return self._folder / f"draft-{secrets.token_hex(8)}"

    def keep(self, draft: Path, name: str) -> None:
        """Store a finished draft under `name`."""
        with draft.open("r+b") as stream:
            os.fsync(stream.fileno())
        draft.replace(self._folder / name)

    def remove(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def remove_strays(self, known: Collection[str], before: float = 0) -> None:
        """Remove the files that a crash orphaned. A recent one may be about to get its row.

        A file is old enough after a day, or if it was written `before` that Unix time.
        """
        cutoff = max(before, time.time() - STRAY_SECONDS)
        for path in self._folder.glob("*"):
            with suppress(FileNotFoundError):
                if path.name not in known and path.stat().st_mtime < cutoff:
                    path.unlink()
