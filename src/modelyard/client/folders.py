"""Locating a checkpoint at a local path, for both the client and the server."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.files import read_bytes
from modelyard.core.text import json_object
from modelyard.schemas.layout import (
    ADAPTER_CONFIG,
    CONFIG,
    Layout,
    find_layout,
    is_single_file_model,
    latest_trainer_checkpoint,
)
from modelyard.schemas.modules import MODULE_WEIGHTS, MODULES, parse_modules


class LocalCheckpoint(NamedTuple):
    folder: Path
    layout: Layout


def looks_like_path(source: str) -> bool:
    """Return whether `source` is written as a path, and so cannot be a hub id."""
    if "://" in source:
        return False
    return bool(re.match(r"[./~\\]|[A-Za-z]:[\\/]", source)) or source.endswith(("/", "\\"))


def as_path(source: str, relative_to: Path) -> Path | None:
    """Return the local path that `source` refers to, or None if it is a hub id or URL."""
    if "://" in source:
        return None
    path = relative_to / Path(source).expanduser() if "\0" not in source else relative_to / "?"
    try:
        is_local_path = (
            path.exists()
            or looks_like_path(source)
            or ("/" not in source and is_single_file_model(source))
        )
    except OSError:  # It is too long to be a path.
        is_local_path = False
    return path.absolute() if is_local_path else None


def locate(path: Path, quant: str | None = None) -> LocalCheckpoint:
    """Find the checkpoint at `path`, or the latest one in a Trainer's output folder."""
    if not path.exists():
        raise ModelyardError(
            Code.SOURCE_NOT_FOUND,
            f"There is no folder or file at {path}.",
            "Check the path; a hub id looks like owner/name.",
        )
    if path.is_file() and not is_single_file_model(path.name):
        raise ModelyardError(
            Code.INVALID_CHECKPOINT,
            f"{path} is a single file, but not a GGUF file, an ONNX file or a flow.",
            f"Give the checkpoint's folder, such as {path.parent}. Unpack an archive first.",
        )
    folder, file = (path.parent, path.name) if path.is_file() else (path, None)
    names = _list_files(folder)
    if not file and (latest := latest_trainer_checkpoint(names)):
        return locate(folder / latest, quant)
    if not file and MODULES in names:
        names |= _list_module_files(folder)
    layout = find_layout(
        str(folder), names, lambda name: read_bytes(folder / name), file=file, quant=quant
    )
    return LocalCheckpoint(folder.resolve(), layout)


def read_json(file: Path) -> dict[str, Any]:
    return json_object(read_bytes(file), str(file))


def named_base(checkpoint: LocalCheckpoint) -> str | None:
    """Return the base model that an adapter's config names, if any."""
    if checkpoint.layout.form != "adapter":
        return None
    base = read_json(checkpoint.folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    return base if isinstance(base, str) else None


def _list_module_files(folder: Path) -> set[str]:
    modules = parse_modules(read_bytes(folder / MODULES), str(folder))
    names = (module.file(name) for module in modules for name in (CONFIG, *MODULE_WEIGHTS))
    return {name for name in names if (folder / name).is_file()}


def _list_files(folder: Path) -> set[str]:
    try:
        entries = list(folder.iterdir())
    except OSError as error:
        raise ModelyardError(
            Code.INVALID_CHECKPOINT,
            f"Cannot read {folder}: {error.strerror}.",
            "Check its permissions.",
        ) from None
    # Skip dot files, such as the `._name` files that macOS creates, and broken symlinks.
    present = [entry for entry in entries if not entry.name.startswith(".") and entry.exists()]
    nested = [
        f"{entry.name}/{inner.name}"
        for entry in present
        if entry.is_dir()
        # Shards, an embedding model's pooling config and named templates are one level down.
        for pattern in ("*.safetensors", "config.json", "*.jinja")
        for inner in entry.glob(pattern)
    ]
    return {entry.name for entry in present} | set(nested)
