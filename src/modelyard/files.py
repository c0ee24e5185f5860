"""Reading the files that users name, and writing ours whole or not at all."""

import hashlib
import os
import shutil
import tempfile
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from modelyard.domain.errors import Code, ModelyardError
from modelyard.domain.text import decode


def read_text(file: Path) -> str:
    """A file that a user names, in whichever Unicode encoding they saved it."""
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
        raise ModelyardError(
            Code.TOO_LARGE,
            f"{file} is over {limit // 10**6} MB.",
            "Check that it is the right one.",
        )
    return data


def read_toml(file: Path) -> dict[str, Any]:
    text = read_text(file)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        if any(quote in text for quote in "“”‘’"):
            hint = "It has curly quotes; use straight ones."
        elif "```" in text:
            hint = "It has a Markdown fence; remove the lines of backticks."
        elif "\u00a0" in text:
            hint = "It has non-breaking spaces; use plain ones."
        elif "\\" in text:
            hint = "Put a path with backslashes in single quotes."
        else:
            hint = 'Each line is key = value, with text in quotes: quant = "q8_0".'
        raise ModelyardError(
            Code.INVALID_FILE, f"{file} is not valid TOML: {error}.", hint
        ) from None


def write_atomically(file: Path, text: str) -> None:
    """Readers see the old file or the new one. Only its owner can read it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=file.parent, prefix=".")
    with os.fdopen(descriptor, "w", encoding="utf-8") as stream:
        stream.write(text)
    Path(temporary).replace(file)


def sha256_of(file: Path, advance: Callable[[int], None] = lambda count: None) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(4 << 20):
            digest.update(block)
            advance(len(block))
    return digest.hexdigest()


def link_or_copy(file: Path, link: Path) -> None:
    try:
        link.hardlink_to(file)
    except OSError:
        shutil.copyfile(file, link)
