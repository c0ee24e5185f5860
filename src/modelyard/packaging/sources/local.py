"""Checkpoints whose files are already on the server's disk."""

from pathlib import Path
from typing import BinaryIO

from modelyard.client.folders import locate
from modelyard.core.errors import Code, ModelyardError
from modelyard.packaging.sources.base import Source
from modelyard.packaging.sources.licenses import license_in_card
from modelyard.schemas.checkpoint import File
from modelyard.schemas.layout import find_layout, is_flow
from modelyard.storage.checksums import Checksums
from modelyard.storage.uploads import Uploads


class FolderSource(Source):
    def __init__(self, path: Path, quant: str | None, checksums: Checksums) -> None:
        self.origin = "folder"
        self._folder, self.layout = locate(path, quant)
        self.location = str(self._folder)
        self.license = license_in_card(self._folder / "README.md")
        self._checksums = checksums

    def open(self, name: str) -> BinaryIO:
        try:
            return (self._folder / name).open("rb")
        except OSError as error:
            raise ModelyardError(
                Code.INVALID_CHECKPOINT,
                f"Cannot read {self._folder / name}: {error.strerror}.",
                "Give the server's user permission to read it.",
            ) from None

    def file_info(self, name: str) -> File:
        self.open(name).close()  # raises a clear error if the file is unreadable
        path = self._folder / name
        return File(name=name, bytes=path.stat().st_size, sha256=self._checksums.of(path))


class UploadSource(Source):
    origin = "upload"

    def __init__(self, location: str, files: list[File], uploads: Uploads) -> None:
        self.location = location
        self._files = {file.name: file for file in files}
        self._uploads = uploads
        for file in files:
            state = uploads.state(file.sha256)
            if not state.complete or state.received != file.bytes:
                raise ModelyardError(
                    Code.SOURCE_NOT_FOUND,
                    f"{file.name} of {location} has not been uploaded.",
                    "Send it to /api/uploads first.",
                )
        flow = next(filter(is_flow, self._files), None) if len(files) == 1 else None
        self.layout = find_layout(location, self._files, self.read, file=flow)

    def open(self, name: str) -> BinaryIO:
        return self._uploads.open(self._files[name].sha256)

    def file_info(self, name: str) -> File:
        return self._files[name]
