"""Reading users' files, writing files atomically, and checksums."""

import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.text import decode, toml_table

_BLOCK_BYTES = 4 << 20


def read_text(file: Path) -> str:
    """Read a user's text file, which may be UTF-8, UTF-16 or UTF-32."""
    return decode(read_bytes(file, limit=16_000_000), str(file))


def read_bytes(file: Path, limit: int = 256_000_000) -> bytes:
    try:
        with file.open("rb") as stream:
            too_large = os.fstat(stream.fileno()).st_size > limit
            data = b"" if too_large else stream.read()
    except OSError as error:
        raise ModelyardError(
            Code.INVALID_FILE, f"Cannot read {file}: {error.strerror}.", "Check the path."
        ) from None
    if too_large:
        message = f"{file} is over {limit // 10**6} MB."
        raise ModelyardError(Code.TOO_LARGE, message, "Check that it is the right file.")
    return data


def read_toml(file: Path) -> dict[str, Any]:
    return toml_table(read_text(file), str(file))


def write_atomically(file: Path, text: str) -> None:
    """Replace `file` atomically with one that only its owner can read."""
    file.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=file.parent, prefix=".")
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as stream:
            stream.write(text)
        Path(temporary).replace(file)
    finally:
        Path(temporary).unlink(missing_ok=True)


@contextmanager
def writing(file: Path) -> Iterator[TextIO]:
    """Open a user's output file, replacing it only if the block succeeds.

    A device or pipe, such as /dev/stdout, is written directly.
    """
    is_device = file.exists() and not file.is_file()
    temporary = file if is_device else file.resolve().with_name(f".{file.name}.partial")
    try:
        with temporary.open("w", encoding="utf-8", newline="") as stream:
            yield stream
        if not is_device:
            temporary.replace(file.resolve())
    except OSError as error:
        message = f"Cannot write {file}: {error.strerror}."
        raise ModelyardError(Code.INVALID_FILE, message, "Check the path.") from None
    finally:
        with suppress(OSError):
            if not is_device:
                temporary.unlink()


def sha256_of(file: Path, on_bytes: Callable[[int], None] = lambda count: None) -> str:
    with file.open("rb") as stream:
        return sha256_of_stream(stream, on_bytes)


def sha256_of_stream(stream: BinaryIO, on_bytes: Callable[[int], None] = lambda count: None) -> str:
    digest = hashlib.sha256()
    while block := stream.read(_BLOCK_BYTES):
        digest.update(block)
        on_bytes(len(block))
    return digest.hexdigest()


def copy(file: Path, to: Path, on_bytes: Callable[[int], None]) -> None:
    with file.open("rb") as source, to.open("wb") as stream:
        while block := source.read(_BLOCK_BYTES):
            on_bytes(stream.write(block))


def fsync(path: Path) -> None:
    """Flush a file or a folder. Windows flushes only a writable file, and cannot open a folder."""
    is_windows = sys.platform == "win32"
    if is_windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def link_or_copy(file: Path, link: Path) -> None:
    try:
        link.hardlink_to(file)
    except OSError:
        shutil.copyfile(file, link)
