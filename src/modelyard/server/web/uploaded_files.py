"""Datasets that a browser uploads, which are read just as the command line reads them."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import BinaryIO, TypeVar

from modelyard.client.datasets.uploaded import reading_upload
from modelyard.core.errors import ModelyardError

T = TypeVar("T")


def read_upload(content: BinaryIO, filename: str, read: Callable[[Path], T]) -> tuple[T, list[str]]:
    """Call `read` on a copy that has the file's own name. Return its result and its notices."""
    with TemporaryDirectory() as folder, reading_upload() as notices:
        file = Path(folder, _safe_name(filename))
        with file.open("wb") as copy:
            shutil.copyfileobj(content, copy)
        try:
            return read(file), notices
        except ModelyardError as error:
            message = error.message.replace(folder + os.sep, "")
            raise ModelyardError(error.code, message, error.hint) from None


def _safe_name(filename: str) -> str:
    name = "".join(filter(str.isprintable, PureWindowsPath(filename).name))[-60:]
    return name if name.strip(".") else "upload"
