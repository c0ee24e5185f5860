"""A located checkpoint, which can be inspected without downloading its weights."""

from abc import ABC, abstractmethod
from typing import Any, BinaryIO, Literal

from modelyard.core.text import json_object
from modelyard.schemas.checkpoint import Checkpoint, File
from modelyard.schemas.layout import Layout


class Source(ABC):
    origin: Literal["hub", "folder", "upload"]
    location: str
    commit: str | None = None
    license: str = ""
    warning: str = ""
    layout: Layout

    @abstractmethod
    def open(self, name: str) -> BinaryIO:
        """Open a file for seekable binary reading. Raise ModelyardError if it is unreadable."""

    @abstractmethod
    def file_info(self, name: str) -> File:
        """Return a file's size and checksum, which may require reading or downloading it."""

    def read(self, name: str) -> bytes:
        with self.open(name) as stream:
            return stream.read()

    def read_json(self, name: str) -> dict[str, Any]:
        return json_object(self.read(name), f"{name} in {self.location}")

    def optional_json(self, name: str) -> dict[str, Any]:
        """Return a JSON file's object, or an empty one if the checkpoint has no such file."""
        return self.read_json(name) if name in self.layout.names else {}

    def files(self) -> list[File]:
        return [self.file_info(name) for name in self.layout.names]

    def pin(self, base: Checkpoint | None = None) -> Checkpoint:
        """Record the checkpoint's location and the checksum of every file that it needs."""
        return Checkpoint(
            origin=self.origin,
            location=self.location,
            commit=self.commit,
            form=self.layout.form,
            files=self.files(),
            base=base,
            license=self.license,
            warning=self.warning,
        )
