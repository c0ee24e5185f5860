"""Datasets of images: rows that name an image file, and folders with a subfolder for each label."""

import os
from collections.abc import Iterator
from pathlib import Path

from modelyard.client.datasets.columns import IMAGE_COLUMNS, PROMPT_COLUMNS
from modelyard.client.datasets.rows import DatasetRow
from modelyard.client.datasets.uploaded import upload_notices
from modelyard.schemas.images import (
    MAX_IMAGE_BYTES,
    BadImageError,
    from_data_url,
    refuse_remote_url,
    to_data_url,
)

# This includes formats that are refused, so that such a file is named and not left out.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".heic", ".heif", ".avif", ".jxl", ".jp2", ".ppm", ".pgm", ".svg"),
)


def read_image(source: str, folder: Path) -> str:
    """Return the `data:` URL for a path relative to `folder`, or for a `data:` URL.

    Raise a BadImageError unless it is an image file, so that no other file is ever sent.
    """
    if source.startswith("data:"):
        return to_data_url(from_data_url(source))
    refuse_remote_url(source)
    if upload_notices.get() is not None:
        raise BadImageError(
            "was not uploaded", "Give it as a `data:` URL, or use the command line."
        )
    try:
        if not (file := folder / Path(source).expanduser()).is_file():
            raise BadImageError("is not a file", f"A relative path starts at {folder.absolute()}.")
        with file.open("rb") as stream:
            data = stream.read(MAX_IMAGE_BYTES + 1)
    except (OSError, RuntimeError) as error:
        raise BadImageError(f"cannot be read: {error!s:.100}", "Check its path.") from None
    return to_data_url(data, source[-200:])


def find_image(row: DatasetRow) -> tuple[str, list[str]] | None:
    """Read the image that a row names, unless its file has a column for a text prompt."""
    has_prompts = {name.strip().lower() for name in row.record} & {*PROMPT_COLUMNS}
    if has_prompts or not (names := row.present(*IMAGE_COLUMNS)):
        return None
    cell = row.get(*names)
    # The datasets library writes an image as {"bytes": null, "path": ...}.
    source = str(cell.get("path") if isinstance(cell, dict) else cell)
    try:
        return read_image(source, row.file if row.file.is_dir() else row.file.parent), names[:1]
    except BadImageError as error:
        raise row.error(
            f"has the image {source!r:.100}, which {error.problem}", error.hint
        ) from None


def folder_records(folder: Path) -> Iterator[dict[str, str]]:
    """Yield a record for each image under a folder. Its label is the folder that it is in."""
    # Unlike `rglob`, this enters a label's folder that is a link.
    walk = os.walk(folder, followlinks=True)
    for file in sorted(Path(parent, name) for parent, _, names in walk for name in names):
        path = file.relative_to(folder)
        is_hidden = any(part.startswith(".") for part in path.parts)
        if file.suffix.lower() in _SUFFIXES and not is_hidden:
            yield {"image": path.as_posix(), "label": path.parent.name}
